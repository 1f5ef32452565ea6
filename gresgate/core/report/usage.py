"""Adds up the use of GPUs over a period, from Slurm's accounting and from Prometheus."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from gresgate.core.objects.demand import WHOLE, Demand
from gresgate.core.objects.profiles import parse_profile
from gresgate.core.objects.records import Record
from gresgate.core.slurm.gpu_jobs import AccountedJob
from gresgate.core.slurm.job_spec import namespace_in
from gresgate.core.slurm.loans import CORDON_JOB_NAME, LOAN_JOB_NAME

Key = Literal["namespace", "user", "account", "pool", "profile"]
Measure = Literal["gpus", "slices", "waiting", "idle_loans"]
KEYS: tuple[Key, ...] = get_args(Key)
HELD_BY_US = _LOAN, _CORDONED = (
    "loan",
    "cordoned",
)  # the profiles of our own jobs. A loan's slices count again as slices.


class Whose(NamedTuple):
    """Who used something, and where. A part that does not apply is empty, such as the namespace of an sbatch job."""

    namespace: str = ""
    user: str = ""
    account: str = ""
    pool: str = ""
    profile: str = ""


class Span(NamedTuple):
    """So many of one thing, for a time."""

    whose: Whose
    measure: Measure
    amount: float
    start: float
    end: float

    def hours_within(self, start: float, end: float) -> float:
        return self.amount * max(0, min(self.end, end) - max(self.start, start)) / 3600


class UsageRow(Record, frozen=True, omit_defaults=False):
    group: dict[Key, str]
    gpu_hours: float
    slice_hours: float  # a slice counts once for each compute slice in it, as in Slurm's GRES
    wait_hours: float
    idle_loan_hours: float


class Site(NamedTuple):
    """What it takes to tell whose a job was, and where it ran."""

    mig_gres: str
    namespaces_of: Callable[[str], Sequence[str]]  # the tenants in which pods run as this Slurm user
    pool_of: Callable[[str], str]  # by Slurm's name for a node


def rows_of(spans: Iterable[Span], by: Sequence[Key], start: float, end: float) -> list[UsageRow]:
    hours: defaultdict[tuple[str, ...], defaultdict[Measure, float]] = defaultdict(lambda: defaultdict(float))
    for span in spans:
        if within := span.hours_within(start, end):
            hours[tuple(getattr(span.whose, key) for key in by)][span.measure] += within
    return [
        UsageRow(dict(zip(by, group, strict=True)), *(round(sums[measure], 6) for measure in get_args(Measure)))
        for group, sums in sorted(hours.items())
    ]


def spans_of_jobs(jobs: Sequence[AccountedJob], site: Site, start: float, end: float) -> Iterator[Span]:
    """Yields what the jobs used within this window. A job that has not ended counts up to the window's end."""
    spans = [span for job in jobs for span in _of_job(job, site, end)] + list(_idle_loans(jobs, site, end))
    return (span._replace(start=max(span.start, start), end=min(span.end, end)) for span in spans)


def _whose(job: AccountedJob, site: Site) -> Whose:
    units, tenants = job.gres.get(site.mig_gres, 0), site.namespaces_of(job.user)
    profile = f"{units // max(len(job.nodes), 1)}g" if units else WHOLE
    profile = {LOAN_JOB_NAME: _LOAN, CORDON_JOB_NAME: _CORDONED}.get(job.name, profile)
    namespace = namespace_in(job.name)
    pool = site.pool_of(job.nodes[0]) if job.nodes else ""
    return Whose(namespace if namespace in tenants else "", job.user, job.account, pool, profile)


def _of_job(job: AccountedJob, site: Site, now: float) -> Iterator[Span]:
    gpus, slices, end = job.gres.get("gpu", 0), job.gres.get(site.mig_gres, 0), job.end or now
    if not (gpus or slices):
        return
    whose = _whose(job, site)
    if job.eligible:
        yield Span(whose, "waiting", 1, job.eligible, job.start or end)
    if job.start and end > job.start:
        running = 1 - job.suspended / (end - job.start)  # Slurm does not say when it was suspended
        yield Span(whose, "gpus", gpus * running, job.start, end)
        yield Span(whose, "slices", slices * running, job.start, end)


def _idle_loans(jobs: Iterable[AccountedJob], site: Site, now: float) -> Iterator[Span]:
    """Yields a node's loans beyond one for each slice job there. Accounting does not say where a slice is."""
    changes: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    borrower: dict[str, Whose] = {}
    for job in jobs:
        if step := 1 if job.name == LOAN_JOB_NAME else -(site.mig_gres in job.gres):
            for node in job.nodes:
                changes[node] += (job.start, step), (job.end or now, -step)
                borrower |= {node: _whose(job, site)} if step > 0 else {}
    for node, whose in borrower.items():
        idle = 0
        for (start, step), (end, _) in pairwise(sorted(changes[node])):
            if (idle := idle + step) > 0:
                yield Span(whose, "idle_loans", idle, start, end)


def in_use_by(demand: Demand) -> Iterator[tuple[Measure, str, int]]:
    """Yields what a bound pod has, each with its profile, as its Slurm job would be counted."""
    slices = [name for name in (*demand.profiles, *demand.claimed) if name != WHOLE]
    if gpus := demand.gpus + demand.claimed.count(WHOLE):
        yield "gpus", WHOLE, gpus
    if units := sum(parse_profile(name).compute for name in slices):
        yield "slices", f"{units}g", units


def spans_of_samples(
    whose: Whose, measure: Measure, means: Mapping[int, float], observed: Sequence[int], step: int
) -> Iterator[Span]:
    """Turns the mean of a gauge in each step into spans. `observed` are the ends of the steps that have any scrape.

    While no replica was scraped, pods ran on and none started, so the last mean holds.
    """
    for at, following in pairwise([*observed, observed[-1] + step] if observed else ()):
        if amount := means.get(at):
            yield Span(whose, measure, amount, at - step, following - step)
