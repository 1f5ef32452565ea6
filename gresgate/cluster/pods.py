"""Writes to pods. Each holds only if the pod is still the one, and the version, that was judged."""

import logging
import secrets
from collections.abc import Iterable, Mapping

import msgspec

from gresgate import metrics
from gresgate.cluster import events
from gresgate.cluster.snapshot import Snapshot
from gresgate.core import names
from gresgate.core.errors import Paused
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Taint
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.reasons import Reason, Verdict
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube, Patch
from gresgate.runtime.listeners import Listeners

log = logging.getLogger(__name__)


class Pods:
    def __init__(self, kube: Kube, snapshot: Snapshot) -> None:
        self._kube = kube
        self._snapshot = snapshot
        self.evictions: Listeners[[Pod, Verdict]] = Listeners()  # those by the Eviction API, which keeps no cause

    async def read(self, ref: PodRef) -> Pod | None:
        """Reads the pod from the API server. None is proof that it is gone."""
        manifest = await self._kube.find(paths.pod(ref), PodManifest)
        return self._snapshot.pods.absorb(Pod.of(manifest)) if manifest and manifest.metadata.uid == ref.uid else None

    async def labelled_with(self, job_id: int, namespace: str) -> list[Pod]:
        path = paths.namespaced("v1", namespace, "pods")
        return [Pod.of(pod) for pod in await self._kube.all(path, PodManifest, labelSelector=f"{names.JOB}={job_id}")]

    async def patch_metadata(
        self, pod: Pod, labels: Mapping[str, str | None] = {}, annotations: Mapping[str, object] = {}
    ) -> Pod:
        """Changes labels and annotations. None removes a key, and a record is stored as JSON."""
        return await self._patch(pod, "", {"labels": labels, "annotations": _as_text(annotations)})

    async def touch(self, pod: Pod) -> Pod:
        """Changes the pod's version, which defeats any write still in flight and wakes the scheduler or the kubelet."""
        return await self.patch_metadata(pod, annotations={names.TOUCHED: secrets.token_hex(4)})

    async def ungate(self, pod: Pod) -> None:
        await self._patch(pod, "", {}, spec={"schedulingGates": [{"name": gate} for gate in pod.other_gates] or None})
        metrics.GATE_SECONDS.observe(self._snapshot.now() - pod.created)

    async def steer(self, pod: Pod, selector: Mapping[str, str], taints: Iterable[Taint]) -> Pod:
        """Adds a node selector and tolerations to the pod. Only a gated pod's selector can be added to."""
        changes: list[Json] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": str(pod.version)},
            {"op": "add", "path": "/spec/nodeSelector", "value": {**dict(pod.rules.selector), **selector}},
        ]
        if not pod.rules.tolerations:
            changes.append({"op": "add", "path": "/spec/tolerations", "value": []})
        for taint in taints:
            if not any(toleration.tolerates(taint) for toleration in pod.rules.tolerations):
                toleration = {"key": taint.key, "operator": "Exists", "effect": taint.effect}
                changes.append({"op": "add", "path": "/spec/tolerations/-", "value": toleration})
        manifest = await self._kube.patch(paths.pod(pod.ref), changes, PodManifest, Patch.JSON)
        return self._snapshot.pods.absorb(Pod.of(manifest))

    async def nominate(self, pod: Pod, node: str) -> None:
        touched = {"annotations": {names.TOUCHED: secrets.token_hex(4)}}
        await self._patch(pod, "/status", touched, status={"nominatedNodeName": node})

    async def bind(self, pod: Pod, node: str, annotations: Mapping[str, object]) -> None:
        metadata = {"name": pod.ref.name, **_identity(pod), "annotations": _as_text(annotations)}
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        await self._kube.send("POST", paths.pod(pod.ref) + "/binding", binding)

    async def set_condition(self, pod: Pod, verdict: Verdict, nominated: str = "") -> Pod:
        """Puts the reason for a wait on the pod, or its end. A pod that never waited is not written to."""
        if pod.shown == (None if verdict.admits else (verdict.reason, verdict.message[: events.MAX_MESSAGE])):
            return pod
        nomination = {"nominatedNodeName": nominated} if nominated else {}
        pod = await self._write_condition(pod, names.ADMITTED, verdict.admits, verdict, **nomination)
        await self.record_event(pod, verdict)
        return pod

    async def evict(self, pod: Pod, verdict: Verdict, grace: int) -> None:
        """Deletes the pod, with a DisruptionTarget condition and an event that say why.

        It avoids the Eviction API, for a disruption budget cannot keep a pod on a GPU that is no longer its own.
        """
        await self._refuse_if_paused(pod, verdict)
        if not pod.disrupted:
            pod = await self._write_condition(pod, "DisruptionTarget", True, verdict)
        await self.record_event(pod, verdict)
        await self._kube.delete(paths.pod(pod.ref), uid=pod.key, version=pod.version, grace=grace)
        metrics.EVICTIONS.labels(verdict.reason).inc()
        log.info("deleted pod %s: %s", pod.ref, verdict.message)

    async def request_eviction(self, pod: Pod, verdict: Verdict, dry_run: bool = False) -> None:
        """Ends the pod through the Eviction API, with its whole grace period and an event that says why.

        Raises Throttled if a disruption budget forbids it.
        """
        await self._refuse_if_paused(pod, verdict)
        await self._kube.send("POST", paths.pod(pod.ref) + "/eviction", eviction_of(pod, dry_run))
        if not dry_run:
            self.evictions.notify(pod, verdict)
            await self.record_event(pod, verdict)
            metrics.EVICTIONS.labels(verdict.reason).inc()
            log.info("evicted pod %s: %s", pod.ref, verdict.message)

    async def record_event(self, pod: Pod, verdict: Verdict) -> None:
        subject = {"apiVersion": "v1", "kind": "Pod", **msgspec.to_builtins(pod.ref)}
        await events.record(self._kube, subject, verdict, self._snapshot.now())

    async def _refuse_if_paused(self, pod: Pod, verdict: Verdict) -> None:
        if self._snapshot.switches.is_paused(self._snapshot.now()):
            await self.record_event(
                pod, Verdict(Reason.DELETION_HELD, f"{verdict.message}, but an admin has paused deletions")
            )
            raise Paused(f"delete pod {pod.ref}: {verdict.message}")

    async def _write_condition(self, pod: Pod, kind: str, holds: bool, verdict: Verdict, **status: str) -> Pod:
        condition = {
            "type": kind,
            "status": str(holds),
            "reason": verdict.reason,
            "message": verdict.message[: events.MAX_MESSAGE],
            "lastTransitionTime": events.timestamp(self._snapshot.now()),
        }
        return await self._patch(pod, "/status", {}, status={"conditions": [condition], **status})

    async def _patch(self, pod: Pod, subresource: str, metadata: Json, **parts: Json) -> Pod:
        body = {"metadata": {"resourceVersion": str(pod.version), **metadata}, **parts}
        how = Patch.STRATEGIC if subresource else Patch.MERGE  # which is cheaper, but would replace all conditions
        manifest = await self._kube.patch(paths.pod(pod.ref) + subresource, body, PodManifest, how)
        return self._snapshot.pods.absorb(Pod.of(manifest))


def eviction_of(pod: Pod, dry_run: bool = False) -> Json:
    options = {"preconditions": {"uid": pod.key}, "dryRun": ["All"] if dry_run else None}
    return {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.ref.name}, "deleteOptions": options}


def _identity(pod: Pod) -> dict[str, str]:
    return {"uid": pod.key, "resourceVersion": str(pod.version)}


def _as_text(values: Mapping[str, object]) -> dict[str, str | None]:
    return {k: v if v is None or isinstance(v, str) else msgspec.json.encode(v).decode() for k, v in values.items()}
