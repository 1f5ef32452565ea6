"""Writes to pods. Each holds only if the pod is still the one, and the version, that was judged."""

import hashlib
import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from gresgate import metrics
from gresgate.cluster.snapshot import Snapshot
from gresgate.core import names
from gresgate.core.manifest import PodManifest
from gresgate.core.pod import Pod, PodRef
from gresgate.core.reasons import Reason, Verdict
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube, Patch
from gresgate.kube.errors import Conflict, KubeError

log = logging.getLogger(__name__)

_ROUTINE = (Reason.ADMITTED, Reason.OTHER_GATE, Reason.NO_SLICE_FREE, Reason.SLURM_PENDING, Reason.JOB_SUBMITTED)
_MAX_MESSAGE = 1000


class Pods:
    def __init__(self, kube: Kube, snapshot: Snapshot) -> None:
        self._kube = kube
        self._snapshot = snapshot

    async def read(self, ref: PodRef) -> Pod | None:
        """From the API server. None is proof that the pod is gone."""
        manifest = await self._kube.find(paths.pod(ref), PodManifest)
        return self._snapshot.pods.absorb(Pod.of(manifest)) if manifest and manifest.metadata.uid == ref.uid else None

    async def labelled_with(self, job_id: int, namespace: str) -> list[Pod]:
        path, query = paths.namespaced("v1", namespace, "pods"), {"labelSelector": f"{names.JOB}={job_id}"}
        items = [item async for page in self._kube.pages(path, query) for item in page.items or ()]
        return [Pod.of(msgspec.json.decode(item, type=PodManifest)) for item in items]

    async def mark(
        self, pod: Pod, labels: Mapping[str, str | None] = {}, annotations: Mapping[str, object] = {}
    ) -> Pod:
        """None removes a key, and a record is stored as JSON."""
        return await self._patch(pod, "", {"labels": labels, "annotations": _as_text(annotations)})

    async def touch(self, pod: Pod) -> Pod:
        """Defeats any write that is still in flight for this version, and wakes the scheduler or the kubelet."""
        return await self.mark(pod, annotations={names.TOUCHED: secrets.token_hex(4)})

    async def ungate(self, pod: Pod) -> None:
        await self._patch(pod, "", {}, spec={"schedulingGates": [{"name": names.GATE, "$patch": "delete"}]})

    async def nominate(self, pod: Pod, node: str) -> None:
        touched = {"annotations": {names.TOUCHED: secrets.token_hex(4)}}
        await self._patch(pod, "/status", touched, status={"nominatedNodeName": node})

    async def bind(self, pod: Pod, node: str, annotations: Mapping[str, object]) -> None:
        metadata = {"name": pod.ref.name, **_identity(pod), "annotations": _as_text(annotations)}
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        await self._kube.send("POST", paths.pod(pod.ref) + "/binding", binding)

    async def show(self, pod: Pod, verdict: Verdict) -> Pod:
        """Puts the reason for a wait on the pod. A pod that never waited is not written to."""
        if pod.shown == (None if verdict.admits else (verdict.reason, verdict.message[:_MAX_MESSAGE])):
            return pod
        pod = await self._set_condition(pod, names.ADMITTED, verdict.admits, verdict)
        await self.tell(pod, verdict)
        return pod

    async def evict(self, pod: Pod, verdict: Verdict, grace: int) -> None:
        """Deletes rather than evicts: a disruption budget cannot keep a pod on a GPU that is no longer its own."""
        if not pod.disrupted:
            pod = await self._set_condition(pod, "DisruptionTarget", True, verdict)
        await self.tell(pod, verdict)
        await self._kube.delete(paths.pod(pod.ref), uid=pod.key, version=pod.version, grace=grace)
        metrics.EVICTIONS.labels(verdict.reason).inc()
        log.info("deleted pod %s: %s", pod.ref, verdict.message)

    async def tell(self, pod: Pod, verdict: Verdict) -> None:
        """The event is named for what it says, so saying it again makes no second one."""
        digest = hashlib.sha256(f"{pod.key}{verdict.reason}{verdict.message}".encode()).hexdigest()[:16]
        event = {
            "metadata": {"name": f"{pod.ref.name[:200].rstrip('.-')}.{digest}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **msgspec.to_builtins(pod.ref)},
            "type": "Normal" if verdict.reason in _ROUTINE else "Warning",
            "reason": verdict.reason,
            "message": verdict.message[:_MAX_MESSAGE],
            "source": {"component": "gresgate"},
            "count": 1,
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), self._timestamp()),
        }
        try:
            with suppress(Conflict):
                await self._kube.send("POST", paths.namespaced("v1", pod.ref.namespace, "events"), event)
        except KubeError as error:
            log.warning("no event for pod %s: %s", pod.ref, error)

    async def _set_condition(self, pod: Pod, kind: str, holds: bool, verdict: Verdict) -> Pod:
        condition = {
            "type": kind,
            "status": str(holds),
            "reason": verdict.reason,
            "message": verdict.message[:_MAX_MESSAGE],
            "lastTransitionTime": self._timestamp(),
        }
        return await self._patch(pod, "/status", {}, status={"conditions": [condition]})

    async def _patch(self, pod: Pod, subresource: str, metadata: Json, **parts: Json) -> Pod:
        body = {"metadata": {"resourceVersion": str(pod.version), **metadata}, **parts}
        manifest = await self._kube.patch(paths.pod(pod.ref) + subresource, body, PodManifest, Patch.STRATEGIC)
        return self._snapshot.pods.absorb(Pod.of(manifest))

    def _timestamp(self) -> str:
        return datetime.fromtimestamp(self._snapshot.now(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _identity(pod: Pod) -> dict[str, str]:
    return {"uid": pod.key, "resourceVersion": str(pod.version)}


def _as_text(values: Mapping[str, object]) -> dict[str, str | None]:
    return {k: v if v is None or isinstance(v, str) else msgspec.json.encode(v).decode() for k, v in values.items()}
