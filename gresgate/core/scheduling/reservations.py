"""Reserves GPUs to drain for a pod that has waited long, so that small pods cannot starve a large one.

Among pods that compete for a node only the first reserves, which bounds the capacity that stands idle. A reservation
lapses when it keeps another pod out and none of its GPUs' occupants leaves. Those GPUs are tried again once one has
left, with twice as much patience as that took, so a large pod still gets its turn among long-lived small ones.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from gresgate.core.mig.gpu_node import Reservation
from gresgate.core.mig.packing import pack
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason
from gresgate.core.scheduling.filter import Cause, is_not_reserved
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.plan import Lapse, Plan, Progress, Reservations, Wait
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.search import Search

_NODES_COMPARED = 8


def reserve(
    plan: Plan, blocked: Sequence[Wait], cluster: Inventory, policy: Policy, now: float, may_go_on: Callable[[], bool]
) -> None:
    last, overdue = plan.reserve, _overdue(plan, blocked, policy, now)
    lapses = _review_lapses(last.lapses, cluster, now) if overdue else {}
    earlier = _stored(last, cluster, now)
    # An admitted pod keeps its reservation until it is bound.
    by_node = {name: progress for name, progress in earlier.items() if progress.reservation.pod.uid in cluster.assumed}
    obstacles = (wait.no_fit.closest for wait in blocked if wait.no_fit)
    keeps_pods_out = {obstacle.node for obstacle in obstacles if obstacle and obstacle.rule is is_not_reserved}
    for name in keeps_pods_out.intersection(earlier).difference(by_node):
        progress = earlier[name]
        patience = max(
            [policy.reserve_after_seconds, *(s.patience for gpu, s in lapses.items() if gpu in progress.gpus)]
        )
        if now < progress.since + patience:
            plan.wake_at(progress.since + patience)
        elif progress.occupants:
            lapses |= {gpu: Lapse(name, progress.occupants, progress.since) for gpu in progress.gpus}
    barred, found_none = _barred(plan, lapses), set()
    for pod in overdue:
        search = Search(pod, cluster)
        if any(_is_full(search, name) for name in by_node):
            continue
        own = [name for name, progress in earlier.items() if progress.reservation.pod == pod.ref]
        closest = None
        if own or pod.key in last.found_none:
            closest = _closest(pod, search, [*own, *cluster.changed_since(last.version)], cluster, earlier, barred)
        if closest is None and pod.key not in last.found_none:
            if not may_go_on():
                by_node = earlier | by_node
                break
            closest = _closest(pod, search, cluster.layouts.emptiest_first(), cluster, earlier, barred)
        if closest is None:
            found_none.add(pod.key)
            continue
        name, gpus = closest
        reservation = Reservation(pod.ref, pod.priority, gpus)
        is_unchanged = name in earlier and earlier[name].reservation == reservation
        by_node[name] = (
            earlier[name] if is_unchanged else Progress(reservation, _occupants(cluster.nodes[name], gpus), now)
        )
    plan.reserve = Reservations(by_node, lapses, frozenset(found_none), cluster.version)


def _overdue(plan: Plan, blocked: Sequence[Wait], policy: Policy, now: float) -> list[Pod]:
    """Returns, in turn, the pods that may reserve. One that has a reservation keeps its turn until it starts.

    A pod counts as having waited as long as those of other namespaces that it goes before. Otherwise they would
    reserve the GPUs, and so take its turn.
    """
    overdue: list[Pod] = []
    holders = {progress.reservation.pod for progress in plan.reserve.by_node.values()}
    behind: defaultdict[int, set[str]] = defaultdict(set)  # by priority: the namespaces with an overdue pod
    for pod in (wait.pods[0] for wait in reversed(blocked) if wait.verdict.reason is Reason.NO_SLICE_FREE):
        namespace, others = pod.ref.namespace, behind[pod.priority]
        goes_before_others = any(other != namespace for other in others)
        if goes_before_others or pod.ref in holders or now >= pod.created + policy.reserve_after_seconds:
            overdue.insert(0, pod)
            others.add(namespace)
        else:
            plan.wake_at(pod.created + policy.reserve_after_seconds)
    return sorted(overdue, key=lambda pod: (-pod.priority, pod.ref not in holders))


def _stored(last: Reservations, cluster: Inventory, now: float) -> dict[str, Progress]:
    """Returns the reservations so far, with their progress. A new leader knows only those in the ledger."""
    by_node = {name: progress for name, progress in last.by_node.items() if name in cluster.nodes}
    for name in cluster.reserved.difference(by_node) if not last.version else ():
        if reservation := cluster.nodes[name].record.spec.reservation:
            by_node[name] = Progress(reservation, _occupants(cluster.nodes[name], reservation.gpus), now)
    for name, progress in by_node.items():
        occupants = _occupants(cluster.nodes[name], progress.gpus)
        by_node[name] = Progress(
            progress.reservation, occupants, progress.since if occupants >= progress.occupants else now
        )
    return by_node


def _review_lapses(lapses: Mapping[str, Lapse], cluster: Inventory, now: float) -> dict[str, Lapse]:
    def lifted(lapse: Lapse) -> Lapse:
        is_stuck = lapse.occupants.issubset(cluster.nodes[lapse.node].owners)
        return lapse if lapse.patience or is_stuck else lapse._replace(patience=2 * (now - lapse.since))

    return {gpu: lifted(lapse) for gpu, lapse in lapses.items() if lapse.node in cluster.nodes}


def _barred(plan: Plan, lapses: Mapping[str, Lapse]) -> set[str]:
    """Returns the GPUs that nobody may reserve: they do not drain, or a preemption or a move counts on them.

    A reservation there could keep out the pod for which the victims go, or the replacement of a moved pod.
    """
    stuck = {gpu for gpu, lapse in lapses.items() if not lapse.patience}
    emptied = (eviction.reservation.gpus for eviction in plan.evictions.by_pod.values())
    return stuck.union(*emptied, *(move.kept for move in plan.moves.pending.values()))


def _is_full(search: Search, name: str) -> bool:
    """Says whether the pod would fit on the node once our pods had left."""
    obstacle = search.obstacle(name)
    return obstacle is not None and obstacle.cause is Cause.FULL


def _closest(
    pod: Pod,
    search: Search,
    names: Iterable[str],
    cluster: Inventory,
    earlier: Mapping[str, Progress],
    barred: Container[str],
) -> tuple[str, tuple[str, ...]] | None:
    """Returns the emptiest GPUs that would hold the pod. What it has already wins a tie, or it would hop about."""

    def options() -> Iterator[tuple[int, bool, str, tuple[str, ...]]]:
        for name in names:
            progress, node = earlier.get(name), cluster.nodes[name]
            own = progress.gpus if progress and progress.reservation.pod == pod.ref else ()
            if _is_full(search, name) and (gpus := _fewest_gpus(pod, node, own, barred)):
                yield sum(node.gpus[uuid].slots_used for uuid in gpus), gpus != own, name, gpus

    closest = min(islice(options(), _NODES_COMPARED), default=None)
    return closest[2:] if closest else None


def _fewest_gpus(pod: Pod, node: NodeInfo, own: tuple[str, ...], barred: Container[str]) -> tuple[str, ...]:
    draining = (uuid for uuid in node.gpus if uuid not in barred)
    by_use = sorted(draining, key=lambda uuid: (node.gpus[uuid].slots_used, uuid not in own))
    emptied = node.emptied_gpus()
    for count in range(1, len(by_use) + 1):
        if packing := pack({uuid: emptied[uuid] for uuid in by_use[:count]}, pod.demand.profiles):
            return tuple(sorted({place.gpu for place in packing.places}))
    return ()


def _occupants(node: NodeInfo, gpus: tuple[str, ...]) -> frozenset[str]:
    return frozenset(allocation.pod.uid for allocation in node.record.spec.allocations if allocation.gpu in gpus)
