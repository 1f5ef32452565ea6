"""Reads who has each GPU and who waits, as far as the user's rights reach.

The service knows Slurm's jobs too, so it is asked first. While it is down, or without the role gresgate-viewer, the
command lists what the user may list.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from gresgate.cluster.cache import Cache
from gresgate.cluster.overview import Overview
from gresgate.cluster.snapshot import Snapshot
from gresgate.core import names
from gresgate.core.errors import Invalid, suggestion
from gresgate.core.objects.records import Resource
from gresgate.core.report.explanation import ANSWER
from gresgate.core.report.slurm_state import Rights, SlurmState
from gresgate.core.report.status import MOST_ROWS, Query, Status, pages_of
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Denied, KubeError, NotServed
from gresgate.runtime.work import run_all

MOST_NODES_DRAWN = 32
_PACE_SECONDS = 1


class NoAnswer(KubeError):
    """The service has not answered a StatusReview."""


async def ask_status(kube: Kube, query: Query) -> Status:
    review = {"apiVersion": f"{names.GROUP}/{names.VERSION}", "kind": "StatusReview", "spec": query}
    try:
        await kube.send("POST", paths.STATUS_REVIEWS, review | {"metadata": {"name": "status"}}, {"dryRun": "All"})
    except Denied:
        raise NoAnswer("you lack the ClusterRole gresgate-viewer") from None
    except NotServed:
        raise NoAnswer("the cluster lacks the CRD of StatusReview; apply the chart's crds folder") from None
    except KubeError as refusal:
        if answer := str(refusal).partition(ANSWER)[2]:
            return msgspec.json.decode(answer, type=Status)
    raise NoAnswer("gresgate does not answer")


class StatusReader:
    def __init__(self, kube: Kube, own_namespace: str | None = None) -> None:
        """One who may not list the pods of all namespaces gets those of `own_namespace`."""
        self._kube = kube
        self._own_namespace = own_namespace
        self._snapshot = Snapshot(kube)
        self._overview = Overview(self._snapshot)
        self._listed: list[Cache[Any]] = []
        self._hidden: list[str] = []

    async def read(self, query: Query, summarized: bool = False) -> Status:
        """Returns all that the query keeps. If `summarized`, a large cluster gets its summary in place of its nodes."""
        query = replace(query, rows=MOST_NODES_DRAWN if summarized else MOST_ROWS)
        status = await self._page(query)
        if summarized and status.totals.nodes > MOST_NODES_DRAWN:
            return replace(status, nodes=[], loans=[])
        for page in range(1, pages_of(status, query)):
            more = await self._page(replace(query, page=page))
            status.nodes.extend(more.nodes)
            status.loans.extend(more.loans)
            status.queue.extend(more.queue)
            status.pending_jobs.extend(more.pending_jobs)
        return status

    async def watch(self, query: Query, summarized: bool, show: Callable[[Status], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            shown, is_following = None, False
            while True:
                if (status := await self.read(query, summarized)) != shown:
                    show(shown := status)
                if self._listed and not is_following:
                    is_following = bool(tasks.create_task(run_all(*self._listed)))
                await asyncio.sleep(_PACE_SECONDS)

    async def _page(self, query: Query) -> Status:
        try:
            return await ask_status(self._kube, query)
        except NoAnswer as error:
            if not self._listed:
                await self._list(query.namespace)
            status = await self._overview.status(query, SlurmState(trouble=str(error)), Rights())
            return replace(status, hidden=self._hidden)

    async def _list(self, namespace: str) -> None:
        snapshot = self._snapshot
        groups: list[list[Cache[Any]]] = [
            [snapshot.pools],
            [snapshot.pool_claims],
            [snapshot.nodes, snapshot.gpu_nodes],
        ]
        for caches in groups:
            try:
                for cache in caches:
                    await cache.fill()
                    self._listed.append(cache)
            except Denied:
                self._hidden.append(cache.path.rpartition("/")[2])
        try:
            await self._list_pods(None)
        except Denied:
            if not (namespace := namespace or self._own_namespace or ""):
                raise
            await self._list_pods(namespace)
            self._hidden.append("the pods of other namespaces")

    async def _list_pods(self, namespace: str | None) -> None:
        for cache in (self._snapshot.pods, self._snapshot.other_pods):
            cache.path = paths.namespaced("v1", namespace, "pods") if namespace else paths.PODS
            await cache.fill()
            self._listed.append(cache)


async def check_names(kube: Kube, query: Query) -> None:
    """Refuses a namespace or a pool that does not exist, which would look like one in which nothing happens."""
    for name, kind, path in (
        (query.namespace, "namespace", paths.NAMESPACES),
        (query.pool, "GpuPool", paths.GPU_POOLS),
    ):
        with suppress(Denied):
            if name and await kube.find(paths.named(path, name), Resource) is None:
                known = [each.key for each in await kube.all(path, Resource)]
                raise Invalid(f"there is no {kind} {name!r}; {suggestion(name, known)}")
