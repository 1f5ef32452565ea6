"""Checks that gresgate can borrow GPUs where a pool has `mig: OnDemand`, by trying a loan's job."""

from collections.abc import Iterator, Mapping

from gresgate.commands.doctor.findings import Finding
from gresgate.commands.doctor.slurm_setup import MANUAL, Setup
from gresgate.commands.terminal import some
from gresgate.config import SlurmSettings
from gresgate.core.durations import UNLIMITED, spell
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.loans import loan_job
from gresgate.core.slurm.tenants import Tenant
from gresgate.slurm import api, trial
from gresgate.slurm.inspection import Cluster, read_associations, read_max_walls
from gresgate.slurm.transport import Transport
from gresgate.slurm.trial import Accepted, Rejected, Request

CHECK = "slurm-loans"
_KEY = "slurm.loans"


def loan_settings(settings: SlurmSettings, lending: list[str]) -> Iterator[Finding]:
    """Checks what needs no word from Slurm."""
    if lending and settings.loans is None:
        message = f"{_KEY} is not set, so no GPU of {some(lending)} is ever carved"
        yield Finding(CHECK, "failure", message, f"Add a user for loans as in {MANUAL}, and name it in {_KEY}.user.")
    elif lending and settings.loans:
        yield _outlasts(settings.loans.time_limit or UNLIMITED, settings.tenants)


async def try_a_loan(setup: Setup, transport: Transport, cluster: Cluster, loans: LoanSettings) -> Finding:
    if loans.partition and loans.partition not in setup.partitions:
        fix = f"Set {_KEY}.partition to one of {', '.join(setup.partitions)}."
        return Finding(CHECK, "failure", f"Slurm has no partition {loans.partition}", fix)
    job = loan_job(loans, "", "")
    asked = job.settings
    request = Request(job.user, asked.account, asked.partition, asked.qos, job.seat, minutes=asked.timelimit)
    try:
        outcome = await trial.try_job(transport, setup.as_placeholder(request, setup.lending))
    except api.SlurmError as error:
        fix = "The token must be SlurmUser's or root's to act as the loans' user, and slurmctld must answer."
        return Finding(CHECK, "failure", str(error), fix)
    if isinstance(outcome, Rejected):
        return Finding(CHECK, "failure", f"A loan of user {job.user} cannot run: {outcome.words}", _fix(loans, outcome))
    if fault := _partition_fault(setup, request, outcome):
        return fault
    if cluster.has_accounting and (fault := await _max_wall_fault(setup, transport, cluster, request, outcome)):
        return fault
    return Finding(CHECK, "ok", f"Slurm took a trial loan of user {job.user} in partition {outcome.partition}")


def _outlasts(minutes: int, tenants: Mapping[str, Tenant]) -> Finding:
    """Compares the time limits, for a pod goes only on a loan that outlasts its job."""
    check, carving = "slurm-loan-time", {name: tenant for name, tenant in tenants.items() if tenant.mig == "Dynamic"}
    if minutes == UNLIMITED:
        return Finding(check, "ok", "Loans have no time limit")
    defaults = {name: tenant.time_limit or tenant.max_time_limit for name, tenant in carving.items()}
    longer = f"Lengthen {_KEY}.timeLimit or take it out"
    if never := [name for name, limit in defaults.items() if limit and limit >= minutes]:
        message = f"No loan outlasts the timeLimit of {some(never)}, so their slice pods get none"
        return Finding(check, "failure", message, f"{longer}, or shorten the tenants' timeLimit.")
    if maybe := [name for name, tenant in carving.items() if (tenant.max_time_limit or UNLIMITED) >= minutes]:
        message = f"A slice pod of {some(maybe)} may have a time limit that no loan outlasts, and then gets none"
        return Finding(check, "warning", message, f"{longer}, or give the tenants a shorter maxTimeLimit.")
    return Finding(check, "ok", f"Loans last {spell(minutes)}, which is longer than any tenant's job")


def _partition_fault(setup: Setup, request: Request, job: Accepted) -> Finding | None:
    """Checks what Slurm does not hold against a job that is held."""
    if partition := setup.partitions.get(job.partition):
        name = partition.name
        if 0 < partition.max_minutes < request.minutes:
            return _too_long(f"the MaxTime of partition {name}", partition.max_minutes)
        if partition.down:
            return Finding(CHECK, "warning", f"Partition {name} is down", f"scontrol update Partition={name} State=UP")
        if outside := setup.lending - partition.nodes:
            message = f"Partition {name} lacks {some(outside)}, so no GPU is borrowed there"
            return Finding(CHECK, "warning", message, f"Add them to it, or change {_KEY}.partition.")
    return None


async def _max_wall_fault(
    setup: Setup, transport: Transport, cluster: Cluster, request: Request, job: Accepted
) -> Finding | None:
    """Checks the MaxWall that binds: that of the partition's QOS, or else of the job's, or else of the association."""
    try:
        of_qos, associations = await read_max_walls(transport), await read_associations(transport, cluster.name)
    except api.SlurmError as error:
        fix = f"Start slurmrestd with `-s slurmctld,slurmdbd`, or see that no MaxWall is shorter than {_KEY}.timeLimit."
        return Finding(CHECK, "skipped", f"Slurm took a trial loan, but its MaxWall was not read: {error}", fix)
    partition = setup.partitions.get(job.partition)
    limits = [(f"QOS {name}", of_qos.get(name, 0)) for name in (partition.qos if partition else "", job.qos)]
    limits += (
        (f"user {own.user}", own.max_minutes)
        for own in sorted(associations, key=lambda association: not association.partition)
        if (own.user, own.account) == (request.user, job.account) and own.partition in ("", job.partition)
    )
    whose, minutes = next((limit for limit in limits if limit[1]), ("", 0))
    return _too_long(f"the MaxWall of {whose}", minutes) if 0 < minutes < request.minutes else None


def _too_long(limit: str, minutes: int) -> Finding:
    message = f"A loan asks for more time than {limit}, so it would wait for ever"
    return Finding(CHECK, "failure", message, f'Set {_KEY}.timeLimit to "{minutes}", or lift that limit for loans.')


def _fix(loans: LoanSettings, rejected: Rejected) -> str:
    user = loans.user
    known = f"Correct {_KEY}.user, or add the user: `id {user}` must work on slurmctld's host and on the nodes."
    match rejected.number:
        case api.UNKNOWN_USER:
            return known
        case api.INVALID_ACCOUNT:
            return f"Run `sacctmgr add user {user} Account={loans.account or 'ACCOUNT'}`. If it is there: {known}"
        case api.INVALID_QOS:
            return f"Run `sacctmgr modify user {user} set QOS+={loans.qos or 'QOS'}`, or change {_KEY}.qos."
        case trial.OVER_A_LIMIT | trial.INVALID_TIME_LIMIT | api.NO_TIME_LIMIT:
            return f"Set {_KEY}.timeLimit to a time that Slurm allows, or raise the limits of {user}."
        case trial.PARTITION_BARS_JOB | trial.NOT_IN_GROUP:
            return f"Admit {user} in the partition's AllowGroups, AllowAccounts and AllowQos in slurm.conf."
        case trial.NO_SUCH_NODES:
            return f"Set {_KEY}.partition to a partition that holds the lending nodes."
    return f"Change {_KEY}, or what Slurm allows {user}."
