"""The AdmissionReview protocol."""

import logging
import secrets
from collections.abc import Callable, Iterable

import msgspec
from fastapi import APIRouter, Request, Response

from gresgate import metrics
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.explanation import ANSWER, QUESTION, Answer, Question
from gresgate.core.gpu_pool import GpuPool
from gresgate.core.manifest import PodManifest
from gresgate.core.pod import Pod
from gresgate.core.records import Record
from gresgate.web import read_body, reply
from gresgate.webhook.mutation import Json, json_patch, mutated
from gresgate.webhook.needs import needs_of

log = logging.getLogger(__name__)

Explain = Callable[[Question, Pod], Answer]


class _User(Record, frozen=True):
    username: str = ""


class _Request(Record, frozen=True):
    uid: str
    operation: str = "CREATE"
    namespace: str = ""
    user_info: _User = _User()
    object: Json | None = None
    dry_run: bool | None = None


class AdmissionReview(Record, frozen=True):
    request: _Request


def webhook_routes(
    settings: Settings,
    pools: Callable[[], Iterable[GpuPool] | None] = tuple,
    explain: Explain = lambda _question, _bearer: Answer(),
) -> APIRouter:
    routes = APIRouter()

    @routes.post("/mutate")
    async def mutate(request: Request) -> Response:
        with metrics.REQUEST_SECONDS.labels("mutate").time():
            asked = (await read_body(request, AdmissionReview)).request
            answer = _answer(asked, settings, pools(), explain)
            response = {"uid": asked.uid, **(_observed(asked, answer) if settings.observe_only else answer)}
            return reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    return routes


def _answer(asked: _Request, settings: Settings, pools: Iterable[GpuPool] | None, explain: Explain) -> Json:
    if asked.operation != "CREATE":
        return {"allowed": True}
    try:
        manifest = msgspec.convert(asked.object, PodManifest)
        needs = needs_of(manifest, asked.namespace, asked.user_info.username, settings, pools)
        pod = asked.object or {}
        # A pod has no UID yet, and may have no name, so its claim's name is random.
        admitted = mutated(pod, needs, names.CLAIM_PREFIX + secrets.token_hex(10))
        if asked.dry_run and (question := manifest.metadata.annotations.get(QUESTION)):
            admitted["metadata"]["namespace"] = asked.namespace
            bearer = Pod.of(msgspec.convert(admitted, PodManifest))
            answer = explain(msgspec.json.decode(question, type=Question), bearer)
            return _refusal(ANSWER + msgspec.json.encode(answer).decode())
        patch = list(json_patch(pod, admitted))
    except Invalid as error:
        return _refusal(str(error))
    except (msgspec.DecodeError, RecursionError, AttributeError, TypeError) as error:
        return _refusal(f"this is not a valid pod: {error}")
    changes = {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)} if patch else {}
    return {"allowed": True, "warnings": needs.warnings, **changes}


def _observed(asked: _Request, answer: Json) -> Json:
    if "patch" not in answer and (answer["allowed"] or answer["status"]["message"].startswith(ANSWER)):
        return answer
    change = "hold this pod at its gate" if answer["allowed"] else f"refuse this pod: {answer['status']['message']}"
    metrics.WITHHELD.labels("observing").inc()
    log.info("would, in namespace %s, %s", asked.namespace, change)
    return {"allowed": True, "warnings": [f"gresgate only observes, and would {change}"]}


def _refusal(message: str) -> Json:
    return {"allowed": False, "status": {"code": 400, "message": message}}
