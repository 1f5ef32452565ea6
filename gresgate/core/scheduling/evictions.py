"""Makes room for blocked slice pods by moving or preempting others, and sees each eviction through.

The GPUs are reserved before anybody is evicted, and stay so until the pod is bound. Each cycle checks again that the
pod would start, so an eviction that has lost its purpose is called off.
"""

from collections.abc import Callable, Sequence, Set
from functools import cached_property
from itertools import islice

from msgspec.structs import replace

from gresgate.core.mig.gpu_node import Reservation
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.filter import Cause
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.moves import Mover, keep_room
from gresgate.core.scheduling.occupants import gang_key
from gresgate.core.scheduling.plan import Attempt, Eviction, Evictions, Move, Moves, Plan, Reservations, Wait
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.preemption import (
    NODES_AT_ONCE,
    can_have_room_made,
    cheapest_victims,
    nodes_to_try,
    preempting_pools,
)
from gresgate.core.scheduling.prefilter import context_of
from gresgate.core.scheduling.queue import LikePods, Queue
from gresgate.core.scheduling.room import deadline, take_room, would_start
from gresgate.core.scheduling.turns import Turns, weighted_share
from gresgate.core.scheduling.victims import Allowance, Victims, is_running

_MOST_AT_ONCE = 32  # pods for which room is being made, each of which is checked in every cycle
_AVOID_SECONDS = 600
_RETRY_SECONDS = 300  # for what a search depends on and no change of a node shows, such as a victim's gang
_LOOK_SECONDS = 1  # between looks for a move that find none
_PODS_LOOKED_AT = 8
_PAUSES_AT_REST = 10  # a replacement stays put for this many times the pause between moves


def make_room(
    plan: Plan,
    blocked: Sequence[Wait],
    cluster: Inventory,
    queue: Queue,
    policy: Policy,
    now: float,
    may_go_on: Callable[[], bool],
) -> None:
    pools = preempting_pools(cluster)
    if not (pools or cluster.occupants.nodes_with_movable or plan.evictions.by_pod or plan.moves.pending):
        plan.evictions = Evictions()
        return
    step = _Step(plan, cluster, queue, policy, now)
    with cluster.trial():
        step.review()
        if cluster.switches.is_paused(now):
            plan.wake_at(now + _RETRY_SECONDS)
        else:
            step.serve(blocked, may_go_on)
            step.end_a_loan()
    step.conclude()


def forecast(pod: Pod, cluster: Inventory, now: float) -> Verdict | None:
    """Says who would be evicted for a pod that fits nowhere, if it were created now."""
    if not can_have_room_made(pod) or cluster.switches.is_paused(now):
        return None
    allowance = Allowance(cluster.budgets.values(), ())
    names = islice(nodes_to_try(pod, cluster, cluster.nodes.keys()), NODES_AT_ONCE)
    preempted = cheapest_victims(pod, names, cluster, allowance, Reservations(), now)
    moved = None if gang_key(pod) else Mover(cluster, Moves(), allowance, now).for_pod(pod, (), Reservations())
    victims = moved if moved and (preempted is None or preempted.pods) else preempted
    if victims is None:
        return None
    pods = ", ".join(str(victim.ref) for victim in victims.pods)
    how = f"{'moving' if victims is moved else 'preempting'} {pods}" if pods else "pods that are ending"
    return Verdict(Reason.MAKING_ROOM, f"Room would be made on node {victims.node}, by {how}")


