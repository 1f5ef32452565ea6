"""Compares what the hardware and the kubelets hold with what Slurm has granted. It never asks gresgate.

The two sides cannot be read at one instant, so they are read in turn. What one side shows both before and after a look
at the other was true during that look.
"""

from typing import NamedTuple

from gresgate.kube.client import Json
from gresgate.lab.lab import Lab
from gresgate.lab.slurm.operator import Operator

LIVE = {"PENDING", "RUNNING", "COMPLETING"}


class Holder(NamedTuple):
    kind: str  # sbatch, pod or loan
    name: str
    gpus: set[tuple[str, int]]


def is_slice_pod(name: str) -> bool:
    return "/slice-" in name


class Auditor:
    """Watches the shared nodes. It tells a slice pod by its name, which must start with `slice-`."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._slurm = lab, Operator(lab.plan)
        self._holders: dict[int, Holder] = {}
        self._running: set[int] = set()
        self._held: dict[tuple[str, int], Json] = {}
        self.used: set[tuple[str, int, str, int]] = set()  # each GPU that a pod's job or a loan was seen to use
        self.violations: list[str] = []
        self.looks = 0

    def look(self) -> None:
        states = {job: "+".join(state) for job, state in self._slurm.states().items() if not LIVE.isdisjoint(state)}
        running = {job for job, state in states.items() if state == "RUNNING"}
        for job in running - self._holders.keys():
            self._learn(job)
        for job in running & self._running & self._holders.keys():
            self._check_job(job, self._holders[job])
        held = {
            (node.name, gpu["index"]): gpu
            for node in self._lab.plan.shape.nodes
            if node.gpus == "shared"
            for gpu in self._lab.devices(node.name)
        }
        for place, gpu in held.items():
            self._check_gpu(place, gpu, states)
        self._running, self._held = running, held
        self.looks += 1

    def running(self, *kinds: str) -> list[int]:
        return sorted(job for job in self._running if job in self._holders and self._holders[job].kind in kinds)

    def _learn(self, job: int) -> None:
        described, granted = self._slurm.job(job), self._slurm.gpus(job)
        if self._slurm.state(job) == "RUNNING":  # or Slurm has already forgotten its GPUs
            name = described["name"].rpartition(":")[2]
            kind = "loan" if name == "gresgate-loan" else "pod" if "/" in name else "sbatch"
            self._holders[job] = Holder(kind, name, {(node, i) for node, indices in granted.items() for i in indices})

    def _check_job(self, job: int, holder: Holder) -> None:
        """A running job's GPUs serve nothing else."""
        for place in holder.gpus & self._held.keys():
            mig, pods = self._held[place]["mig"], self._held[place]["pods"]
            if not (all(map(is_slice_pod, pods)) if holder.kind == "loan" else not mig and set(pods) <= {holder.name}):
                self.violations.append(f"job {job} ({holder.name}) has {place}, which holds {self._held[place]}")
            elif mig or pods:
                self.used.add((holder.kind, job, *place))

    def _check_gpu(self, place: tuple[str, int], gpu: Json, states: dict[int, str]) -> None:
        """A GPU is whole with one pod, or carved with slice pods. While a pod has it, Slurm keeps it for that pod."""
        pods = gpu["pods"]
        if any(is_slice_pod(pod) != gpu["mig"] for pod in pods) or (len(pods) > 1 and not gpu["mig"]):
            self.violations.append(f"{place} holds {gpu}")
        if states.keys() <= self._holders.keys() | {job for job, state in states.items() if state == "PENDING"}:
            keepers = {
                self._holders[job].name for job in states if job in self._holders and place in self._holders[job].gpus
            }
            for pod in set(pods) & set(self._held.get(place, {}).get("pods", ())):
                if ("gresgate-loan" if is_slice_pod(pod) else pod) not in keepers:
                    self.violations.append(f"{pod} has {place}, which Slurm keeps for {keepers or 'nobody'}")
