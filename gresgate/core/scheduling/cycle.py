"""One scheduling cycle: who is admitted, waits or is evicted, and what is reserved, borrowed and provisioned."""

from collections.abc import Iterator
from contextlib import contextmanager

from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.dedicated_pools import plan_dedicated_pool
from gresgate.core.scheduling.evictions import make_room
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.core.scheduling.loans import plan_loans
from gresgate.core.scheduling.machines import Machines
from gresgate.core.scheduling.moves import keep_room
from gresgate.core.scheduling.plan import Admission, Plan, Wait
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.queue import Queue
from gresgate.core.scheduling.reservations import reserve
from gresgate.core.scheduling.search import NoFit, Search
from gresgate.core.scheduling.shared_pools import plan_shared_nodes
from gresgate.core.scheduling.turns import Turns, weighted_share
from gresgate.core.scheduling.unschedulable import review_unschedulable

# A cycle shares its event loop with the webhook and the extender. So it stops after about 20 ms of work, counted in
# checks of a node, and the next goes on from there. The search that crosses the limit may add one check for each node.
_EFFORT = 2000
_EFFORT_OF_AN_ADMISSION = 15
_EFFORT_WITH_TOPOLOGY = 150  # for the pods that the constraints refer to are counted again

_FAILED = Verdict(Reason.UNSCHEDULABLE, "gresgate failed to judge the pod; an admin finds the cause in its log")


def plan(cluster: Inventory, queue: Queue, policy: Policy, now: float, last: Plan | None = None) -> Plan:
    """Decides what happens to each waiting pod. It leaves its arguments as they were: the caller carries it out."""
    cycle = _Cycle(cluster, queue, policy, now, last or Plan())
    with cluster.trial():
        cycle.pass_on_admission_checks()
        review_unschedulable(cycle.plan, cluster, queue, policy, now)
        cycle.admit_moved_pods()
        blocked = cycle.admit_what_fits()
        cycle.borrow()
        cycle.serve_dedicated_pools()
        blocked = cycle.make_room_for(blocked)
        cycle.reserve_for(blocked)
        cycle.provision_for(blocked)
    return cycle.plan


def judge(pod: Pod, outcome: Placement | NoFit, policy: Policy) -> Verdict:
    """Turns the outcome of a search into what the pod is told."""
    if isinstance(outcome, NoFit):
        if pod.granted_node and outcome.closest:
            message = (
                f"Slurm job {pod.job} runs on {pod.granted_node}, which cannot take the pod: {outcome.closest.why}"
            )
            return Verdict(Reason.GRANTED_NODE_UNFIT, message)
        return outcome.verdict(pod)
    if not pod.claim:
        return Verdict(Reason.ADMITTED, f"Slurm job {pod.job} runs on {pod.granted_node}")
    if unlisted := sorted(set(pod.demand.profiles) - policy.profiles):
        fix = f"an admin must add {', '.join(unlisted)} to the chart value mig.profiles"
        return Verdict(Reason.PROFILE_NOT_LISTED, f"There is room, but the scheduler would refuse: {fix}")
    return Verdict(Reason.ADMITTED, f"There is room for {pod.demand.spell_slices()}")


