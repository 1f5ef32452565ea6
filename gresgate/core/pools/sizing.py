"""How many shared nodes the blocked slice pods need, by packing them onto nodes that do not exist yet."""

import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from gresgate.core import names
from gresgate.core.geometry import Layout, layout_of
from gresgate.core.gpu_node import Model
from gresgate.core.gpu_pool import GpuPool, oldest_first
from gresgate.core.node import Node
from gresgate.core.packing import pack
from gresgate.core.pod import Pod
from gresgate.core.pools.choices import shared_shapes
from gresgate.core.pools.claim import ClaimSpec, NodePoolClaim
from gresgate.core.pools.limits import why_not_more
from gresgate.core.pools.naming import pool_name
from gresgate.core.pools.prospects import prospect
from gresgate.core.pools.provision import ProviderName
from gresgate.core.pools.shapes import PoolShape
from gresgate.core.pools.steering import progress_of
from gresgate.core.queue import Line
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.records import OwnerReference


@dataclass
class _Bin:
    """A node on its way. Until one of its kind has reported its geometry, every pod waits for it."""

    node: Node
    gpus: dict[str, Layout] | None
    verdict: Verdict

    def take(self, pod: Pod) -> bool:
        if not pod.rules.allow(self.node):
            return False
        if self.gpus is None:
            return True
        packing = pack(self.gpus, pod.demand.profiles)
        for place in packing.places if packing else ():
            self.gpus[place.gpu] = self.gpus[place.gpu].plus(place.profile, place.mask)
        return packing is not None


@dataclass
class Sizing:
    installation: str
    providers: Collection[str]
    pools: Collection[GpuPool]
    claims: Mapping[str, NodePoolClaim]
    models: Mapping[str, Model]  # by PoolShape.machine
    new: dict[str, ClaimSpec] = field(default_factory=dict)
    awaited: set[str] = field(default_factory=set)
    outlooks: dict[Line, Verdict] = field(default_factory=dict)
    _bins: dict[str, _Bin] = field(default_factory=dict)

    def expect(self, claim: NodePoolClaim) -> None:
        if claim.shape:
            troubled = (verdict := progress_of(claim)).reason is not Reason.POOL_PROVISIONING
            coming = verdict if troubled else _on_their_way(claim.spec.gpu_pool)
            self._bins[claim.key] = self._bin(claim.shape, claim.spec.provider, coming)

    def serve(self, lines: Sequence[Line]) -> None:
        """In the gate's order. Once a pod finds no node, neither will the rest of its line."""
        fronts = [(line.pods[0].rank, 0, line) for line in lines]
        heapq.heapify(fronts)
        while fronts:
            _, position, line = heapq.heappop(fronts)
            served, verdict = self._serve(line.pods[position])
            if verdict:
                self.outlooks.setdefault(line, verdict)
            if served and position + 1 < len(line.pods):
                heapq.heappush(fronts, (line.pods[position + 1].rank, position + 1, line))

    def _serve(self, pod: Pod) -> tuple[bool, Verdict | None]:
        for name, coming in self._bins.items():
            if coming.take(pod):
                self.awaited.add(name)
                return True, coming.verdict
        refusal = None
        for pool in oldest_first(self.pools):
            provision = pool.provision_for(pod.ref.namespace, pod.demand)
            if provision is None:
                continue
            coming_soon = _on_their_way(pool.key)
            bins = [(shape, self._bin(shape, provision.provider, coming_soon)) for shape in shared_shapes(provision)]
            if not (fitting := [(shape, coming) for shape, coming in bins if coming.take(pod)]):
                message = f"No machine of GpuPool {pool.key} suits the pod's slices, selectors and tolerations"
                refusal = refusal or Verdict(Reason.POOL_NOT_ALLOWED, message)
                continue
            if provision.provider == "None" and not provision.paused:
                return False, Verdict(Reason.ADMITTED, f"GpuPool {pool.key} leaves it to the cluster's autoscaler")
            owner = OwnerReference(f"{names.GROUP}/{names.VERSION}", "GpuPool", pool.key, pool.metadata.uid)
            spec = ClaimSpec(provision.provider, pool.key, pod.ref.namespace, owner, tuple(s for s, _ in fitting))
            stored = (claim.spec for claim in self.claims.values())
            if (refusal := why_not_more(spec, provision, [*stored, *self.new.values()], self.providers)) is None:
                name = next(self._free_names(pool))
                self.new[name], self._bins[name] = spec, fitting[0][1]
                self.awaited.add(name)
                return True, coming_soon
        return False, refusal

    def _bin(self, shape: PoolShape, provider: ProviderName, verdict: Verdict) -> _Bin:
        model = self.models.get(shape.machine)
        gpus = {str(gpu): layout_of(model) for gpu in range(shape.per_node)} if model else None
        return _Bin(prospect(shape, provider), gpus, verdict)

    def _free_names(self, pool: GpuPool) -> Iterator[str]:
        """Two leaders that see the same need choose the same name."""
        candidates = (pool_name(self.installation, pool.key, pool.metadata.uid, str(number)) for number in count())
        return (name for name in candidates if name not in self.claims and name not in self.new)


def _on_their_way(gpu_pool: str) -> Verdict:
    return Verdict(Reason.POOL_PROVISIONING, f"Nodes of GpuPool {gpu_pool} are on their way")
