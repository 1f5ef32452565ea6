"""A played pod: what its annotations tell it to do, and the status that a kubelet would give it."""

import math
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.quantities import amount
from gresgate.core.objects.selectors import NodeRules
from gresgate.kube.client import Json

PREFIX = "lab.gresgate.io/"
Stage = Literal["waiting", "running", "succeeded", "failed", "lost", "rejected", "out of GPUs"]


class PlayedPod(NamedTuple):
    manifest: Json

    @property
    def key(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def version(self) -> int:
        return int(self.manifest["metadata"]["resourceVersion"])

    @property
    def node(self) -> str:
        return str(self.manifest["spec"].get("nodeName", ""))

    @property
    def phase(self) -> str:
        return str(self.manifest["status"].get("phase", "Pending"))

    @property
    def rules(self) -> NodeRules:
        return msgspec.convert(self.manifest, PodManifest).spec.node_rules

    @property
    def name(self) -> str:
        return "{namespace}/{name}".format_map(self.manifest["metadata"])

    @property
    def gpus(self) -> int:
        """The most nvidia.com/gpu that one of its containers asks for."""
        containers = (*self.manifest["spec"].get("initContainers", ()), *self.manifest["spec"]["containers"])
        return max(int(amount(c.get("resources", {}).get("limits", {}).get(names.NVIDIA_GPU, "0"))) for c in containers)

    @property
    def grace(self) -> int | None:
        """Its grace period, which is set once the pod is being deleted."""
        grace: int | None = self.manifest["metadata"].get("deletionGracePeriodSeconds")
        return grace

    @property
    def is_shown_ready(self) -> bool:
        return any((c["type"], c["status"]) == ("Ready", "True") for c in self.manifest["status"].get("conditions", ()))

    @property
    def gets_ready(self) -> bool:
        return not any(map(self.flag, ("no-sandbox", "stuck-in-init", "crash-loop", "never-ready")))

    @property
    def restarts(self) -> int:
        return max((s["restartCount"] for s in self.manifest["status"].get("containerStatuses", ())), default=0)

    def flag(self, name: str) -> bool:
        return self._annotation(name) not in (None, "false")

    def seconds(self, name: str, default: float = math.inf) -> float:
        try:
            return float(self._annotation(name) or default)
        except ValueError:
            return default

    def status(self, stage: Stage, slices: dict[str, str], restarts: int) -> Json:
        """Returns the status that a kubelet would give it. A container's id names the devices that it sees."""
        if stage == "rejected":
            message = "Pod was rejected: Predicate NodeAffinity failed"
            return {"phase": "Failed", "reason": "NodeAffinity", "message": message}
        if stage == "out of GPUs":
            message = f"Pod was rejected: Node didn't have enough resource: {names.NVIDIA_GPU}"
            return {"phase": "Failed", "reason": f"OutOf{names.NVIDIA_GPU}", "message": message}
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        has_sandbox = stage == "running" and not self.flag("no-sandbox")
        in_init, crashing = self.flag("no-sandbox") or self.flag("stuck-in-init"), self.flag("crash-loop")
        ready = stage == "running" and self.gets_ready
        states: dict[Stage, Json] = {
            "waiting": {"waiting": {"reason": "ContainerCreating"}},
            "running": {"running": {"startedAt": now}},
            "succeeded": {"terminated": {"exitCode": 0, "reason": "Completed", "finishedAt": now}},
            "failed": {"terminated": {"exitCode": 137, "reason": "Error", "finishedAt": now}},
            "lost": {"terminated": {"exitCode": 255, "reason": "Unknown", "finishedAt": now}},
        }
        if in_init or crashing:
            states["running"] = {"waiting": {"reason": "PodInitializing" if in_init else "CrashLoopBackOff"}}
        phases = {"waiting": self.phase, "running": "Pending" if in_init else "Running", "lost": "Failed"}
        containers = [
            {
                "name": c["name"],
                "image": c["image"],
                "imageID": "",
                "ready": ready,
                "restartCount": restarts,
                "state": states[stage],
                "resources": {},  # by which the API server knows that the node can resize a pod
                "containerID": f"lab://{slices.get(c['name'], 'no-slice')}",
            }
            for c in self.manifest["spec"]["containers"]
        ]
        holds = {
            "PodReadyToStartContainers": has_sandbox,
            "Initialized": not in_init,
            "ContainersReady": ready,
            "Ready": ready,
        }
        return {
            "phase": phases.get(stage, stage.title()),
            "startTime": self.manifest["status"].get("startTime", now),
            "conditions": [
                {"type": kind, "status": str(value), "lastTransitionTime": now} for kind, value in holds.items()
            ],
            "containerStatuses": containers,
        }

    def _annotation(self, name: str) -> str | None:
        value: str | None = self.manifest["metadata"].get("annotations", {}).get(PREFIX + name)
        return value