class _Cycle:
    def __init__(self, cluster: Inventory, queue: Queue, policy: Policy, now: float, last: Plan) -> None:
        self._cluster = cluster
        self._queue = queue
        self._policy = policy
        self._now = now
        self._machines = Machines(cluster, policy.default_zones)
        self._effort_allowed = cluster.effort + _EFFORT
        self.plan = Plan(last.reserve, last.shared, last.loans, last.evictions, last.moves)

    def pass_on_admission_checks(self) -> None:
        self.plan.wait += (Wait([pod], verdict) for pod, verdict in self._queue.checked.values())

    def admit_moved_pods(self) -> None:
        """Gives the replacements of moved pods the room that was kept for them, before anybody's turn."""
        with self._isolating(None):
            self.plan.moves = keep_room(self.plan.moves, self._cluster, self._queue, self._now)
            for pod in filter(None, (self._queue.get(move.replacement) for move in self.plan.moves.pending.values())):
                outcome = Search(pod, self._cluster).anywhere()
                if isinstance(outcome, Placement) and (verdict := judge(pod, outcome, self._policy)).admits:
                    self._admit(pod, verdict, outcome)

    def admit_what_fits(self) -> list[Wait]:
        """Returns, in turn, the slice pods that another node could help."""
        blocked: list[Wait] = []
        queue, admitted = self._queue, {admission.pod.key for admission in self.plan.admit}
        promised = self.plan.evictions.by_pod.keys() - admitted  # each has its own room, so it is like no other pod
        sets = queue.sets(but=admitted | promised) + [each for uid in promised for each in queue.alone(uid)]
        for like, pod in (turns := Turns(sets, weighted_share(self._cluster, self._policy.weights), queue.last_served)):
            if not self._may_go_on():
                break
            with self._isolating(pod):
                outcome = Search(pod, self._cluster).anywhere(like.no_fit)
                verdict = judge(pod, outcome, self._policy)
                if isinstance(outcome, Placement) and verdict.admits:
                    self._admit(pod, verdict, outcome)
                    turns.served()
                elif isinstance(outcome, Placement):
                    self.plan.wait.append(Wait(turns.unserved(), verdict, like))
                elif pod.key not in promised:
                    is_listed = self._policy.profiles.issuperset(pod.demand.profiles)
                    can_be_helped = pod.needs_slices and is_listed and not pod.needs_job
                    waits = blocked if can_be_helped else self.plan.wait
                    waits.append(Wait(turns.unserved(), verdict, like, outcome))
        return blocked

    def borrow(self) -> None:
        if self._may_go_on():
            with self._isolating(None):
                plan_loans(self.plan, self._cluster, self._queue, self._policy.loans, self._now)

    def serve_dedicated_pools(self) -> None:
        pools = self._queue.dedicated
        firsts = [(min(pools[name].pods.values(), key=lambda pod: pod.rank), name) for name in self._queue.due_pools]
        for first, name in sorted(firsts, key=lambda pair: pair[0].rank):
            if not self._may_go_on():
                break
            self.plan.pools_decided.append(name)
            with self._isolating(first):
                plan_dedicated_pool(self.plan, name, self._cluster, self._queue, self._machines, self._policy)

    def make_room_for(self, blocked: list[Wait]) -> list[Wait]:
        """Returns the pods that stay blocked."""
        with self._isolating(None):
            make_room(self.plan, blocked, self._cluster, self._queue, self._policy, self._now, self._may_go_on)
        if not (promised := self.plan.evictions.by_pod):
            return blocked
        helped = set(map(self._queue.like, promised))

        def unhelped(wait: Wait) -> Wait:
            return wait._replace(pods=[pod for pod in wait.pods if pod.key not in promised])

        rest = (unhelped(wait) if wait.like in helped else wait for wait in blocked)
        return [wait for wait in rest if wait.pods]

    def reserve_for(self, blocked: list[Wait]) -> None:
        if self._may_go_on():
            with self._isolating(None):
                reserve(self.plan, blocked, self._cluster, self._policy, self._now, self._may_go_on)

    def provision_for(self, blocked: list[Wait]) -> None:
        """Asks for shared nodes, and tells the blocked pods. They would rather hear of those than of "no room"."""
        is_complete = self._may_go_on()
        if is_complete:
            with self._isolating(None):
                self.plan.shared = plan_shared_nodes(
                    blocked, self._cluster, self._machines, self._policy, self.plan.shared
                )
                self.plan.provision += self.plan.shared.requests
        for wait in blocked:
            verdict = self.plan.shared.verdicts.get(wait.like, wait.verdict) if wait.like else wait.verdict
            if not (verdict.admits and wait.pods[0].gated):
                self.plan.wait.append(wait._replace(verdict=verdict))
            elif is_complete:
                self.plan.admit += (Admission(pod, verdict) for pod in wait.pods)

    def _admit(self, pod: Pod, verdict: Verdict, placement: Placement) -> None:
        self._cluster.assume(pod, placement)
        self.plan.admit.append(Admission(pod, verdict, placement))
        self._effort_allowed -= _EFFORT_WITH_TOPOLOGY if pod.constraints.concern_other_pods else _EFFORT_OF_AN_ADMISSION

    def _may_go_on(self) -> bool:
        if self._cluster.effort < self._effort_allowed:
            return True
        self.plan.wake_at(self._now)
        return False

    @contextmanager
    def _isolating(self, pod: Pod | None) -> Iterator[None]:
        """Keeps a pod, or a step, that trips over a bug of ours from stopping the cycle for all."""
        try:
            yield
        except Exception as error:
            self.plan.failures.append((pod, error))
            self.plan.wait += [Wait([pod], _FAILED)] if pod else []
