"""kube-scheduler's extender protocol. Its keys are Go's field names, and any other spelling means "no nodes"."""

from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct, field

from gresgate import metrics
from gresgate.core.errors import Withheld
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.scheduling.refusal import REFUSAL_PREFIX
from gresgate.extender.binder import Binder
from gresgate.extender.choice import Unfit
from gresgate.extender.chooser import Chooser
from gresgate.kube.errors import KubeError
from gresgate.web import posted_to, read_body, reply

_NOT_SYNCED = {"Error": f"{REFUSAL_PREFIX}its caches have not synced yet"}


class FilterArguments(Struct, rename="pascal"):
    pod: PodManifest
    node_names: frozenset[str] | None = None


class BindArguments(Struct, rename="pascal"):
    pod_name: str
    pod_namespace: str
    node: str
    pod_uid: str = field(name="PodUID")


class PreemptArguments(Struct, rename="pascal"):
    pod: PodManifest
    node_name_to_meta_victims: dict[str, dict[str, Any]] | None = None


def extender_routes(chooser: Chooser, binder: Binder) -> APIRouter:
    routes = APIRouter()
    filter_seconds, bind_seconds = map(metrics.REQUEST_SECONDS.labels, ("filter", "bind"))

    @posted_to(routes, "/filter")
    async def filter_nodes(request: Request) -> Response:
        with filter_seconds.time():
            asked = await read_body(request, FilterArguments)
            return reply(_filter(chooser, asked) if chooser.ready else _NOT_SYNCED)

    @posted_to(routes, "/bind")
    async def bind(request: Request) -> Response:
        with bind_seconds.time():
            asked = await read_body(request, BindArguments)
            return reply(await _bind(binder, asked) if chooser.ready else _NOT_SYNCED)

    @posted_to(routes, "/preempt")
    async def preempt(request: Request) -> Response:
        asked = await read_body(request, PreemptArguments)
        return reply({"NodeNameToMetaVictims": _useful_victims(chooser, asked) if chooser.ready else {}})

    return routes


def _filter(chooser: Chooser, asked: FilterArguments) -> dict[str, object]:
    if asked.node_names is None:
        return {"Error": f"{REFUSAL_PREFIX}the request has no NodeNames; set nodeCacheCapable: true on the extender"}
    try:
        return {"NodeNames": [placement.node for placement in chooser.choose(Pod.of(asked.pod), asked.node_names)]}
    except Unfit as why:
        return {
            "NodeNames": [],
            "FailedAndUnresolvableNodes": dict.fromkeys(asked.node_names, f"{REFUSAL_PREFIX}{why}"),
        }


async def _bind(binder: Binder, asked: BindArguments) -> dict[str, object]:
    try:
        await binder.bind(PodRef(asked.pod_namespace, asked.pod_name, asked.pod_uid), asked.node)
    except (Unfit, KubeError, Withheld) as why:
        return {"Error": f"{REFUSAL_PREFIX}{why}"}
    return {}


def _useful_victims(chooser: Chooser, asked: PreemptArguments) -> dict[str, object]:
    """Keeps the nodes on which preemption would help.

    Preemption skips filter, and would evict pods from a node that this one is then refused.
    """
    candidates = asked.node_name_to_meta_victims or {}
    pod = Pod.of(asked.pod)
    return {node: victims for node, victims in candidates.items() if chooser.may_preempt(pod, node, _uids(victims))}


def _uids(victims: dict[str, Any]) -> list[str]:
    listed = victims.get("Pods")
    return [str(pod.get("UID")) for pod in listed if isinstance(pod, dict)] if isinstance(listed, list) else []
