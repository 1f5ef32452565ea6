"""Checks that users other than the tenants cannot take slices' GRES, by trying to as some of them.

An `sbatch --gres=mig:7` gets no slice, for only a pod does, and keeps pods from seven compute slices.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gresgate.commands.doctor.findings import Finding
from gresgate.commands.doctor.slurm_setup import MANUAL, Setup, TryJob
from gresgate.commands.terminal import some
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.slurm.people import people_in
from gresgate.slurm import trial
from gresgate.slurm.inspection import Association
from gresgate.slurm.trial import Accepted, Rejected, Request

CHECK = "slurm-sbatch-mig"
MAX_TRIALS = 50
_SYSTEM_USERS = ("mail", "bin", "daemon")  # every Linux has them; Slurm 26.05 takes no job of `nobody`


async def slices_are_for_pods(setup: Setup, try_job: TryJob, associations: Sequence[Association] | None) -> Finding:
    """Tries jobs for slices as other users. `associations` is None on a cluster without accounting."""
    mig, attempts = setup.settings.mig_gres, _attempts(setup, _others(setup, associations))
    kept_out, unproven = set(), []
    for request, limited in attempts[:MAX_TRIALS]:
        outcome = await try_job(request)
        if isinstance(outcome, Accepted) and not limited:
            message = f"User {request.user} can hold slices' units with `sbatch -p {request.partition} --gres={mig}:1`"
            return Finding(CHECK, "warning", message, _fix(setup, request, associations is not None))
        if isinstance(outcome, Accepted):
            message = f"Slurm takes {request.user}'s job for {mig} in spite of a limit of 0, which should then hold it"
            fix = f"To have it refused, run `sacctmgr modify qos {request.qos} set Flags+=DenyOnLimit`."
            unproven.append(Finding(CHECK, "skipped", message, fix))
        elif await _is_for_the_gres(try_job, request, outcome, limited):
            kept_out.add(request.user)
        else:
            message = f"Slurm takes no job of {request.user}, with {mig} or without: {outcome.words}"
            unproven.append(Finding(CHECK, "skipped", message, _by_hand(mig)))
    if unproven:
        return unproven[0]
    if not attempts or len(attempts) > MAX_TRIALS:
        message = f"Only {MAX_TRIALS} of {len(attempts)} cases were tried" if attempts else "No other user was found"
        return Finding(CHECK, "skipped", message, _by_hand(mig))
    return Finding(CHECK, "ok", f"Slurm keeps out jobs for {mig} of others, tried as {some(kept_out)}")


def _others(setup: Setup, associations: Sequence[Association] | None) -> list[Association]:
    """Returns the users whose jobs are not gresgate's. root and SlurmUser are left out, for no partition bars them."""
    exempt = {"root", setup.settings.user, *(tenant.user for tenant in setup.settings.tenants.values())}
    for people in filter(None, (people_in(setup.settings, name) for name in setup.settings.tenants)):
        exempt.update(each.user for each in associations or () if people.includes(each.user))
    if setup.settings.loans:
        exempt.add(setup.settings.loans.user)
    if associations is None:
        return [Association(user) for user in _SYSTEM_USERS if user not in exempt][:1]
    return [association for association in associations if association.user not in exempt]


def _attempts(setup: Setup, others: Iterable[Association]) -> list[tuple[Request, bool]]:
    """Returns one job for each case that Slurm may tell apart, and whether a limit of 0 binds it.

    Those without such a limit come first.
    """
    mig, cases = setup.settings.mig_gres, {}
    resources = NodeResources(gres=(Gres(mig, "", 1),))
    partitions = [partition for name, partition in setup.partitions.items() if setup.nodes_with(mig, name)]
    for other in others:
        limited = other.gres_per_job.get(mig) == 0
        for partition in (partition for partition in partitions if other.partition in ("", partition.name)):
            for qos in other.qos or ("",):
                case = (partition.name, qos, limited, other.account if partition.lists_accounts else "")
                if case not in cases:
                    request = Request(other.user, other.account, partition.name, qos, resources)
                    cases[case] = setup.as_placeholder(request, setup.nodes_with(mig, partition.name)), limited
    return sorted(cases.values(), key=lambda attempt: attempt[1])


async def _is_for_the_gres(try_job: TryJob, request: Request, rejected: Rejected, limited: bool) -> bool:
    """Says whether the GRES was why Slurm refused the job.

    A refusal proves nothing of a user whose every job is refused, such as one who has left.
    """
    if rejected.number in (trial.PARTITION_BARS_JOB, trial.NOT_IN_GROUP):
        return True
    if limited and rejected.number == trial.OVER_A_LIMIT:
        return True
    plain = replace(request, partition="", resources=NodeResources(), excluded=frozenset())
    return isinstance(await try_job(plain), Accepted)


def _fix(setup: Setup, request: Request, accounting: bool) -> str:
    if accounting:
        limit = f"set MaxTRESPerJob=gres/{setup.settings.mig_gres}=0"
        return (
            f"Run `sacctmgr modify account root {limit}`, give the tenants' users a limit of their own, and clear any "
            f"that {request.user} has. See {MANUAL}."
        )
    if setup.lending & setup.partitions[request.partition].nodes:
        return (
            f"A lending node is there for sbatch jobs too, so only accounting can keep them from slices. See {MANUAL}."
        )
    return (
        f"In slurm.conf, take the carved nodes out of partition {request.partition}, and into one of their own with "
        f"AllowGroups= a group of the tenants' users. See {MANUAL}."
    )


def _by_hand(mig: str) -> str:
    return f"As an ordinary user, see that `sbatch --test-only --gres={mig}:1 --wrap true` fails."
