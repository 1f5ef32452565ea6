"""Checks that Slurm takes each tenant's jobs, by trying them as the tenant's user, or as each of its people."""

from collections.abc import AsyncIterator, Iterator
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from gresgate.commands.doctor.findings import Finding, Result
from gresgate.commands.doctor.slurm_setup import Setup, TryJob
from gresgate.commands.terminal import some
from gresgate.core.durations import spell
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.slurm.people import People, people_in
from gresgate.slurm import api, trial
from gresgate.slurm.trial import Accepted, Rejected, Request

CHECK = "slurm-tenant"
MAX_USERS = 50  # of one tenant


class Choice(NamedTuple):
    """What a pod may choose. An empty field leaves it to Slurm."""

    account: str
    partition: str
    qos: str


async def tenants(setup: Setup, try_job: TryJob) -> AsyncIterator[Finding]:
    yield _partitions_exist(setup)
    for namespace in setup.settings.tenants:
        try:
            async for finding in _tenant(setup, try_job, namespace):
                yield finding
        except api.SlurmError as error:
            fix = "The token must be SlurmUser's or root's to act as a tenant, and slurmctld must answer."
            yield Finding(CHECK, "failure", f"{namespace}: {error}", fix)


async def _tenant(setup: Setup, try_job: TryJob, namespace: str) -> AsyncIterator[Finding]:
    tenant, people = setup.settings.tenants[namespace], people_in(setup.settings, namespace)
    if people:
        yield _nobody_is_an_admin(setup, people)
    if not setup.nodes.nodes:
        message = f"{namespace}: no node is shared, so no job was tried"
        yield Finding(CHECK, "skipped", message, "Mend slurm-node-names first.")
        return
    users = [user for user in tenant.named_users if user == tenant.user or (people and people.includes(user))]
    checks = [_TenantCheck(setup, try_job, namespace, user) for user in users[:MAX_USERS]]
    for check in checks:
        async for finding in check.run():
            yield finding
    if untried := [*users[MAX_USERS:], *(f"users of {key}" for key, user in tenant.users.items() if "*" in user)]:
        fix = f"To have someone tried, give them an entry of their own among the first {MAX_USERS} of `users`."
        yield Finding(CHECK, "skipped", f"{namespace}: no job was tried as {some(untried)}", fix)
    if checks:
        yield max(checks, key=lambda check: len(check.accepted())).memory()


def _nobody_is_an_admin(setup: Setup, people: People) -> Finding:
    """Checks for SlurmUser too, whom the service cannot rule out where the token is root's."""
    check, name = "slurm-people", people.namespace
    slurm_user = setup.configuration.get("SlurmUser", "").partition("(")[0]
    if people.includes(slurm_user):
        fix = f"Set slurm.user to {slurm_user}, and use that user's token, or narrow slurm.tenants.{name}.users."
        return Finding(check, "failure", f"{name}: someone can be mapped to SlurmUser, {slurm_user}", fix)
    if barred := [person for person in people.tenant.users if "*" not in person and not people.user_of(person)]:
        message = f"{name}: pods of {some(barred)} are refused, for their Slurm user is an admin or gresgate's own"
        return Finding(check, "failure", message, f"Give them ordinary users in slurm.tenants.{name}.users.")
    return Finding(check, "ok", f"{name}: nobody is mapped to root or to a user of gresgate's")


def _partitions_exist(setup: Setup) -> Finding:
    named = {name for tenant in setup.settings.tenants.values() for name in tenant.partitions or ()}
    if unknown := named - setup.partitions.keys():
        fix = f"In slurm.tenants, choose from {', '.join(setup.partitions)}."
        return Finding("slurm-partitions", "failure", f"Slurm has no partition {some(unknown)}", fix)
    return Finding("slurm-partitions", "ok", some(setup.partitions))


