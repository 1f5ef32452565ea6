"""What keeps the node lifecycle controller from giving a played node up."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import KubeError, NotFound

log = logging.getLogger(__name__)

_LEASES = paths.namespaced("coordination.k8s.io/v1", "kube-node-lease", "leases")
_BEATS_A_GRACE = 5  # as a kubelet's 10 s are to the controller's 50


async def beat(kube: Kube, node: str, grace_seconds: int, report_ready: Callable[[], Awaitable[None]]) -> None:
    """Renews the node's lease, and answers the controller if it has given the node up all the same."""
    period = grace_seconds / _BEATS_A_GRACE
    await asyncio.sleep(random.uniform(0, period))  # nodes that boot together do not beat together
    while True:
        try:
            await _renew(kube, node)
            if not _is_ready(await kube.get(paths.named(paths.NODES, node), Json, resourceVersion="0")):
                await report_ready()
        except KubeError as error:
            log.warning("%s missed a heartbeat: %s", node, error)
        await asyncio.sleep(period)


async def _renew(kube: Kube, node: str) -> None:
    spec = {"holderIdentity": node, "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}
    try:
        await kube.patch(paths.named(_LEASES, node), {"spec": spec}, Json)
    except NotFound:
        await kube.create(_LEASES, {"metadata": {"name": node}, "spec": spec}, Json)


def _is_ready(node: Json) -> bool:
    return any((c["type"], c["status"]) == ("Ready", "True") for c in node["status"].get("conditions", ()))
