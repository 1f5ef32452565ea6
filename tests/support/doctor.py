"""The record of a node that Slurm shares GPU by GPU, as doctor reads it."""

from gresgate.core.mig.gpu_node import Gpu, GpuNode, GpuNodeSpec, GpuNodeStatus, GpuState, Model, Profile, SlurmGpus
from gresgate.core.objects.records import Metadata

STARTED = 1_800_000_000


def shared_record(name="shared-0", minors=(0, 1, 2, 3), ran_since=STARTED, **changes):
    """Returns a healthy node that lends. `minors` are in PCI order, and `changes` go into its spec."""
    spec = {"in_slurm": True, "whole_gpus": True, "on_demand": True, "slurm": SlurmGpus(len(minors), None, STARTED)}
    gpus = tuple(
        Gpu(f"GPU-{index}", index, "H100", GpuState.READY, whole=True, bus_id=f"0000:{index:02x}", minor=minor)
        for index, minor in enumerate(minors)
    )
    models = (Model("H100", (Profile(name="1g.10gb", size=1, starts=(0,), limit=1),)),)
    status = GpuNodeStatus(boot_id="boot", models=models, gpus=gpus, epilog_ran_since=ran_since)
    return GpuNode(Metadata(name), GpuNodeSpec("shared", **spec | changes), status)
