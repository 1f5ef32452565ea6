"""Looks for proof that Slurm runs gresgate's Epilog on this node. Without it, a fence holds nothing back."""

from contextlib import suppress
from pathlib import Path

from gresgate.core.mig.gpu_node import GpuNodeSpec

_LOOK_SECONDS = 0.25
_AWAITED_SECONDS = 60  # after that, the look that goes with every report will do


class EpilogProof:
    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self._awaited = 0, 0.0  # for which start of slurmd, and until when

    def ran_since(self, spec: GpuNodeSpec) -> int:
        """Returns slurmd's start time if the Epilog has run after it, or else 0. A new slurmd may have no Epilog."""
        if spec.slurm and (started := spec.slurm.slurmd_start_time):
            with suppress(OSError):
                return started if self._marker.stat().st_mtime >= started else 0
        return 0

    def next_look(self, spec: GpuNodeSpec, now: float) -> float | None:
        """Returns how soon to look again for missing proof: soon only once a loan has been ended to bring it about."""
        if not (spec.slurm and 0 < spec.slurm.slurmd_start_time == spec.epilog_tried_since):
            return None
        if self._awaited[0] != spec.epilog_tried_since:
            self._awaited = spec.epilog_tried_since, now + _AWAITED_SECONDS
        return _LOOK_SECONDS if now < self._awaited[1] else None
