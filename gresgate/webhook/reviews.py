"""The AdmissionReview protocol."""

import logging
from collections.abc import Awaitable, Callable

import msgspec
from fastapi import Request, Response

from gresgate import metrics
from gresgate.core.errors import Invalid
from gresgate.core.objects.records import Record, UserInfo
from gresgate.core.report.explanation import ANSWER
from gresgate.kube.errors import KubeError
from gresgate.web import read_body, reply
from gresgate.webhook.mutation import Changed, Json, json_patch

log = logging.getLogger(__name__)


class Asked(Record, frozen=True):
    uid: str
    operation: str = "CREATE"
    namespace: str = ""
    user_info: UserInfo = UserInfo()
    object: Json | None = None
    dry_run: bool | None = None
    old_object: Json | None = None
    name: str = ""


class AdmissionReview(Record, frozen=True):
    request: Asked


Decide = Callable[[Asked], Awaitable[Changed]]


async def review(request: Request, decide: Decide, what: str = "pod", withheld: str | None = None) -> Response:
    """Answers with a patch, or with a refusal if `decide` raises Invalid.

    While gresgate only observes, `withheld` says what the patch would do, and either answer becomes a warning.
    """
    asked = (await read_body(request, AdmissionReview)).request
    answer = await _answer(asked, decide, what)
    response = {"uid": asked.uid, **(answer if withheld is None else _observed(asked, answer, withheld, what))}
    return reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})


async def _answer(asked: Asked, decide: Decide, what: str) -> Json:
    try:
        manifest, warnings = await decide(asked)
        patch = list(json_patch(asked.object, manifest)) if asked.operation != "DELETE" else []
    except Invalid as error:
        return _refusal(str(error))
    except KubeError as error:
        return _refusal(f"gresgate cannot read what this {what} refers to: {error}; try again")
    except (msgspec.DecodeError, RecursionError, AttributeError, KeyError, TypeError) as error:
        return _refusal(f"this is not a valid {what}: {error}")
    changes = {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)} if patch else {}
    return {"allowed": True, "warnings": warnings, **changes}


def _observed(asked: Asked, answer: Json, mutation: str, what: str) -> Json:
    if "patch" not in answer and (answer["allowed"] or answer["status"]["message"].startswith(ANSWER)):
        return answer
    change = mutation if answer["allowed"] else f"refuse this {what}: {answer['status']['message']}"
    metrics.WITHHELD.labels("observing").inc()
    log.info("would, in namespace %s, %s", asked.namespace, change)
    return {"allowed": True, "warnings": [f"gresgate only observes, and would {change}"]}


def answered(answer: object) -> Invalid:
    """Returns the refusal that carries the answer to a question."""
    return Invalid(ANSWER + msgspec.json.encode(answer).decode())


def _refusal(message: str) -> Json:
    return {"allowed": False, "status": {"code": 400, "message": message}}
