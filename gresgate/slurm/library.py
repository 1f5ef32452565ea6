"""Slurm through pyslurm, for sites without slurmrestd.

pyslurm keeps the interpreter's lock while it waits for slurmctld, and libslurm exits on some errors. So the calls
run in processes of their own, where neither can stop the webhook.
"""

import asyncio
import importlib.util
import multiprocessing
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Self, TypeVar

from gresgate import metrics
from gresgate.config import SlurmSettings
from gresgate.core.errors import Invalid
from gresgate.core.slurm.external_nodes import ExternalNode
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.core.slurm.jobs import Gone, Job
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.slurm import library_calls as calls
from gresgate.slurm.api import NO_REASON, Refused, SlurmError

_T = TypeVar("_T")
_WORKERS = 2


class LibrarySlurm:
    def __init__(self, settings: SlurmSettings) -> None:
        if importlib.util.find_spec("pyslurm") is None:
            raise Invalid("slurm.backend is pyslurm, which is not installed; install the release for your Slurm")
        self._timeout = settings.timeout_seconds
        self._workers = _new_workers()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._workers.shutdown, cancel_futures=True)

    async def states(self) -> dict[int, tuple[str, ...]]:
        return await self._call(calls.states)

    async def job(self, job_id: int, user: str | None = None) -> Job | Gone:
        return await self._call(calls.job, job_id)

    async def submit(self, spec: JobSpec) -> int:
        if spec.external:
            raise Refused("A job on external nodes needs slurmrestd")
        return await self._call(calls.submit, spec)

    async def exclude(self, job: Job, nodes: Collection[str]) -> None:
        await self._call(calls.exclude, job.id, sorted(nodes))

    async def set_time_limit(self, job: Job, minutes: int) -> None:
        await self._call(calls.set_time_limit, job, minutes)

    async def cancel(self, job: Job) -> None:
        await self._call(calls.cancel, job)

    async def nodes(self) -> dict[str, SlurmNode]:
        return await self._call(calls.nodes)

    async def node(self, name: str) -> SlurmNode:
        return await self._call(calls.node, name)

    async def drain(self, name: str, reason: str) -> None:
        await self._call(calls.set_state, name, "DRAIN", reason)

    async def undrain(self, name: str) -> None:
        await self._call(calls.set_state, name, "UNDRAIN", NO_REASON)

    async def register(self, node: ExternalNode) -> None:
        raise Refused("Registering a node needs slurmrestd")

    async def unregister(self, name: str) -> None:
        raise Refused("Removing a node needs slurmrestd")

    async def _call(self, call: Callable[..., _T], *arguments: object) -> _T:
        metrics.SLURM_CALLS.labels(call.__name__).inc()
        workers = self._workers
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.wrap_future(workers.submit(calls.guarded, call, *arguments))
        except TimeoutError:
            raise SlurmError(f"slurmctld did not answer within {self._timeout:g} s") from None
        except BrokenExecutor:
            if self._workers is workers:
                self._workers = _new_workers()
            raise SlurmError("libslurm gave up; gresgate's log has its reason") from None


def _new_workers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("spawn"), _end_with_the_service)


def _end_with_the_service() -> None:
    """Has this worker exit once the service has, for one that is killed cannot tell it to."""

    def watch() -> None:
        if service := multiprocessing.parent_process():
            service.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
