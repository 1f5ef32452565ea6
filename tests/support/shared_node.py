"""A node whose agent hands out whole GPUs, on the stand-in NVML. Its passes are run by hand, on a clock set by hand."""

from msgspec.structs import replace

from gresgate.agent.carver import Carver
from gresgate.agent.holdings import claim_of
from gresgate.core.mig.gpu_node import Allocation, GpuNode, GpuNodeSpec, GpuNodeStatus, Loan, Place, SlurmGpus
from gresgate.core.objects.records import Metadata
from gresgate.lab.played import host as played
from gresgate.nvml.driver import Nvml
from tests.support.fake_nvml import fake_nvml
from tests.support.records import ready_node, slice_pod

BOOT = "boot"
FIRST, SECOND = "GPU-1", "GPU-2"  # with the device minors 1 and 0
ALONE = GpuNodeSpec("pool", in_slurm=False, whole_gpus=True, on_demand=True)
IN_SLURM = replace(ALONE, in_slurm=True, slurm=SlurmGpus(2, "DeviceFile", 1000))


def allotted(pod, place, job=None, containers=("main",), boot=BOOT):
    owner = slice_pod({"1g.10gb": 1}, pod)
    where = place.gpu, place.profile, place.start, place.size
    return Allocation(*where, owner.ref, containers, owner.claim, f"{pod}-attempt", job, boot if job else "")


def whole(pod, gpu=FIRST, **more):
    return allotted(pod, Place.whole(gpu), **more)


def piece(pod, gpu=FIRST, start=0, **more):
    return allotted(pod, Place(gpu, "1g.10gb", start, 1), **more)


def loan(state, gpu=FIRST, job=7, boot=BOOT):
    return Loan(gpu, job, "uid", f"loan-{job}", boot, state)


def ledger(base, *entries):
    loans = tuple(entry for entry in entries if isinstance(entry, Loan))
    return replace(base, loans=loans, allocations=tuple(entry for entry in entries if entry not in loans))


class SharedNode:
    def __init__(self, root, spec, model="h100-80gb"):
        self.host, self.spec, self.status, self.now = played.boot(root), spec, GpuNodeStatus(), 0
        (self.host.proc / "sys/kernel/random/boot_id").write_text(BOOT)
        self.nvml = fake_nvml(self.host.proc, model)
        self.hardware, self.node = Nvml(self.host.proc), ready_node()
        self.restart()
        self.run()

    def restart(self, **arguments):
        self.carver = Carver(self.hardware, self.host, clock=lambda: self.now, **arguments)

    def run(self, *entries, prepare=True):
        """Runs a pass with these allocations and loans in the ledger. Returns the pods that it prepared."""
        spec = ledger(self.spec, *entries)
        claims = {claim_of(allocation): allocation.pod.uid for allocation in spec.allocations if prepare}
        self.carver.fences.put_up(GpuNode(Metadata("node"), spec, self.status))
        self.status, prepared = self.carver.reconcile(spec, self.node, claims)
        self.carver.take_down_fences(spec)
        return {claims[claim] for claim in prepared}

    def unprepare(self, allocation):
        self.carver.unprepare(claim_of(allocation))

    def devices(self, pod, container="main"):
        return played.device_paths(self.host, f"mig.gresgate.io/slice={pod}-{container}")

    @property
    def modes(self):
        return [self.nvml.mode(index) for index in (0, 1)]

    @property
    def fenced(self):
        return sorted(int(path.name) for path in self.host.fences.glob("*") if path.name.isdecimal())

    @property
    def faults(self):
        return {fault.pod_uid: "fatal" if fault.fatal else "delay" for fault in self.status.faults}
