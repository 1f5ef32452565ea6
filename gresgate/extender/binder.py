"""Binds a pod: reads it, allots its devices by compare-and-swap, reads its job, and binds the version that was read.

For whole GPUs the job is read only once the agent has reported its fence. If it runs then, its Epilog will see that.
A bind that fails never rolls back, for it may have landed. The sweeper removes what it leaves.
"""

import asyncio
from contextlib import suppress

from gresgate.cluster.handles import Cluster
from gresgate.core import names
from gresgate.core.mig.gpu_node import Allocation
from gresgate.core.objects.pod import Pod, PodRef, Run
from gresgate.core.slurm.jobs import Job, Phase, Unknown
from gresgate.core.slurm.nodes import goes_by
from gresgate.extender.allotter import Allotter
from gresgate.extender.choice import Unfit
from gresgate.extender.chooser import Chooser
from gresgate.kube.errors import Conflict
from gresgate.slurm.api import Slurm, look_up

_BIND_TRIES = 3
_FENCE_SECONDS = 5  # the scheduler waits ten for a bind


class Binder:
    def __init__(self, cluster: Cluster, chooser: Chooser, slurm: Slurm | None, installation: str) -> None:
        self._cluster = cluster
        self._chooser = chooser
        self._slurm = slurm
        self._installation = installation
        self._allotter = Allotter(cluster, chooser)

    async def bind(self, ref: PodRef, node: str) -> None:
        """Binds the pod, or raises Unfit.

        The cached pod will do for a first try, for a Binding of an outdated version fails.
        """
        pods, cached = self._cluster.pods, self._cluster.snapshot.pods.get(ref.uid)
        try:
            if cached and cached.awaits_node and not (cached.gates or cached.needs_job):
                with suppress(Conflict):
                    return await self._try(cached, node)
            for _ in range(_BIND_TRIES - 1):
                with suppress(Conflict):
                    return await self._try(await pods.read(ref), node)
            return await self._try(await pods.read(ref), node)
        finally:
            self._chooser.forget(ref.uid)

    async def _try(self, pod: Pod | None, node: str) -> None:
        if pod and pod.node == node:
            return
        if pod is None or not pod.awaits_node or pod.gates:
            raise Unfit("the pod is not waiting for a node")
        if pod.claim:
            first = (await self._allotter.allot(pod, node))[0]
            if first.is_whole and first.job:
                await self._await_fence(first, node)
        else:
            self._chooser.consider(pod, [node])
        await self._cluster.pods.bind(pod, node, {names.RUN: await self._run_of(pod, node)} if pod.needs_job else {})

    async def _await_fence(self, allocation: Allocation, node: str) -> None:
        records, changed = self._cluster.snapshot.gpu_nodes, asyncio.Event()
        try:
            async with asyncio.timeout(_FENCE_SECONDS), self._chooser.changed.adding(changed.set):
                while not ((record := records.get(node)) and allocation.attempt in record.status.fenced):
                    await changed.wait()
                    changed.clear()
        except TimeoutError:
            raise Unfit(f"the agent on node {node} has not put up the fence for Slurm job {allocation.job}") from None

    async def _run_of(self, pod: Pod, name: str) -> Run:
        """Reads the pod's job afresh, and raises Unfit unless it runs and holds this node for the pod."""
        if self._slurm is None or pod.job is None or pod.ticket is None:
            raise Unfit("the pod has no Slurm job")
        job = await look_up(self._slurm, pod.job, pod.ticket.user)
        if isinstance(job, Unknown):
            raise Unfit(f"the state of Slurm job {pod.job} is unknown: {job.why}")
        if not isinstance(job, Job) or not job.belongs_to(pod, self._installation):
            raise Unfit(f"Slurm has no job {pod.job} for this pod")
        if job.phase is not Phase.RUNNING:
            raise Unfit(f"Slurm job {job.id} is {job.state}")
        node, granted = self._cluster.snapshot.nodes.get(name), job.node_for(pod)
        if node is None or granted is None or not goes_by(node, granted):
            raise Unfit(f"Slurm job {job.id} does not hold node {name} for this pod")
        if pod.grant and pod.grant != job.grant_on(granted):
            raise Unfit(f"Slurm job {job.id} has other GPUs or another time limit than the pod was admitted with")
        return Run(job.id, job.restarts, granted)
