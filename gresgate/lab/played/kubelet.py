"""A stand-in for one node's kubelet. It calls the agent as a real one does, and starts nothing on a missing slice."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import msgspec

from gresgate.agent import protocol
from gresgate.cluster.cache import Cache
from gresgate.core import names
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube, Patch
from gresgate.kube.errors import Conflict, Denied, KubeError, NotFound
from gresgate.lab.api import pod_path
from gresgate.lab.played.pods import PlayedPod, Stage

log = logging.getLogger(__name__)

# As a real kubelet, it tries a failed prepare again after a minute, or when the pod changes.
_PREPARE_RETRY_SECONDS, _UNPREPARE_RETRY_SECONDS, _CALL_SECONDS = 60, 0.5, 45


class _NotStarted(Exception):
    pass


class Kubelet:
    def __init__(
        self, kube: Kube, pods: Cache[PlayedPod], node: str, socket: Path, slices_of: Callable[[str], str | None]
    ) -> None:
        self._kube = kube
        self._pods = pods
        self._node = node
        self._socket = socket
        self._slices_of = slices_of
        self._changed: dict[str, asyncio.Event] = {}
        self._killed: set[str] = set()
        self._in_use: dict[str, tuple[str, dict[str, str]]] = {}

    def in_use(self) -> list[tuple[str, dict[str, str]]]:
        """Lists the pods whose containers have started and not stopped, each with the devices of each container."""
        return list(self._in_use.values())

    def kill_containers(self, pod_uid: str) -> None:
        if pod_uid in self._changed:
            self._killed.add(pod_uid)
            self._changed[pod_uid].set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as players:

            def on_pod(pod: PlayedPod, _old: PlayedPod | None, new: PlayedPod | None) -> None:
                if pod.key in self._changed:
                    self._changed[pod.key].set()
                elif new and pod.node == self._node:
                    self._changed[pod.key] = asyncio.Event()
                    players.create_task(self._play(pod))

            async with self._pods.watching(on_pod):
                await asyncio.Future()

    async def _play(self, pod: PlayedPod) -> None:
        claims: list[protocol.Claim] = []
        slices: dict[str, str] = {}
        ending: Stage | None = None
        if pod.phase == "Running" and pod.manifest["spec"].get("restartPolicy") == "Never":
            ending = "lost"  # it ran before the node went down
        elif pod.phase in ("Pending", "Running") and not (ending := await self._rejection(pod)):
            if pod.phase == "Running":
                await self._report(pod, "waiting")
            ending = await self._run_containers(pod, claims, slices)
            if not ending and (latest := self._pods.get(pod.key)) and latest.manifest["metadata"].get("finalizers"):
                ending = "failed"  # a real one gives every deleted pod a final phase, which only then can be seen
        while claims and not await self._unprepare(claims):
            await asyncio.sleep(_UNPREPARE_RETRY_SECONDS)
        if ending:
            await self._report(pod, ending, slices)
        while not self._is_deleted(pod):
            await self._until_changed(pod, math.inf)
        await self._call_api(lambda: self._kube.delete(_path(pod), uid=pod.key, grace=0))
        while self._pods.get(pod.key):
            await self._until_changed(pod, math.inf)
        del self._changed[pod.key]

    async def _rejection(self, pod: PlayedPod) -> Stage | None:
        """Checks the pod's node selector, required affinity and GPUs, whoever has bound it.

        As a real kubelet, it ignores a request for an extended resource that the node's status does not list at all.
        """
        if not ((rules := pod.rules).selector or rules.required or pod.gpus):
            return None
        node = await self._call_api(lambda: self._kube.get(paths.named(paths.NODES, self._node), Json))
        if node is None or not rules.select(Node.of(msgspec.convert(node, NodeManifest))):
            return "rejected"
        listed = node["status"]["allocatable"].get(names.NVIDIA_GPU)
        return "out of GPUs" if listed is not None and int(listed) < pod.gpus else None

    async def _run_containers(
        self, pod: PlayedPod, claims: list[protocol.Claim], slices: dict[str, str]
    ) -> Stage | None:
        while not self._is_deleted(pod):
            self._changed[pod.key].clear()
            try:
                slices |= await self._prepare(pod, claims)
            except (_NotStarted, KubeError, grpc.RpcError) as error:
                log.warning("%s does not start: %s", _path(pod), error)
                await self._until_changed(pod, _PREPARE_RETRY_SECONDS)
                continue
            self._in_use[pod.key] = pod.name, slices
            try:
                if ending := await self._until_exited(pod, slices):
                    return ending
                await self._stop(pod)
            finally:
                del self._in_use[pod.key]
        return None

    async def _until_exited(self, pod: PlayedPod, slices: dict[str, str]) -> Stage | None:
        """Waits for the pod's containers to exit. Returns None if the pod is deleted first."""
        clock = asyncio.get_running_loop().time
        reported = await self._report(pod, "running", slices)
        end = clock() + pod.seconds("run-seconds")
        while (latest := self._pods.get(pod.key)) and latest.grace is None:
            if clock() >= end:
                return "succeeded"
            if pod.key in self._killed:
                self._killed.remove(pod.key)
                if pod.manifest["spec"].get("restartPolicy") == "Never":
                    return "failed"
                reported = await self._report(pod, "running", slices, restarted=True)
            elif latest.version > reported and pod.gets_ready and not latest.is_shown_ready:
                reported = await self._report(pod, "running", slices)  # the controller had given the node up
            await self._until_changed(pod, end - clock())
        return None

    async def _stop(self, pod: PlayedPod) -> None:
        clock = asyncio.get_running_loop().time
        began = clock()
        while (latest := self._pods.get(pod.key)) and (
            left := began + min(pod.seconds("stop-seconds", 0), latest.grace or 0) - clock()
        ) > 0:
            await self._until_changed(pod, left)

    async def _prepare(self, pod: PlayedPod, claims: list[protocol.Claim]) -> dict[str, str]:
        namespace = pod.manifest["metadata"]["namespace"]
        slices = {}
        for reference in pod.manifest["spec"].get("resourceClaims", ()):
            name = reference.get("resourceClaimName", "")
            if reference["name"] != names.CLAIM_REFERENCE:
                continue
            stored = await self._kube.get(
                paths.named(paths.namespaced("resource.k8s.io/v1", namespace, "resourceclaims"), name), Json
            )
            if pod.key not in (user["uid"] for user in stored["status"].get("reservedFor", ())):
                raise _NotStarted("its claim is not reserved for it")
            claims[:] = [protocol.Claim(namespace=namespace, name=name, uid=stored["metadata"]["uid"])]
            answer = (await self._call("NodePrepareResources", claims, protocol.PreparedClaims)).claims[claims[0].uid]
            if answer.error:
                raise _NotStarted(answer.error)
            for device in answer.devices:
                if (seen := self._slices_of(device.cdi_device_ids[0])) is None:
                    raise _NotStarted(f"CDI device {device.cdi_device_ids[0]} names no slice or GPU")
                slices[device.request_names[0]] = seen
        return slices

    async def _unprepare(self, claims: list[protocol.Claim]) -> bool:
        with suppress(grpc.RpcError):
            return (
                not (await self._call("NodeUnprepareResources", claims, protocol.UnpreparedClaims))
                .claims[claims[0].uid]
                .error
            )
        return False

    async def _call(self, method: str, claims: list[protocol.Claim], reply: Any) -> Any:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), protocol.NO_RETRIES]
        async with grpc.aio.insecure_channel(f"unix:{self._socket}", options) as channel:
            call = channel.unary_unary(f"/{protocol.DRA_PLUGIN}/{method}", protocol.Claims.serialize, reply.deserialize)
            return await call(protocol.Claims(claims=claims), timeout=_CALL_SECONDS)

    async def _report(
        self, pod: PlayedPod, stage: Stage, slices: dict[str, str] | None = None, restarted: bool = False
    ) -> float:
        """Writes the pod's status, and returns the version that holds it."""
        restarts = (self._pods.get(pod.key) or pod).restarts + restarted
        patch = {"metadata": {"uid": pod.key}, "status": pod.status(stage, slices or {}, restarts)}
        written = await self._call_api(lambda: self._kube.patch(_path(pod) + "/status", patch, Json, Patch.STRATEGIC))
        return PlayedPod(written).version if written else math.inf

    async def _call_api(self, request: Callable[[], Any]) -> Any:
        while True:
            try:
                return await request()
            except (NotFound, Conflict, Denied):  # the pod has gone, or another has its name
                return None
            except KubeError as error:
                log.warning("%s", error)
                await asyncio.sleep(1)

    def _is_deleted(self, pod: PlayedPod) -> bool:
        latest = self._pods.get(pod.key)
        return latest is None or latest.grace is not None

    async def _until_changed(self, pod: PlayedPod, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                await self._changed[pod.key].wait()
        self._changed[pod.key].clear()


def _path(pod: PlayedPod) -> str:
    return pod_path(pod.manifest["metadata"]["namespace"], pod.manifest["metadata"]["name"])
