"""Decides which pods must start together as one Slurm job, and how many they are."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import Demand, demand_of
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Followers, Pod
from gresgate.core.slurm.job_settings import JobSettings, gang_in
from gresgate.core.workloads.declared import DeclaredKinds
from gresgate.core.workloads.kinds import Found, members_of
from gresgate.core.workloads.lineage import Lineage, annotations_of, labels_of, manifest_of, reading_sizes
from gresgate.core.workloads.marks import is_placed_by_kueue
from gresgate.core.workloads.members import Role
from gresgate.core.workloads.pod_groups import joined_gang, joins_a_gang


class Gang(NamedTuple):
    key: str
    size: int
    elastic: bool = False  # `size` is a minimum, and once it is met further pods need not wait for each other
    roles: Sequence[Role] = ()  # if it is all of one workload's making, so that no other pod can join
    since: float = 0  # older pods belong to an earlier start of it
    followers: Followers | None = None
    why_too_few: str = ""

    def key_for(self, pod: Pod) -> str:
        """Returns its key in the whole cluster. A job has one user, so each person's pods are a gang of their own."""
        return f"{pod.user}@{pod.ref.namespace}/{self.key}" if pod.user else f"{pod.ref.namespace}/{self.key}"

    def size_after(self, members: Sequence[Pod]) -> int:
        """Leaves out the Jobs' pods that have succeeded and get no successor. A Job's status says so only later."""
        done = (pod for pod in members if pod.finished and not pod.exit_code and pod.kill_time is None)
        if not (self.roles and (succeeded := Counter(pod.controller.name for pod in done if pod.controller))):
            return self.size
        left = sum(role.batch.at_once(succeeded) if role.batch else role.pods for role in self.roles)
        return max(1, min(self.size, left))

    def next_job(self, waiting: int, holding: Sequence[Pod], size: int) -> int:
        """Returns how many of the waiting pods get a new job, or 0 while they must wait for more.

        `holding` are the members that have a node in a live job. Where the gang has grown, or the last pods do not fit
        in that job, they get one more, for no others will come.
        """
        staying = sum(pod.kill_time is None for pod in holding)
        if waiting >= size:
            return size
        is_the_rest = self.roles and staying == len(holding) and waiting + staying >= size
        return waiting if is_the_rest else 0


class Counting(NamedTuple):
    """What decides which of a workload's pods get a job."""

    all_pods: bool = False
    gpu_claims: Collection[object] = ()  # those of its DRA requests that are for GPUs

    def counts(self, pod: PodManifest, demand: Demand | None = None) -> bool:
        """Says whether a tenant's pod gets a Slurm job, unless it is a DaemonSet's. `demand` saves reading it again."""
        if self.all_pods or joins_a_gang(pod) or (demand or demand_of(pod.spec)).wants_devices:
            return True
        return any(request in self.gpu_claims for request in pod.spec.dra_requests)


def gang_of(
    pod: Pod, settings: JobSettings, lineage: Lineage, counting: Counting, declared: DeclaredKinds
) -> Gang | None:
    """Returns the pod's gang, if any.

    A pod that Kueue has placed is in none: a job cannot be told which of its nodes each pod must have.
    """
    if settings.gang == "false" or is_placed_by_kueue(pod.notes):
        return None
    with reading_sizes():
        joined = settings.gang != "true" and joined_gang(settings.gang, settings.gang_size, pod.notes, lineage)
        if not (joined or settings.gang or names.LWS_GROUP in pod.notes):
            return None
        found = members_of(pod, lineage.owners, declared)
        if joined:
            return Gang(*joined, why_too_few=_why_too_few(found, joined.size))
        by_default = "true" if names.LWS_GROUP in pod.notes else ""
        return _of_workload(found, gang_in(*map(annotations_of, found.owners)) or by_default, counting)


def _of_workload(found: Found, inherited: str, counting: Counting) -> Gang:
    members = found.members
    if members.no_gang:
        raise Invalid(f'{names.GANG}: "true" {members.no_gang}')
    roles = [role for role in members.gang if _is_in_the_gang(role, inherited, counting)]
    key = "/".join(filter(None, (found.key, members.gang_name)))
    return Gang(
        key, max(1, sum(role.pods for role in roles)), roles=roles, since=members.since, followers=members.followers
    )


def _is_in_the_gang(role: Role, inherited: str, counting: Counting) -> bool:
    if role.template is None:
        return True
    notes = labels_of(role.template) | annotations_of(role.template)
    joins = (gang_in(role.annotations, notes) or inherited) == "true" and not is_placed_by_kueue(notes)
    return joins and counting.counts(manifest_of(role.template))


def _why_too_few(found: Found, size: int) -> str:
    """Says why the pod's own workload cannot make the whole gang. Another workload still might."""
    at_once = sum(role.pods for role in found.members.gang)
    return f"{found.title} makes only {at_once} at once: {found.members.advice}" if 0 < at_once < size else ""
