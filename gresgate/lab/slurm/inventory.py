"""What the lab's Slurm has, real or simulated."""

import time

import jwt

from gresgate.core.objects.gres import Gres
from gresgate.lab.plan import SLURM_USER, STATIC_PROFILE, STATIC_SLICES, Plan, PlannedNode, Shape
from gresgate.lab.played.models import MODELS

CPUS, MEBIBYTES = 64, 512_000
PARTITIONS = {
    "k8s": "Default=YES PriorityTier=1 PreemptMode=CANCEL",
    "requeue": "PriorityTier=1 PreemptMode=REQUEUE",
    "grace": "PriorityTier=1 PreemptMode=CANCEL GraceTime=20",
    "high": "PriorityTier=10 PreemptMode=OFF",
}


def gres_of(node: PlannedNode, shape: Shape) -> Gres:
    if node.gpus == "carved":
        return Gres("mig", "", shape.gpus * MODELS[shape.gpu_model].compute)
    if node.gpus == "static":
        return Gres("gpu", f"nvidia_h100_80gb_hbm3_{STATIC_PROFILE}", STATIC_SLICES)
    return Gres("gpu", shape.gpu_model.partition("-")[0], shape.gpus)


def token(plan: Plan, user: str = SLURM_USER, seconds: int = 365 * 86400) -> str:
    now = int(time.time())
    return jwt.encode({"sun": user, "iat": now, "exp": now + seconds}, plan.slurm_key.read_bytes(), "HS256")