class _TenantCheck:
    def __init__(self, setup: Setup, try_job: TryJob, namespace: str, user: str) -> None:
        self._setup = setup
        self._try_job = try_job
        self._namespace = namespace
        self._user = user
        self._tenant = tenant = setup.settings.tenants[namespace]
        self._key = f"slurm.tenants.{namespace}"
        self._minutes = tenant.time_limit or tenant.max_time_limit or 0  # of a pod that names no limit
        partitions = [name for name in tenant.partitions or () if name in setup.partitions]
        self._lists_unknown_partition = len(partitions) < len(tenant.partitions or ())
        self._choices = [
            Choice(*values) for values in product(tenant.accounts or [""], partitions or [""], tenant.qos or [""])
        ]
        self._tried: dict[tuple[Choice, str], Accepted | Rejected] = {}

    async def run(self) -> AsyncIterator[Finding]:
        problems = await self._problems()
        for problem in problems:
            yield problem
        if not problems and self._lists_unknown_partition:
            yield self._finding("skipped", "a partition could not be tried", "Mend slurm-partitions first.")
        elif not problems:
            yield self._finding("ok", f"Slurm took {len(self.accepted())} trial job(s) of user {self._user}")

    async def _problems(self) -> list[Finding]:
        """Finds what cannot run. The defaults must work together, and any other value in some combination."""
        default = self._choices[0]
        if rejected := await self._why_not(default):
            return [self._rejection(default, rejected)]
        problems = []
        for gres in self._gres_in(default.partition):
            outcome = await self._try(default, gres)
            if isinstance(outcome, Rejected) and outcome.number != trial.NO_SUCH_NODES:
                problems.append(self._rejection(default, outcome, gres))
        for position in range(len(default)):
            for value in dict.fromkeys(choice[position] for choice in self._choices):
                if problem := await self._unless_any_works([c for c in self._choices if c[position] == value]):
                    # A tenant of people may list what only some of them are allowed.
                    problems.append(replace(problem, result="warning") if self._tenant.users else problem)
        return [*problems, *self._partition_limits()]

    async def _unless_any_works(self, choices: list[Choice]) -> Finding | None:
        rejections = []
        for choice in choices:
            if not (rejected := await self._why_not(choice)):
                return None
            rejections.append(self._rejection(choice, rejected))
        return rejections[0]

    async def _why_not(self, choice: Choice) -> Rejected | None:
        """Returns Slurm's refusal, or None if it takes a job for any of the partition's GRES."""
        rejections = []
        for gres in self._gres_in(choice.partition):
            if isinstance(outcome := await self._try(choice, gres), Accepted):
                return None
            rejections.append(outcome)
        return min(rejections, key=lambda rejected: rejected.number == trial.NO_SUCH_NODES)

    def _gres_in(self, partition: str) -> list[str]:
        """Returns the GRES that the tenant's pods would ask for in the partition.

        A site may refuse jobs without GPUs, so only a partition with none is tried without.
        """
        kinds = ("gpu", self._setup.settings.mig_gres) if self._tenant.mig == "Dynamic" else ("gpu",)
        return [gres for gres in kinds if self._nodes_with(gres, partition)] or [""]

    def _nodes_with(self, gres: str, partition: str) -> set[str]:
        """Returns the nodes for the tenant's pods. Its whole GPUs come from the agent or from a plugin, never both."""
        nodes, shared = self._setup.nodes_with(gres, partition), self._setup.shared.keys()
        if gres != "gpu":
            return nodes
        return nodes & shared if self._tenant.whole_gpus == "Agent" else nodes - shared

    async def _try(self, choice: Choice, gres: str) -> Accepted | Rejected:
        if not (nodes := self._nodes_with(gres, choice.partition)):
            return Rejected(trial.NO_SUCH_NODES, "None of the partition's nodes is a node of Kubernetes")
        if (choice, gres) not in self._tried:
            is_isolated = gres == "gpu" and self._tenant.whole_gpus != "Agent"
            resources = NodeResources(
                mebibytes=self._tenant.default_memory or 0,
                gres=(Gres(gres, "", 1),) if gres else (),
                isolation=self._tenant.isolation if is_isolated else "None",
            )
            request = Request(self._user, *choice, resources=resources, minutes=self._minutes)
            self._tried[choice, gres] = await self._try_job(self._setup.as_placeholder(request, nodes))
        return self._tried[choice, gres]

    def accepted(self) -> list[tuple[str, Accepted]]:
        return [(gres, outcome) for (_, gres), outcome in self._tried.items() if isinstance(outcome, Accepted)]

    def _partition_limits(self) -> Iterator[Finding]:
        """Checks each partition's state and MaxTime, which Slurm does not hold against a job that is held."""
        used = {outcome.partition for _, outcome in self.accepted()}
        for name, partition in self._setup.partitions.items():
            if name in used and partition.down:
                yield self._finding(
                    "warning", f"partition {name} is down", f"scontrol update Partition={name} State=UP"
                )
            if name in used and 0 < partition.max_minutes < self._minutes:
                longest = spell(partition.max_minutes)
                message = f"its timeLimit is over the MaxTime of partition {name}, so its pods would wait for ever"
                yield self._finding("warning", message, f'Set {self._key}.timeLimit to "{longest}" or less.')

    def _rejection(self, choice: Choice, rejected: Rejected, gres: str = "") -> Finding:
        """Turns a refusal into a finding.

        `gres` is given when the tenant's other jobs are taken, which may be what the site wants.
        """
        asked = {"user": self._user, **choice._asdict(), "GRES": gres}
        job = ", ".join(f"{key} {value}" for key, value in asked.items() if value)
        result: Result = "warning" if gres else "failure"
        return self._finding(result, f"a job of {job} cannot run: {rejected.words}", self._fix(choice, rejected, gres))

    def _fix(self, choice: Choice, rejected: Rejected, gres: str) -> str:
        user, key = self._user, self._key
        entry = "user" if user == self._tenant.user else "users"
        known = f"Correct {key}.{entry}, or add the user: `id {user}` must work on slurmctld's host and on the nodes."
        match rejected.number:
            case api.UNKNOWN_USER:
                return known
            case api.INVALID_ACCOUNT:
                return f"Run `sacctmgr add user {user} Account={choice.account or 'ACCOUNT'}`. If it is there: {known}"
            case api.INVALID_QOS:
                return f"Run `sacctmgr modify user {user} set QOS+={choice.qos or 'QOS'}`, or change {key}.qos."
            case trial.OVER_A_LIMIT if gres:
                return f"To allow them, run `sacctmgr modify user {user} set MaxTRESPerJob=gres/{gres}=N`."
            case trial.OVER_A_LIMIT:
                return f"Lower {key}.timeLimit or defaultMemory, or raise the limit of {user}'s association or QOS."
            case trial.INVALID_TIME_LIMIT | api.NO_TIME_LIMIT:
                return f"Set {key}.timeLimit to a time that the partition and the site's rules allow."
            case trial.PARTITION_BARS_JOB | trial.NOT_IN_GROUP:
                return f"Admit {user} in the partition's AllowGroups, AllowAccounts and AllowQos in slurm.conf."
            case trial.NO_SUCH_NODES:
                return f"Set {key}.partitions to partitions that hold nodes of Kubernetes, or lower its defaultMemory."
        return f"Change {key}, or what Slurm allows {user}."

    def memory(self) -> Finding:
        """Checks what memory a pod without a request gets.

        Slurm gives all of a node's memory to a job that asks for none, unless it has a default.
        """
        check, name, configuration = "slurm-memory", self._namespace, self._setup.configuration
        fix = f"Set {self._key}.defaultMemory, say to 8Gi, or DefMemPerCPU in slurm.conf."
        if self._tenant.default_memory:
            return Finding(check, "ok", f"{name}: a pod with no memory request gets the tenant's defaultMemory")
        if configuration and "MEMORY" not in configuration.get("SelectTypeParameters", "").upper():
            return Finding(check, "ok", f"{name}: Slurm does not allocate memory")
        trials = self.accepted()
        if not trials or any(outcome.all_memory is None for _, outcome in trials):
            return Finding(check, "skipped", f"{name}: no trial job showed what memory it would get", fix)
        if greedy := {job.partition for gres, job in trials if job.all_memory and not self._per_gpu(gres, job)}:
            message = f"{name}: a pod with no memory request takes all of a node's memory in {some(greedy)}"
            doubt = "" if configuration else ", unless slurm.conf sets DefMemPerGPU or does not allocate memory"
            return Finding(check, "warning", message + doubt, fix)
        return Finding(check, "ok", f"{name}: a pod with no memory request gets Slurm's default")

    def _per_gpu(self, gres: str, job: Accepted) -> bool:
        """Says whether DefMemPerGPU applies, which does not show in a job until it starts."""
        partition = self._setup.partitions.get(job.partition)
        defaults = self._setup.configuration.get("JobDefaults", "") + (partition.job_defaults if partition else "")
        return gres == "gpu" and "DefMemPerGPU" in defaults

    def _finding(self, result: Result, message: str, fix: str = "") -> Finding:
        return Finding(CHECK, result, f"{self._namespace}: {message}", fix)
