"""The limit: a service that decides nothing, and makes the fewest API writes that the design needs.

Those are a pod's ResourceClaim, its allocation, the gate and the Binding, and one write to a ledger for each node that
the pods fill. It takes gresgate's place on its ports, and uses the same libraries.
"""

import os
import sys
from itertools import count
from pathlib import Path

import msgspec
import uvloop
from fastapi import APIRouter, Request, Response

from gresgate.bench.fabric import PODS_A_NODE
from gresgate.certs.keeper import CertificateKeeper
from gresgate.cluster.cache import Cache
from gresgate.cluster.ledger import UNTRACKED
from gresgate.config import load_settings
from gresgate.core import names
from gresgate.core.mig.gpu_node import Allocation
from gresgate.core.objects.demand import Demand, SliceRequest
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.objects.records import Resource
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube, Patch
from gresgate.reconcilers.gate.resource_claims import create_resource_claim
from gresgate.runtime.work import Work, run_all
from gresgate.service import Listener
from gresgate.web import posted_to, reply

_DEMAND = Demand(slices=(SliceRequest("1g.10gb", ("main",)),))


class Limit:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._pods = Cache.of_all(
            kube, paths.PODS, Resource, {"fieldSelector": f"spec.schedulerName={names.SCHEDULER}"}
        )
        self._work = Work("release", self._release, workers=32)
        self._binds = count()
        self.routes = APIRouter()
        for path, handler in {"/mutate": self._mutate, "/filter": self._filter, "/bind": self._bind}.items():
            posted_to(self.routes, path)(handler)
        self.routes.get("/readyz")(lambda: Response(status_code=200 if self._pods.synced.is_set() else 503))

    async def run(self) -> None:
        async with self._pods.watching(self._on_pod):
            await run_all(self._pods, self._work)

    def _on_pod(self, pod: Resource, old: Resource | None, _new: Resource | None) -> None:
        if old is None:
            self._work.add(PodRef(pod.metadata.namespace, pod.key, pod.metadata.uid))

    async def _release(self, ref: PodRef) -> None:
        await create_resource_claim(self._kube, Pod(ref, demand=_DEMAND, claim=names.CLAIM_PREFIX + ref.name))
        await self._kube.send("PATCH", paths.pod(ref), {"spec": {"schedulingGates": None}}, None, Patch.MERGE)

    async def _mutate(self, request: Request) -> Response:
        asked = msgspec.json.decode(await request.body())["request"]
        claim = names.CLAIM_PREFIX + asked["object"]["metadata"]["name"]
        added = {
            "schedulerName": names.SCHEDULER,
            "schedulingGates": [{"name": names.GATE}],
            "resourceClaims": [{"name": names.CLAIM_REFERENCE, "resourceClaimName": claim}],
            "containers/0/resources/claims": [{"name": names.CLAIM_REFERENCE, "request": "main"}],
        }
        patch = msgspec.json.encode([{"op": "add", "path": f"/spec/{key}", "value": v} for key, v in added.items()])
        response = {"uid": asked["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
        return reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    async def _filter(self, request: Request) -> Response:
        asked: Json = msgspec.json.decode(await request.body())
        return reply({"NodeNames": asked["NodeNames"][:1]})

    async def _bind(self, request: Request) -> Response:
        asked = msgspec.json.decode(await request.body())
        ref, node = PodRef(asked["PodNamespace"], asked["PodName"], asked["PodUID"]), asked["Node"]
        if next(self._binds) % PODS_A_NODE == 0:
            allocation = Allocation("GPU", "1g.10gb", 0, 1, ref, ("main",), "claim", "attempt")
            ledger = {"metadata": UNTRACKED, "spec": {"allocations": [allocation] * PODS_A_NODE}}
            await self._kube.send("PATCH", paths.named(paths.GPU_NODES, node), ledger, None, Patch.MERGE)
        binding = {"metadata": {"name": ref.name, "uid": ref.uid}, "target": {"kind": "Node", "name": node}}
        await self._kube.send("POST", paths.pod(ref) + "/binding", binding)
        return reply({})


async def serve(config: Path) -> None:
    settings = load_settings(config, os.environ)
    async with Kube(settings.kubeconfig) as kube:
        limit, keeper = Limit(kube), CertificateKeeper(kube, settings.namespace, settings.webhook)
        plain = (Listener(part.host, part.port, [limit.routes]) for part in (settings.extender, settings.status))
        await run_all(
            Listener(settings.webhook.host, settings.webhook.port, [limit.routes], keeper.context),
            *plain,
            keeper,
            limit,
        )


if __name__ == "__main__":
    uvloop.run(serve(Path(sys.argv[1])))
