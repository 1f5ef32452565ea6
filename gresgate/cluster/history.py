"""Keeps, in a ConfigMap, why pods were ended. Every replica adds what it learns, by compare-and-swap."""

import asyncio

import msgspec

from gresgate.cluster.handles import Cluster
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Resource
from gresgate.core.reasons import Verdict
from gresgate.core.report import history
from gresgate.core.report.history import Ending, ending_for, ending_of, merged
from gresgate.kube import paths
from gresgate.runtime.work import Work

_PACE_SECONDS = 5  # each write holds the whole history
_REQUEST_SECONDS = 30  # after which a deletion that has not shown was refused
_MOST_BYTES = 1_000_000


class _ConfigMap(Resource, frozen=True):
    data: dict[str, str] = {}

    @property
    def endings(self) -> list[Ending]:
        try:
            return msgspec.json.decode(self.data.get(history.KEY, "[]"), type=list[Ending])
        except msgspec.DecodeError:
            return []


class History:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._kube = cluster.kube
        self._snapshot = cluster.snapshot
        self._evictions = cluster.pods.evictions
        self._path = paths.named(paths.namespaced("v1", namespace, "configmaps"), history.NAME)
        self._asked_by: dict[tuple[str, str], str] = {}
        self._unwritten: list[Ending] = []
        self._work: Work[None] = Work("history", self._write, workers=1)

    async def run(self) -> None:
        async with self._evictions.adding(self._on_eviction), self._snapshot.pods.watching(self._on_pod):
            await self._work.run()

    async def of(self, namespace: str) -> list[Ending]:
        stored = await self._kube.find(self._path, _ConfigMap)
        known = merged([*(stored.endings if stored else ()), *self._unwritten], self._snapshot.now())
        return [ending for ending in known if ending.namespace == namespace]

    def note_request(self, namespace: str, name: str, user: str) -> None:
        """Notes who has asked for a pod's deletion or eviction, which only admission is told."""
        self._asked_by[namespace, name] = user
        asyncio.get_running_loop().call_later(_REQUEST_SECONDS, self._asked_by.pop, (namespace, name), None)

    def _on_eviction(self, pod: Pod, verdict: Verdict) -> None:
        self._add(ending_for(pod, self._snapshot.now(), verdict.reason, verdict.message, "gresgate"))

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        is_ending = new is None or pod.kill_time is not None or pod.finished
        if pod.node and is_ending and (old is None or (old.kill_time is None and not old.finished)):
            asked_by = self._asked_by.get((pod.ref.namespace, pod.ref.name), "")
            # A finished pod that was there at the start may be very old.
            if (old or not pod.finished) and (ending := ending_of(pod, self._snapshot.now(), asked_by)):
                self._add(ending)

    def _add(self, ending: Ending) -> None:
        self._unwritten.append(ending)
        self._work.add(None)

    async def _write(self, _: None) -> None:
        stored, now = await self._kube.get(self._path, _ConfigMap), self._snapshot.now()
        self._unwritten = merged(self._unwritten, now)
        count, before = len(self._unwritten), stored.endings
        after = merged([*before, *self._unwritten], now)
        while len(text := msgspec.json.encode(after)) > _MOST_BYTES:
            after = merged(after, now, len(after) * 9 // 10)
        if after != before:
            patch = {"metadata": {"resourceVersion": str(stored.version)}, "data": {history.KEY: text.decode()}}
            await self._kube.patch(self._path, patch, _ConfigMap)
        del self._unwritten[:count]
        await asyncio.sleep(_PACE_SECONDS)
