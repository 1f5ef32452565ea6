"""How long things may take once faults have stopped, judged by what is really so."""

from collections import Counter
from functools import cached_property

from gresgate.core import names
from tests.simulation.clock import now
from tests.simulation.manifests import is_gresgates, is_live, limits, name_of, node_of, profile_of, uid
from tests.simulation.scheduler import repels, why_refused

WIDGET = "example.com/widget"  # a resource that kube-scheduler counts, and gresgate knows nothing of
BUYER, MOST_SHARED_NODES, MOST_TPU_NODES = "burst", 2, 4

# A poll, the wait for a job's turn to be read, and the three seconds in which a container stops.
ORPHAN_SECONDS = 10
# Time for several refused pods ahead of it to give way, for a reservation to lapse, and for a node to be bought.
START_SECONDS = 120
# What was learned from the scheduler's refusal of like pods may outlast its cause, until it expires.
REFUSED_START_SECONDS = 600 + START_SECONDS

# The memory slots that each profile takes on an H100, and where it may start.
_PLACES = {"1g.10gb": (1, range(7)), "2g.20gb": (2, (0, 2, 4)), "3g.40gb": (4, (0, 4)), "7g.80gb": (8, (0,))}


def has_place(profile, allocations):
    """Says whether the profile fits beside these allocations on one GPU."""
    taken = {slot for piece in allocations for slot in range(piece["start"], piece["start"] + piece["size"])}
    size, starts = _PLACES[profile]
    return any(taken.isdisjoint(range(start, start + size)) for start in starts)


class Room:
    """What could run now. Bound pods, their jobs and others' jobs take room. What is held for a waiting pod is free."""

    def __init__(self, world, pods):
        self._world, self._pods = world, pods
        self._bound = [pod for pod in pods if is_live(pod)]

    def fits(self, pod):
        if node_of(pod):
            return True
        if names.TPU in limits(pod):
            return len(self._world.api.all("nodepoolclaims")) - self._shared_nodes < MOST_TPU_NODES
        if self._waits_its_turn(pod):
            return False
        nodes = sum(self._takes(node, pod) for node in self._world.api.all("nodes"))
        if gang := pod["metadata"]["labels"].get(names.GANG):
            members = [other for other in self._pods if other["metadata"]["labels"].get(names.GANG) == gang]
            return sum(not node_of(member) for member in members) == 2 <= nodes
        return nodes > 0 or self._may_buy_a_node(pod)

    def _waits_its_turn(self, pod):
        """Slurm cannot be told of anti-affinity, so by design such pods get their jobs one at a time."""
        queued = (other for other in self._pods if names.JOB in other["metadata"]["labels"] and not node_of(other))
        has_job = names.JOB in pod["metadata"]["labels"]
        return not has_job and any(repels(pod, other) or repels(other, pod) for other in queued)

    def _may_buy_a_node(self, pod):
        is_listed = pod["metadata"]["namespace"] == BUYER
        return is_listed and WIDGET not in limits(pod) and self._shared_nodes < MOST_SHARED_NODES

    @cached_property
    def _shared_nodes(self):
        return sum(claim["spec"]["gpuPool"] == "shared" for claim in self._world.api.all("nodepoolclaims"))

    def _takes(self, node, pod):
        world, name, namespace = self._world, name_of(node), pod["metadata"]["namespace"]
        is_slurms, is_bought = name in world.slurm.nodes, name.startswith(tuple(world.cloud.pools))
        if is_slurms != (namespace == "hpc") or (is_bought and namespace != BUYER):
            return False
        neighbours = [other for other in self._bound if node_of(other) == name]
        if why_refused(pod, node, neighbours) or (is_slurms and not self._slurm_has_room(name)):
            return False
        return not profile_of(pod) or self._has_slots(name, profile_of(pod), neighbours)

    def _slurm_has_room(self, name):
        slurm = self._world.slurm
        in_use = {pod["metadata"]["labels"].get(names.JOB) for pod in self._bound}  # a gang's job keeps all its nodes
        is_ours = self._world.promises.is_ours
        jobs = [job for job in slurm.holders()[name] if job.over or not is_ours(job) or str(job.id) in in_use]
        return len(jobs) < slurm.nodes[name].gres[0].units

    def _has_slots(self, name, profile, neighbours):
        if not self._world.machines[name].is_carved:
            return False
        record, owners = self._world.api.find("gpunodes", name) or {"spec": {}}, set(map(uid, neighbours))
        held = [piece for piece in record["spec"].get("allocations", ()) if piece["pod"]["uid"] in owners]
        on_each_gpu = ([piece for piece in held if piece["gpu"] == gpu] for gpu in {piece["gpu"] for piece in held})
        places = [has_place(profile, pieces) for pieces in on_each_gpu]
        return any(places) or len(places) < self._world.machines[name].gpu_count


class EmptyRoom(Room):
    """What could run if nothing else did."""

    def __init__(self, world, pods):
        super().__init__(world, [pod for pod in pods if not node_of(pod)])

    def _waits_its_turn(self, pod):
        return False

    def _slurm_has_room(self, name):
        return True


class Deadlines:
    """A clock runs for each orphan and for each pod that fits. It is reset when the pod is no longer either."""

    def __init__(self, world, room):
        self._world, self._room = world, room
        self._orphaned_since, self._fitting_since = {}, {}
        self._short_gangs = set()  # their jobs, each of which keeps its nodes a while for a pod to replace the lost one
        self._judged = None

    @property
    def are_pending(self):
        return bool(self._orphaned_since or self._fitting_since)

    def check(self):
        api, slurm, hold = self._world.api, self._world.slurm, self._world.promises.hold
        state = api.version, [(job.state, job.restarts, slurm.is_completing(job)) for job in slurm.jobs.values()]
        if state != self._judged:
            self._judged = state
            self._judge(api.all("pods"))
        for name, since in self._orphaned_since.items():
            hold(2, now() - since <= ORPHAN_SECONDS, f"orphan {name} does not go in time")
        for_gangs = sum(self._world.settings.slurm.bind_seconds for _ in self._short_gangs)
        for (name, seconds, needs_job), since in self._fitting_since.items():
            hold(5, now() - since <= seconds + needs_job * for_gangs, f"pod {name} fits, and does not start in time")

    def _judge(self, pods):
        room, ours = self._room(self._world, pods), list(filter(is_gresgates, pods))
        orphans = [name_of(pod) for pod in ours if is_live(pod) and not self._world.promises.job_runs(pod)]
        fitting = [
            (
                name_of(pod),
                REFUSED_START_SECONDS if WIDGET in limits(pod) else START_SECONDS,
                names.NEEDS_JOB in pod["metadata"]["annotations"],
            )
            for pod in ours
            if pod["status"]["phase"] == "Pending" and room.fits(pod)
        ]
        waiting = (pod["metadata"]["labels"] for pod in ours if not node_of(pod))
        members = Counter(labels[names.JOB] for labels in waiting if names.GANG in labels and names.JOB in labels)
        running = {str(job.id) for job in self._world.slurm.jobs.values() if job.state == "RUNNING"}
        bound = {pod["metadata"]["labels"].get(names.JOB) for pod in ours if is_live(pod)}
        self._short_gangs |= {job for job in running - bound if members[job] == 1}
        self._orphaned_since = {key: self._orphaned_since.get(key, now()) for key in orphans}
        self._fitting_since = {key: self._fitting_since.get(key, now()) for key in fitting}
