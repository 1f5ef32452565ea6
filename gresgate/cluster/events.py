"""Records Kubernetes events. Each is named for what it says, so saying it again makes no second one."""

import hashlib
import logging
from contextlib import suppress
from datetime import UTC, datetime

from gresgate.core.reasons import Reason, Verdict
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Conflict, KubeError

log = logging.getLogger(__name__)

MAX_MESSAGE = 1000
_ROUTINE = {
    *(Reason.ADMITTED, Reason.OTHER_GATE, Reason.NO_SLICE_FREE, Reason.SLURM_PENDING, Reason.JOB_SUBMITTED),
    *(Reason.POOL_PROVISIONING, Reason.POOL_READY, Reason.POOL_UNNEEDED, Reason.POOL_DELETING, Reason.POOL_DELETED),
    *(Reason.TIME_LIMIT_CHANGED, Reason.REPLACED),
}


async def record(kube: Kube, subject: dict[str, str], verdict: Verdict, now: float, occasion: object = "") -> None:
    """Records an event on `subject`, an object reference. An event that cannot be stored stops nothing."""
    digest = hashlib.sha256(f"{subject['uid']}{verdict.reason}{verdict.message}{occasion}".encode()).hexdigest()[:16]
    event = {
        "metadata": {"name": f"{subject['name'][:200].rstrip('.-')}.{digest}"},
        "involvedObject": subject,
        "type": "Normal" if verdict.reason in _ROUTINE else "Warning",
        "reason": verdict.reason,
        "message": verdict.message[:MAX_MESSAGE],
        "source": {"component": "gresgate"},
        "count": 1,
        **dict.fromkeys(("firstTimestamp", "lastTimestamp"), timestamp(now)),
    }
    try:
        with suppress(Conflict):
            await kube.send("POST", paths.namespaced("v1", subject.get("namespace", "default"), "events"), event)
    except KubeError as error:
        log.warning("no event for %s %s: %s", subject["kind"], subject["name"], error)


def timestamp(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
