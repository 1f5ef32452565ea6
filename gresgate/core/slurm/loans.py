"""Decides what a loan's job is, and takes a loan through its states.

A loan is opened only if its job was read as running after the agent had reported the fence, so the job's Epilog will
see that fence. Its job is cancelled only after the agent has taken the fence down, which it does with MIG off.
"""

from msgspec.structs import replace

from gresgate.core import durations
from gresgate.core.mig.gpu_node import GpuNode, Loan, LoanState
from gresgate.core.mig.gpu_order import gpu_map
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.job_settings import JobSettings
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.core.slurm.jobs import CORDON, LOAN, Job, JobView, Phase, Tag, Unknown
from gresgate.core.slurm.loan_settings import LoanSettings

LOAN_JOB_NAME, CORDON_JOB_NAME = "gresgate-loan", "gresgate-cordon"
_FORGOTTEN = "is no longer known to Slurm"
_BEFORE_ALL = 0xFFFF0001  # above the priority that priority/basic gives its first job
# Memory is named, for Slurm's default may be all of the node's.
_ONE_GPU = NodeResources(cpus=1, mebibytes=64, gres=(Gres("gpu", "", 1),))


def loan_job(settings: LoanSettings, installation: str, uid: str) -> JobSpec:
    job = JobSettings(
        account=settings.account or "",
        partition=settings.partition or "",
        qos=settings.qos or "",
        job_name=LOAN_JOB_NAME,
        timelimit=settings.time_limit or durations.UNLIMITED,
    )
    return JobSpec(Tag(installation, PodRef("gresgate", LOAN, uid)), settings.user, job, _ONE_GPU)


def cordon_job(settings: LoanSettings, installation: str, node: str) -> JobSpec:
    """Returns a job like a loan's that goes first in the queue, so that it gets a cordoned GPU once that is free."""
    loan = loan_job(settings, installation, node)
    job = replace(loan.settings, job_name=CORDON_JOB_NAME, priority=_BEFORE_ALL)
    return replace(loan, tag=Tag(installation, PodRef("gresgate", CORDON, node)), settings=job)


def has_fence(record: GpuNode) -> bool:
    """Says whether gresgate's Epilog has run on the node since slurmd last read its configuration."""
    slurm = record.spec.slurm
    return slurm is not None and 0 < slurm.slurmd_start_time == record.status.epilog_ran_since


def why_lends_nothing(record: GpuNode) -> str:
    """Says why no loan is asked for on the node. One whose Epilog has not been tried gets a loan that tries it."""
    slurm = record.spec.slurm
    if slurm is None or not slurm.slurmd_start_time:
        return "it lends no GPU, for it runs no slurmd and so has no fence"
    if record.spec.epilog_tried_since == slurm.slurmd_start_time and not has_fence(record):
        return "it lends no GPU, for gresgate's Epilog, the fence, does not run there"
    return ""


def may_have_missed_the_epilog(loan: Loan) -> bool:
    """Says whether Slurm has forgotten the loan's job. Such an end does not show that the node has no Epilog."""
    return loan.ended == _FORGOTTEN


def why_cut_short(job: Job, settings: LoanSettings) -> str:
    """Says so if Slurm has given the job less time than it asked for, so that it may outlast no pod."""
    asked, seconds = settings.time_limit or durations.UNLIMITED, job.grant_on("").seconds
    if not seconds or seconds > 60 * (asked - 1):
        return ""
    return f"Slurm cut its time limit to {durations.spell(round(seconds / 60))}; set slurm.loans.timeLimit to that"


def granted_loan(job: Job, user: str, record: GpuNode, attempt: str) -> Loan | None:
    """Returns the ledger's entry for a job, or None unless it runs and its GPU is certain."""
    if job.phase is not Phase.RUNNING:
        return None
    grant = job.grant_on(job.nodes[0])
    gpus = gpu_map(record).uuids_of(grant.gpus)
    if len(gpus) != 1 or job.tag is None:
        return None
    uid, boot_id = job.tag.owner.uid, record.status.boot_id
    return Loan(gpus[0], job.id, uid, attempt, boot_id, LoanState.GRANTED, user, job.restarts, grant.end_time)


def why_no_loan(job: Job) -> str:
    """Says why a job that has given no `granted_loan` never will. A pending job still may."""
    if job.phase is Phase.RUNNING:
        return f"it is not certain which GPU of node {job.nodes[0]} it has"
    return "" if job.is_pending else f"it is {job.state}"


def why_ended(loan: Loan, job: JobView) -> str:
    """Says how Slurm has ended the loan, or returns an empty string. An unknown or unclear job has not ended."""
    if isinstance(job, Unknown):
        return ""
    if not (isinstance(job, Job) and job.tag and job.tag.owner.uid == loan.uid):
        return _FORGOTTEN
    if job.restarts != loan.restarts:
        return "was requeued"
    return f"is {job.state}" if job.phase in (Phase.ENDED, Phase.WAITING) else ""


def advanced(loan: Loan, record: GpuNode, job: JobView, is_unwanted: bool) -> Loan:
    """Returns the loan as it should be now. To be stored, it needs a read of the job that began after `record`'s."""
    if loan.ended:
        return loan
    if why := why_ended(loan, job):
        return replace(loan, state=LoanState.RETURNING, ended=why)
    if loan.boot_id != record.status.boot_id or (is_unwanted and not has_slices(loan, record)):
        return replace(loan, state=LoanState.RETURNING)
    if not isinstance(job, Job) or job.phase is not Phase.RUNNING:
        return loan
    if loan.state is LoanState.GRANTED and loan.attempt in record.status.fenced:
        loan = replace(loan, state=LoanState.OPEN)
    return replace(loan, end_time=job.grant_on("").end_time)


def has_slices(loan: Loan, record: GpuNode) -> bool:
    return any(allocation.gpu == loan.gpu and allocation.job == loan.job for allocation in record.spec.allocations)


def is_handed_back(loan: Loan, record: GpuNode) -> bool:
    """Says whether the agent has made the GPU whole, or never touched it, so that Slurm may have it again."""
    is_fenced = loan.attempt in record.status.fenced
    return loan.state is LoanState.RETURNING and not (is_fenced or has_slices(loan, record))


def is_over(loan: Loan, record: GpuNode) -> bool:
    """Says whether nothing is left of the loan, in Slurm or on the node, so that the ledger may drop it."""
    return bool(loan.ended) and is_handed_back(loan, record)


def why_loan_is_lost(pod: Pod, record: GpuNode | None) -> Verdict | None:
    """Says why a bound pod must go with the loan that its slices are on, or returns None."""
    if record is None or not record.spec.loans:
        return None
    held = {(allocation.gpu, allocation.job) for allocation in record.allocations_of(pod.key)}
    for loan in record.spec.loans:
        if loan.ended and (loan.gpu, loan.job) in held:
            return Verdict(Reason.LOAN_ENDED, f"Slurm job {loan.job}, which had borrowed the pod's GPU, {loan.ended}")
    return None
