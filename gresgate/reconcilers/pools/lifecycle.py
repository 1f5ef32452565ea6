"""Takes each NodePoolClaim one step further. Nothing else in gresgate creates or deletes a cloud pool.

Watches: NodePoolClaims, their nodes, GpuNodes and pods, GpuPools, the switches, and the gate's plan. It polls the
    cloud.
Decides: `core.pools.lifecycle.next_step`.
Writes: the NodePoolClaim's status first, and then the cloud pool, its nodes' cordons, or the NodePoolClaim's deletion.
"""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from gresgate import metrics
from gresgate.cluster.handles import Cluster
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.claim import NodePoolClaim, Phase
from gresgate.core.pools.cloud import PoolTags
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.pools.lifecycle import Action, Facts, after_refusal, next_step
from gresgate.core.pools.provision import ProviderName
from gresgate.core.reasons import Reason, Verdict
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.providers.api import Busy, CloudError, Provider, Rejected
from gresgate.reconcilers.gate import Gate
from gresgate.reconcilers.pools.facts import PoolFacts
from gresgate.runtime.work import Work


class PoolLifecycle:
    def __init__(
        self, cluster: Cluster, providers: Mapping[ProviderName, Provider], gate: Gate, settings: Settings
    ) -> None:
        self._cluster = cluster
        self._snapshot = cluster.snapshot
        self._providers = providers
        self._gate = gate
        self._awaited: frozenset[str] | None = None
        self._settings = settings
        self._facts = PoolFacts(cluster, settings, gate.inventory)
        self._work = Work("pools", self._reconcile, workers=4)

    async def run(self) -> None:
        async with (
            self._gate.planned.adding(self._on_plan),
            self._snapshot.pool_claims.watching(lambda claim, *_: self._work.add(claim.key)),
            self._snapshot.pools.watching(self._on_gpu_pool),
            self._snapshot.nodes.watching(self._on_node),
            self._snapshot.gpu_nodes.watching(self._on_record),
            self._snapshot.pods.watching(self._on_pod),
            self._snapshot.switch_config.watching(
                lambda *_: self._work.add_all(c.key for c in self._snapshot.pool_claims)
            ),
        ):
            await self._work.run()

    def _on_plan(self) -> None:
        before, after = self._awaited, self._gate.awaited
        if after is not None and after is not before:
            self._awaited = after
            self._work.add_all(
                (claim.key for claim in self._snapshot.pool_claims) if before is None else before ^ after
            )

    def _on_gpu_pool(self, pool: GpuPool, old: GpuPool | None, new: GpuPool | None) -> None:
        if not (old and new) or old.spec != pool.spec:
            self._work.add_all(claim.key for claim in self._snapshot.pool_claims if claim.spec.gpu_pool == pool.key)

    def _on_node(self, node: Node, *_: object) -> None:
        if node.provisioned:
            self._work.add(node.provisioned)

    def _on_record(self, record: GpuNode, old: GpuNode | None, _new: GpuNode | None) -> None:
        def gist(r: GpuNode) -> object:
            return r.spec.carve, bool(r.spec.allocations), r.status.gpus, r.status.problem

        if (old is None or gist(old) != gist(record)) and (node := self._snapshot.nodes.get(record.key)):
            self._on_node(node)

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        if pod.pool and not (old and new and (old.pool, old.finished) == (pod.pool, pod.finished)):
            self._work.add(pod.pool)

    async def _reconcile(self, name: str) -> float | None:
        claim, awaited, timing = self._snapshot.pool_claims.get(name), self._gate.awaited, self._settings.pools
        provider = self._providers.get(claim.spec.provider) if claim else None
        if claim is None or provider is None or (claim.shared and awaited is None):
            return None
        try:
            facts = await self._facts.cached(claim, provider, name in (awaited or ()))
        except CloudError as error:
            await self._report_cloud_error(claim, error)
            raise
        if next_step(facts, timing).destroys:
            facts = await self._facts.confirmed(facts)
        async with self._cluster.pool_claims.counting:
            step = next_step(facts._replace(may_delete=self._facts.may_delete()), timing)
            claim = await self._cluster.pool_claims.update_status(claim, step.status)
        with suppress(Busy):
            await self._act(step.action, facts._replace(claim=claim), provider)
        settled = claim.status.phase is Phase.READY and claim.status.unneeded_since is None
        return timing.sweep_seconds if settled else timing.poll_seconds

    async def _act(self, action: Action, facts: Facts, provider: Provider) -> None:
        claim, claims = facts.claim, self._cluster.pool_claims
        match action:
            case Action.CREATE:
                await self._create(claim, provider)
            case Action.CORDON | Action.UNCORDON:
                for node in self._snapshot.nodes_of_pool[claim.key]:
                    await self._set_cordon(node, action is Action.CORDON)
            case Action.DELETE if facts.cloud and await claims.read(claim.key) == claim:
                await provider.delete(facts.cloud)
                metrics.POOL_DELETIONS.inc()
            case Action.CLOSE:
                await claims.delete(claim)
                await claims.record_event(
                    claim, Verdict(Reason.POOL_DELETED, "The cloud has no such pool, and no pod needs it")
                )

    async def _create(self, claim: NodePoolClaim, provider: Provider) -> None:
        status = claim.status
        if status.launched is None:
            return
        tags = PoolTags(self._settings.installation, claim.spec.gpu_pool, status.hash)
        try:
            status = replace(status, operation=await provider.create(claim.key, status.launched, tags))
        except Rejected as error:
            status = after_refusal(status, str(error), self._snapshot.now())
        await self._cluster.pool_claims.update_status(claim, status)

    async def _set_cordon(self, node: Node, wanted: bool) -> None:
        """Cordons or uncordons the node. Somebody else's cordon is neither taken over nor lifted."""
        if not node.cordoned if wanted else node.cordoned_by_us:
            metadata = {
                "resourceVersion": str(node.version),
                "annotations": {names.CORDONED: "true" if wanted else None},
            }
            patch = {"metadata": metadata, "spec": {"unschedulable": wanted}}
            await self._cluster.kube.patch(paths.named(paths.NODES, node.name), patch, Json)

    async def _report_cloud_error(self, claim: NodePoolClaim, error: CloudError) -> None:
        if claim.status.phase is Phase.PENDING and claim.status.reason != Reason.POOL_FAILED:
            status = replace(claim.status, reason=Reason.POOL_FAILED, message=f"The cloud cannot be asked: {error}")
            await self._cluster.pool_claims.update_status(claim, status)
