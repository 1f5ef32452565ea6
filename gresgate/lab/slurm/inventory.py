"""What the lab's Slurm has, real or simulated."""

import time

import jwt

from gresgate.core.objects.gres import Gres
from gresgate.lab.plan import SLURM_USER, STATIC_PROFILE, STATIC_SLICES, Plan, PlannedNode, Shape
from gresgate.lab.played.models import MODELS

CPUS, MEBIBYTES = 64, 512_000
GRACE_SECONDS = 20
TRIVIAL_SCRIPT = "#!/bin/sh\n"
PARTITIONS = {
    "k8s": "Default=YES PriorityTier=1 PreemptMode=CANCEL",
    "requeue": "PriorityTier=1 PreemptMode=REQUEUE",
    "grace": f"PriorityTier=1 PreemptMode=CANCEL GraceTime={GRACE_SECONDS}",
    "high": "PriorityTier=10 PreemptMode=OFF",
}


def gres_of(node: PlannedNode, shape: Shape) -> tuple[Gres, ...]:
    whole = Gres("gpu", shape.gpu_model.partition("-")[0], shape.gpus)
    slices = Gres("mig", "", shape.gpus * MODELS[shape.gpu_model].compute)
    static = Gres("gpu", f"nvidia_h100_80gb_hbm3_{STATIC_PROFILE}", STATIC_SLICES)
    return {"whole": (whole,), "carved": (slices,), "static": (static,), "shared": (whole, slices)}[node.gpus]


def token(plan: Plan, user: str = SLURM_USER, seconds: int = 365 * 86400) -> str:
    now = int(time.time())
    return jwt.encode({"sun": user, "iat": now, "exp": now + seconds}, plan.slurm_key.read_bytes(), "HS256")
