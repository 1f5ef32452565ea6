"""Nodes that share their GPUs with Slurm, for tests of the pure core."""

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import Loan, LoanState, SlurmGpus
from gresgate.core.objects.pod import Grant
from gresgate.core.scheduling.queue import Borrower
from gresgate.core.slurm.loan_settings import LoanSettings
from tests.support.records import carved
from tests.support.stories import POLICY, Story, machine, pod

SLURMD_STARTED = 1000


def shared(name, gpus=4, in_slurm=True, minors=None, order=None, on_demand=True):
    record = carved(name, gpus)
    minors = minors or range(gpus)
    cards = tuple(
        replace(gpu, whole=True, bus_id=f"0000:{gpu.index:02x}:00.0", minor=minors[gpu.index])
        for gpu in record.status.gpus
    )
    slurm = SlurmGpus(gpus, order, SLURMD_STARTED) if in_slurm else None
    spec = replace(record.spec, carve=False, in_slurm=in_slurm, whole_gpus=True, on_demand=on_demand, slurm=slurm)
    return replace(record, spec=spec, status=replace(record.status, gpus=cards, epilog_ran_since=SLURMD_STARTED))


def gpu_pod(name, gpus=1, **spec):
    claims = [{"name": names.CLAIM_REFERENCE, "resourceClaimName": names.CLAIM_PREFIX + name}]
    return pod(name, {names.NVIDIA_GPU: gpus}, resourceClaims=claims, **spec)


def in_tenant(waiting, node="", grant=None):
    return replace(waiting, needs_job=True, job=7 if node else None, granted_node=node, grant=grant)


def loan_on(gpu, job=100, state=LoanState.OPEN, **fields):
    return Loan(gpu, job, f"uid-{job}", f"attempt-{job}", "boot", state, **fields)


class SharedStory(Story):
    """Also plays the Grants reconciler, Slurm's grant of a loan, and the agent's switch."""

    def __init__(self, *records, user="loans", **loans):
        super().__init__(policy=POLICY._replace(loans=LoanSettings(user=user, **loans) if user else None))
        self.jobs = 100
        for record in records:
            self.set_node(machine(record.key), record)

    @property
    def plan(self):
        return self.state.last.loans

    def borrow(self, *pods, node="", grant=Grant(), may_move=True):  # noqa: B008
        for each in map(in_tenant, pods):
            self.create(each)
            self.state.await_loan(Borrower(each, grant, node, may_move))

    def lend(self, name, index, switched=True, **fields):
        record, self.jobs = self.nodes[name][1], self.jobs + 1
        self.change_ledger(name, loans=(*record.spec.loans, loan_on(f"{name}/{index}", self.jobs, **fields)))
        self.change_gpu(name, index, whole=not switched)
        return f"attempt-{self.jobs}"

    def change_gpu(self, name, index, **fields):
        gpus = self.nodes[name][1].status.gpus
        self.change_report(name, gpus=tuple(replace(gpu, **fields) if gpu.index == index else gpu for gpu in gpus))

    def change_report(self, name, **status):
        node, record = self.nodes[name]
        self.set_node(node, replace(record, status=replace(record.status, **status)))

    def cycle(self, after=0):
        self.now += after
        self.state.cycle(self.now)
        assert self.state.last.failures == []
        return self.reasons()

    def gpus_of(self, name):
        return [place.gpu for place in self.cluster.assumed[name].places]
