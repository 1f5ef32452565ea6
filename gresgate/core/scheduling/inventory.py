"""The cluster as scheduling sees it: every node, the pods that are bound there, and those that are assumed there.

As in kube-scheduler, a pod is assumed on a node from the decision until its binding shows. The extender chooses for
itself, so an assumption stands only for "as much room as this", and is forgotten when another pod takes its place.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from operator import add, sub
from typing import NamedTuple

from gresgate.core.mig.gpu_node import GpuNode, Loan, Place
from gresgate.core.mig.packing import Cost
from gresgate.core.objects.budgets import Budget
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.switches import Switches
from gresgate.core.objects.volumes import Storage
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.scheduling.layout_index import LayoutIndex
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.occupants import Occupants
from gresgate.core.scheduling.refusal import Refusal
from gresgate.core.scheduling.shares import Shares
from gresgate.core.scheduling.topology import Placed, Topology


class Placement(NamedTuple):
    node: str
    places: tuple[Place, ...] = ()
    cost: Cost = (0, 0)


class Inventory:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeInfo] = {}
        self.assumed: dict[str, Placement] = {}
        self.storage = Storage()
        self.gpu_pools: dict[str, GpuPool] = {}
        self.pool_claims: dict[str, NodePoolClaim] = {}
        self.budgets: dict[str, Budget] = {}
        self.switches = Switches()
        self.refusals: dict[Hashable, Refusal] = {}  # by the signature of the pods

        self.layouts = LayoutIndex()
        self.topology = Topology()
        self.occupants = Occupants()
        self.shares = Shares(self.topology.placed)
        self.allotted_on: dict[str, str] = {}  # by pod
        self.reserved: set[str] = set()
        self.in_slurm: set[str] = set()  # of the nodes that have a GpuNode
        self.lenders: set[str] = set()  # the nodes whose GPUs are carved only on loan
        self.with_loans: set[str] = set()
        self.nodes_of_pool: dict[str, set[str]] = {}  # by NodePoolClaim
        self.version = 0
        self.nodes_checked = 0
        self._pods_on: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self._places_assumed_on: defaultdict[str, dict[str, tuple[Place, ...]]] = defaultdict(dict)
        self._changed_at: dict[str, int] = {}  # the latest last
        self._undo: list[Callable[[], object]] | None = None

    @property
    def effort(self) -> int:
        """Counts the work that searches have done, in checks of a node. Matching a selector is a tenth of one."""
        return self.nodes_checked + (self.topology.pods_selected.scanned + self.topology.nodes_counted.scanned) // 10

    def loans(self) -> Iterator[tuple[str, Loan]]:
        """Yields each loan in the ledgers, with its node."""
        return ((name, loan) for name in sorted(self.with_loans) for loan in self.nodes[name].record.spec.loans)

    def changed_since(self, version: int) -> Iterator[str]:
        return takewhile(lambda name: self._changed_at[name] > version, reversed(self._changed_at))

    def update_node(self, name: str, node: Node | None, record: GpuNode | None) -> list[str]:
        """Takes in a node, or its deletion. Returns the pods that are no longer assumed because of it."""
        old = self.nodes.get(name)
        if old:
            self._unindex(old)
        if node:
            self._index(NodeInfo(node, record, self._pods_on[name]))
        self.shares.update(name, self.nodes.get(name))
        if old is None or old.node is not node:
            self.topology.update_node(name, node)
        for pod_uid in set(self.nodes[name].owners).difference(old.owners if old else ()) if node else ():
            self._follow_allocation(pod_uid, self.nodes[name])
        displaced = [uid for uid in self._pods_on[name] if uid in self.assumed and self._is_displaced(uid)]
        for pod_uid in displaced:
            self.forget(pod_uid)
        self._refresh(name)
        return displaced

    def update_pod(self, pod: Pod, exists: bool = True) -> None:
        """Takes in a pod of any scheduler, or its deletion."""
        if exists and pod.node and not pod.finished:
            self._place(pod.key, Placed(pod, pod.node))
            # The watch on pods may show a bind before the watch on GpuNodes does.
            if not pod.claim or self.allotted_on.get(pod.key) == pod.node:
                self.forget(pod.key)
        elif exists and pod.awaits_node and pod.key in self.assumed:
            self._place(pod.key, Placed(pod, self.assumed[pod.key].node))
        else:
            self.forget(pod.key)
            self._place(pod.key, None)

    def assume(self, pod: Pod, placement: Placement) -> None:
        self.forget(pod.key)
        self.assumed[pod.key] = placement
        if placement.places:
            self._places_assumed_on[placement.node][pod.key] = placement.places
        if not self._is_bound(pod.key):
            self._place(pod.key, Placed(pod, placement.node))
        if self._undo is not None:
            self._undo.append(lambda: self.forget(pod.key))

    def forget(self, pod_uid: str) -> None:
        """Undoes `assume`, if the pod is assumed."""
        if placement := self.assumed.pop(pod_uid, None):
            self._places_assumed_on[placement.node].pop(pod_uid, None)
            if self._is_bound(pod_uid):
                self._refresh(placement.node)
            else:
                self._place(pod_uid, None)

    def add_template(self, node: Node, record: GpuNode | None) -> None:
        """Adds a node that does not exist yet, until the trial ends."""
        assert self._undo is not None, "a template needs a trial"
        self.update_node(node.name, node, record)
        self._undo.append(lambda: self.update_node(node.name, None, None))

    def suppose(self, record: GpuNode) -> None:
        """Gives a node another record, until the trial ends. The record may free places, but must take none."""
        assert self._undo is not None, "a supposition needs a trial"
        node = self.nodes[record.key]
        self.update_node(node.name, node.node, record)
        self._undo.append(lambda: self.update_node(node.name, node.node, node.record))

    def take_off(self, name: str, pod_uids: Set[str]) -> None:
        """Takes pods off a node, with their slices and their reservation, until the trial ends."""
        assert self._undo is not None, "taking pods off needs a trial"
        self.suppose(self.nodes[name].record.without(pod_uids))
        for pod_uid in sorted(self._pods_on[name].keys() & pod_uids - self.assumed.keys()):
            self._undo.append(partial(self._place, pod_uid, self.topology.placed[pod_uid]))
            self._place(pod_uid, None)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undoes, on leaving, what was supposed inside. It costs what changed, where a copy would cost all."""
        outer, self._undo = self._undo, []
        try:
            yield
        finally:
            steps, self._undo = self._undo, None
            for undo in reversed(steps):
                undo()
            self._undo = outer

    def _is_bound(self, pod_uid: str) -> bool:
        placed = self.topology.placed.get(pod_uid)
        return placed is not None and bool(placed.pod.node)

    def _is_displaced(self, pod_uid: str) -> bool:
        placement = self.assumed[pod_uid]
        node = self.nodes.get(placement.node)
        if node is None or pod_uid in node.owners:
            return node is None
        taken = (*node.record.spec.allocations, *node.record.status.slices)
        return any(not node.offers(place) or any(map(place.overlaps, taken)) for place in placement.places)

    def _follow_allocation(self, pod_uid: str, node: NodeInfo) -> None:
        if self._is_bound(pod_uid):
            self.forget(pod_uid)
        elif pod_uid in self.assumed:
            places = tuple(allocation.place for allocation in node.record.allocations_of(pod_uid))
            self.assume(self.topology.placed[pod_uid].pod, Placement(node.name, places))

    def _place(self, pod_uid: str, new: Placed | None) -> None:
        old = self.topology.placed.get(pod_uid)
        if old is None and new is None:
            return
        self.topology.update_pod(pod_uid, new)
        if old:
            del self._pods_on[old.node][pod_uid]
            if node := self.nodes.get(old.node):
                node.count(old.pod, sub)
            if old.pod.claim and old.pod.node:
                self.occupants.remove(old.pod)
        if new:
            self._pods_on[new.node][pod_uid] = new.pod
            if node := self.nodes.get(new.node):
                node.count(new.pod, add)
            if new.pod.claim and new.pod.node:
                self.occupants.add(new.pod)
        is_same_node = old and new and old.node == new.node
        if old and not is_same_node:
            self._refresh(old.node)
        if new and not (old and is_same_node and old.pod.demand == new.pod.demand):
            self._refresh(new.node)

    def _refresh(self, name: str) -> None:
        self._changed_at.pop(name, None)
        self.version += 1
        if node := self.nodes.get(name):
            before, assumed = node.gpus, node.assumed
            node.refresh(self._places_assumed_on.get(name, {}))
            if node.assumed is not assumed:
                self.shares.update(name, node)
            if node.gpus is not before:
                self.layouts.update(name, set(before.values()), set(node.gpus.values()))
            self._changed_at[name] = self.version
        elif not self._pods_on.get(name):
            self._pods_on.pop(name, None)
        if not self._places_assumed_on.get(name):
            self._places_assumed_on.pop(name, None)

    def _index(self, node: NodeInfo) -> None:
        self.nodes[node.name] = node
        self.layouts.update(node.name, set(), set(node.gpus.values()))
        self.allotted_on |= dict.fromkeys(node.owners, node.name)
        if node.record.spec.reservations:
            self.reserved.add(node.name)
        if node.record.spec.in_slurm:
            self.in_slurm.add(node.name)
        if node.record.spec.needs_loans:
            self.lenders.add(node.name)
        if node.record.spec.loans:
            self.with_loans.add(node.name)
        if pool := node.node.provisioned:
            self.nodes_of_pool.setdefault(pool, set()).add(node.name)

    def _unindex(self, node: NodeInfo) -> None:
        del self.nodes[node.name]
        self.layouts.update(node.name, set(node.gpus.values()), set())
        for pod_uid in node.owners:
            if self.allotted_on.get(pod_uid) == node.name:
                del self.allotted_on[pod_uid]
        for index in (self.reserved, self.in_slurm, self.lenders, self.with_loans):
            index.discard(node.name)
        if pool := node.node.provisioned:
            self.nodes_of_pool[pool].discard(node.name)
            if not self.nodes_of_pool[pool]:
                del self.nodes_of_pool[pool]