class _Step:
    def __init__(self, plan: Plan, cluster: Inventory, queue: Queue, policy: Policy, now: float) -> None:
        self._plan, self._cluster, self._queue, self._policy, self._now = plan, cluster, queue, policy, now
        self._last = last = plan.evictions
        self._changed = list(cluster.changed_since(last.version)) if last.attempts else []
        self._by_pod: dict[str, Eviction] = {}
        self._attempts: dict[LikePods, Attempt] = {}
        self._avoided = {name: until for name, until in last.avoided_until.items() if now < until}
        self._spared = {uid: until for uid, until in queue.spared_until.items() if now < until}
        rest = _PAUSES_AT_REST * policy.move_seconds
        moved_at = {uid: time for uid, time in plan.moves.moved_at.items() if now < time + rest}
        self._moves = plan.moves._replace(moved_at=moved_at)
        if self._moves.looked_for and (cluster.version, self._inputs) != (last.version, plan.moves.inputs):
            self._moves = self._moves._replace(looked_for=frozenset())
        self._looks_left = _PODS_LOOKED_AT if now >= self._moves.next_at and not self._moves.pending else 0

    def review(self) -> None:
        """Keeps the evictions that still serve their end."""
        for key, eviction in self._last.by_pod.items():
            running = [victim for victim in eviction.victims if is_running(victim, self._cluster)]
            if self._now >= eviction.deadline:
                if eviction.victims and not eviction.ends_a_loan:
                    self._avoided[eviction.node] = self._now + _AVOID_SECONDS
            elif (placement := self._cluster.assumed.get(key)) and not eviction.ends_a_loan:
                if placement.node == eviction.node:
                    self._by_pod[key] = eviction._replace(victims=())
            elif self._may_go_ahead(eviction, running) and self._still_serves(key, eviction):
                self._hold(self._queue.get(key), eviction)
                continue
            else:
                self._plan.wake_at(self._now)  # for its pod was left out of this cycle's search
            self._changed.append(eviction.node)  # other pods may have left its GPUs alone
            pending = {uid: move for uid, move in self._moves.pending.items() if move.pod not in running}
            self._moves = self._moves._replace(pending=pending)

    def serve(self, blocked: Sequence[Wait], may_go_on: Callable[[], bool]) -> None:
        """Takes the blocked pods in turn. Pods that are ending are the cheapest way to room, then moves."""
        sets = [(wait.like, wait.pods) for wait in blocked if wait.like and self._might_get_room(wait)]
        turns = Turns(sets, weighted_share(self._cluster, self._policy.weights), self._queue.last_served)
        for like, pod in turns:
            if len(self._by_pod) >= _MOST_AT_ONCE or not may_go_on():
                break
            if pod.key in self._by_pod or self._make_room_for(like, pod):
                turns.served()

    def end_a_loan(self) -> None:
        mover = self._mover(None) if self._cluster.with_loans and not self._queue.borrowers else None
        if victims := mover and mover.to_end_a_loan(self._avoided):
            why = Verdict(Reason.MOVED, f"Moved so that a GPU of node {victims.node} can go back to Slurm")
            self._hold(None, self._move(victims.pods[0], victims, why)._replace(ends_a_loan=True))

    def conclude(self) -> None:
        plan, cluster = self._plan, self._cluster
        plan.evictions = Evictions(self._by_pod, self._attempts, self._avoided, cluster.version)
        plan.moves = self._moves
        for eviction in self._by_pod.values():
            running = tuple(victim for victim in eviction.victims if is_running(victim, cluster))
            if running and _is_stored(eviction, cluster):
                plan.evict.append(eviction._replace(victims=self._allowance.guarded_first(running)))
        rest = _PAUSES_AT_REST * self._policy.move_seconds
        times = [*self._avoided.values(), *self._spared.values()]
        times += (time + rest for time in self._moves.moved_at.values())
        times += (eviction.deadline for eviction in self._by_pod.values())
        times += (move.until for move in self._moves.pending.values())
        if times:
            plan.wake_at(min(times))

    @cached_property
    def _allowance(self) -> Allowance:
        return Allowance(self._cluster.budgets.values(), self._spared)

    @cached_property
    def _inputs(self) -> object:
        """What a search for victims depends on, beside the pod and the nodes."""
        budgets, period = list(self._cluster.budgets.values()), self._now // _RETRY_SECONDS
        left_alone = set(self._spared), set(self._avoided), set(self._moves.moved_at)
        return budgets, [pool.spec for pool in self._cluster.gpu_pools.values()], left_alone, period

    def _might_get_room(self, wait: Wait) -> bool:
        first = wait.pods[0]
        may_evict = first.may_preempt or bool(self._cluster.occupants.nodes_with_movable)
        return may_evict and _lacks_only_room(wait) and can_have_room_made(first)

    def _may_go_ahead(self, eviction: Eviction, running: Sequence[Pod]) -> bool:
        """Leaves budgets to the API server, for a budget may show an eviction before the pod does."""
        if eviction.node not in self._cluster.nodes or any(victim.key in self._spared for victim in running):
            return False
        return eviction.why.reason is not Reason.MOVED or all(victim.key in self._moves.pending for victim in running)

    def _still_serves(self, key: str, eviction: Eviction) -> bool:
        if eviction.ends_a_loan:
            return any(victim.key in self._moves.pending for victim in eviction.victims)
        pod = self._queue.get(key)
        return pod is not None and would_start(pod, _victims_of(eviction), self._cluster, self._now)

    def _hold(self, pod: Pod | None, eviction: Eviction) -> None:
        """Counts the eviction as done for the rest of this step, so that no victim or room is counted twice."""
        self._by_pod[eviction.reservation.pod.uid] = eviction
        self._allowance.spend(victim for victim in eviction.victims if is_running(victim, self._cluster))
        if pod and not eviction.ends_a_loan:
            as_reserved = replace(pod, priority=eviction.reservation.priority)
            take_room(as_reserved, _victims_of(eviction), self._cluster, self._now)

    def _make_room_for(self, like: LikePods, pod: Pod) -> bool:
        names, gang = self._untried(like, pod), gang_key(pod)
        victims = self._preempt(pod, names[:NODES_AT_ONCE]) if names else None
        mover = None if gang or (victims and not victims.pods) else self._mover(like)
        if moved := mover and mover.for_pod(pod, self._avoided, self._plan.reserve):
            why = Verdict(Reason.MOVED, f"Moved to make room for pod {pod.ref} on node {moved.node}")
            self._hold(pod, self._move(pod, moved, why))
            return True
        if victims and (chosen := self._for_its_gang(pod, victims) if gang else [(pod, victims)]):
            for member, its_victims in chosen:
                why = Verdict(Reason.PREEMPTED, f"Preempted by pod {member.ref}, which has priority {member.priority}")
                self._hold(member, self._eviction(member, its_victims, why))
            return True
        if names or like in self._last.attempts:
            self._attempts[like] = Attempt((context_of(pod, self._cluster), self._inputs), names[NODES_AT_ONCE:])
            period_ends = (self._now // _RETRY_SECONDS + 1) * _RETRY_SECONDS
            self._plan.wake_at(self._now if names[NODES_AT_ONCE:] else period_ends)
        return False

    def _untried(self, like: LikePods, pod: Pod) -> list[str]:
        last = self._last.attempts.get(like)
        if last and last.inputs == (context_of(pod, self._cluster), self._inputs):
            return self._nodes_for(pod, among={*last.untried, *self._changed})
        return self._nodes_for(pod, among=self._cluster.nodes.keys())

    def _nodes_for(self, pod: Pod, among: Set[str]) -> list[str]:
        """Puts first the nodes where room is on its way: for the pod under an earlier leader, or for other pods."""
        cluster = self._cluster
        if not (pod.may_preempt and among):
            return []
        stored = {name: cluster.nodes[name].record.spec.reservations for name in sorted(cluster.reserved)}
        own = (name for name, reservations in stored.items() if any(each.pod == pod.ref for each in reservations))
        begun = [*own, *(each.node for each in self._by_pod.values() if each.reservation.priority <= pod.priority)]
        pools = preempting_pools(cluster)
        begun = [name for name in begun if name in among and cluster.nodes[name].record.spec.pool in pools]
        others = nodes_to_try(pod, cluster, among)
        return [name for name in dict.fromkeys([*begun, *others]) if name not in self._avoided]

    def _preempt(self, pod: Pod, names: Sequence[str]) -> Victims | None:
        return cheapest_victims(pod, names, self._cluster, self._allowance, self._plan.reserve, self._now)

    def _for_its_gang(self, first: Pod, victims: Victims) -> list[tuple[Pod, Victims]]:
        """Finds victims for every waiting member of the pod's gang, or for none."""
        cluster, gang, everywhere = self._cluster, gang_key(first), self._cluster.nodes.keys()
        members = [pod for pod in self._queue if gang_key(pod) == gang and pod is not first]
        members = [pod for pod in members if pod.key not in cluster.assumed and pod.key not in self._by_pod]
        chosen = [(first, victims)]
        with cluster.trial():
            for member in members if len(members) < _MOST_AT_ONCE else ():
                self._allowance.spend(chosen[-1][1].pods)
                take_room(*chosen[-1], cluster, self._now)
                names = list(dict.fromkeys([*(each.node for _, each in chosen), *self._nodes_for(member, everywhere)]))
                found = self._preempt(member, names[:NODES_AT_ONCE]) if can_have_room_made(member) else None
                if found is None:
                    self._allowance.refund(chosen[-1][1].pods)
                    break
                chosen.append((member, found))
        self._allowance.refund(pod for _, each in chosen[:-1] for pod in each.pods)
        return chosen if len(chosen) > len(members) else []

    def _mover(self, like: LikePods | None) -> Mover | None:
        """Returns a mover, unless a look for these pods would find nothing new, or it is too soon for one."""
        moves = self._moves
        if not self._cluster.occupants.nodes_with_movable or like in moves.looked_for:
            return None
        if not self._looks_left:
            if self._now < moves.next_at:
                self._plan.wake_at(moves.next_at)
            return None
        self._looks_left -= 1
        looked_for, next_at = moves.looked_for | {like}, self._now + _LOOK_SECONDS
        self._moves = moves._replace(next_at=next_at, looked_for=looked_for, inputs=self._inputs)
        return Mover(self._cluster, self._moves, self._allowance, self._now)

    def _move(self, pod: Pod, victims: Victims, why: Verdict) -> Eviction:
        eviction = self._eviction(pod, victims, why)
        self._looks_left = 0
        moves = self._moves._replace(
            pending={victim.key: Move(victim, victims.gpus, eviction.deadline) for victim in victims.pods},
            moved_at={**self._moves.moved_at, **{v.controller.uid: self._now for v in victims.pods if v.controller}},
            next_at=self._now + self._policy.move_seconds,
            looked_for=frozenset(),
        )
        self._moves = keep_room(moves, self._cluster, self._queue, self._now)
        return eviction

    def _eviction(self, pod: Pod, victims: Victims, why: Verdict) -> Eviction:
        priority = max(each.priority for each in (pod, *victims.pods))  # which keeps a moved pod from coming back
        earlier = (other.deadline for other in self._by_pod.values() if other.node == victims.node)
        until = max([deadline(self._cluster.nodes[victims.node], victims.pods, self._now), *earlier])
        return Eviction(victims.node, Reservation(pod.ref, priority, victims.gpus), victims.pods, why, until)


def _lacks_only_room(wait: Wait) -> bool:
    return bool(wait.no_fit and wait.no_fit.closest and wait.no_fit.closest.cause is Cause.FULL)


def _victims_of(eviction: Eviction) -> Victims:
    return Victims((), eviction.node, eviction.reservation.gpus, eviction.victims)


def _is_stored(eviction: Eviction, cluster: Inventory) -> bool:
    return eviction.reservation in cluster.nodes[eviction.node].record.spec.reservations
