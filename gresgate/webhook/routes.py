"""The AdmissionReview protocol."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from gresgate import metrics
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.objects.records import Record
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.report.explanation import ANSWER, QUESTION, Answer, Question
from gresgate.core.slurm.edits import check_edit
from gresgate.core.slurm.jobless import is_slurms, of_another_scheduler, why_no_job
from gresgate.core.slurm.people import People, people_in
from gresgate.web import posted_to, read_body, reply
from gresgate.webhook.mutation import Changed, Json, json_patch, kept_off_slurm, mutated
from gresgate.webhook.needs import needs_of
from gresgate.webhook.people import checked_pod_edit, recorded_on_pod, recorded_on_workload

log = logging.getLogger(__name__)

Explain = Callable[[Question, Pod], Answer]
_BySender = Callable[[Json, Json, str, People | None], Changed]


class _User(Record, frozen=True):
    username: str = ""


class _Request(Record, frozen=True):
    uid: str
    operation: str = "CREATE"
    namespace: str = ""
    user_info: _User = _User()
    object: Json | None = None
    dry_run: bool | None = None
    old_object: Json | None = None


class AdmissionReview(Record, frozen=True):
    request: _Request


def webhook_routes(
    settings: Settings,
    pools: Callable[[], Iterable[GpuPool] | None] = tuple,
    explain: Explain = lambda _question, _dry_run_pod: Answer(),
    node_named: Callable[[str], Node | None] = lambda _: None,
) -> APIRouter:
    routes, observing = APIRouter(), settings.observe_only

    @posted_to(routes, "/mutate")
    async def mutate(request: Request) -> Response:
        with metrics.REQUEST_SECONDS.labels("mutate").time():
            asked = (await read_body(request, AdmissionReview)).request
            answer = _answer_new_pod(asked, lambda pod: _admit(asked, pod, settings, pools(), explain))
            return _review(asked, _observed(asked, answer, "hold this pod at its gate") if observing else answer)

    @posted_to(routes, "/mutate/keep-off-slurm")
    async def keep_off_slurm(request: Request) -> Response:
        """Keeps a GPU pod that has no job off Slurm's nodes. The API server sends these from every namespace."""
        asked = (await read_body(request, AdmissionReview)).request
        answer = _answer_new_pod(asked, lambda pod: _keep_off_slurm(asked, pod, settings, node_named))
        return _review(asked, _observed(asked, answer, "keep this pod off Slurm's nodes") if observing else answer)

    async def review_by_sender(request: Request, what: str, decide: _BySender) -> Response:
        asked = (await read_body(request, AdmissionReview)).request
        sender, people = asked.user_info.username, _people(settings, asked.namespace)
        answer = _answer(asked, what, lambda: decide(asked.object or {}, asked.old_object or {}, sender, people))
        return _review(asked, _observed(asked, answer, f"record who made this {what}", what) if observing else answer)

    @posted_to(routes, "/mutate/workloads")
    async def workloads(request: Request) -> Response:
        """Records who made a workload. Outside the tenants with `users`, only those that bear a record get here."""
        return await review_by_sender(request, "workload", recorded_on_workload)

    @posted_to(routes, "/mutate/pod-edits")
    async def pod_edits(request: Request) -> Response:
        return await review_by_sender(request, "pod", checked_pod_edit)

    @posted_to(routes, "/mutate/job-settings")
    async def job_settings(request: Request) -> Response:
        """Refuses an edit of a pod's Slurm settings that its job cannot follow."""
        asked = (await read_body(request, AdmissionReview)).request
        answer = _answer(asked, "pod", lambda: _judge_edit(asked, settings))
        return _review(asked, _observed(asked, answer, "") if observing else answer)

    return routes


def _people(settings: Settings, namespace: str) -> People | None:
    return people_in(settings.slurm, namespace) if settings.slurm else None


def _answer_new_pod(asked: _Request, decide: Callable[[PodManifest], Changed]) -> Json:
    if asked.operation != "CREATE":
        return {"allowed": True}
    return _answer(asked, "pod", lambda: decide(msgspec.convert(asked.object, PodManifest)))


def _answer(asked: _Request, what: str, decide: Callable[[], Changed]) -> Json:
    try:
        manifest, warnings = decide()
        patch = list(json_patch(asked.object, manifest))
    except Invalid as error:
        return _refusal(str(error))
    except (msgspec.DecodeError, RecursionError, AttributeError, TypeError) as error:
        return _refusal(f"this is not a valid {what}: {error}")
    changes = {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)} if patch else {}
    return {"allowed": True, "warnings": warnings, **changes}


def _judge_edit(asked: _Request, settings: Settings) -> Changed:
    old, new = (Pod.of(msgspec.convert(pod, PodManifest)) for pod in (asked.old_object, asked.object))
    check_edit(old, new, settings.tenant(asked.namespace), time.time())
    return Changed(asked.object or {})


def _admit(
    asked: _Request, manifest: PodManifest, settings: Settings, pools: Iterable[GpuPool] | None, explain: Explain
) -> Changed:
    needs = needs_of(manifest, asked.namespace, asked.user_info.username, settings, pools)
    # A pod has no UID yet, and may have no name, so its ResourceClaim's name is random.
    admitted = mutated(asked.object or {}, needs, names.CLAIM_PREFIX + secrets.token_hex(10))
    if asked.dry_run and (question := manifest.metadata.annotations.get(QUESTION)):
        admitted["metadata"]["namespace"] = asked.namespace
        dry_run_pod = Pod.of(msgspec.convert(admitted, PodManifest))
        answer = explain(msgspec.json.decode(question, type=Question), dry_run_pod)
        raise Invalid(ANSWER + msgspec.json.encode(answer).decode())
    if not needs.job:
        return Changed(admitted, needs.warnings)
    people = _people(settings, asked.namespace)
    admitted, warnings = recorded_on_pod(admitted, manifest.metadata, asked.user_info.username, people)
    return Changed(admitted, needs.warnings + warnings)


def _keep_off_slurm(
    asked: _Request, manifest: PodManifest, settings: Settings, node_named: Callable[[str], Node | None]
) -> Changed:
    pod = replace(of_another_scheduler(manifest), ref=PodRef(asked.namespace, manifest.metadata.name, ""))
    is_tenant = settings.tenant(asked.namespace) is not None
    why = why_no_job(pod, is_tenant).message
    if is_slurms(node_named(pod.node)):
        raise Invalid(f"spec.nodeName is {pod.node}. {why}")
    # Outside a tenant nobody expects a job, and a warning on every GPU pod would be noise.
    return Changed(kept_off_slurm(asked.object or {}), (why,) if is_tenant else ())


def _review(asked: _Request, answer: Json) -> Response:
    response = {"uid": asked.uid, **answer}
    return reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})


def _observed(asked: _Request, answer: Json, mutation: str, what: str = "pod") -> Json:
    if "patch" not in answer and (answer["allowed"] or answer["status"]["message"].startswith(ANSWER)):
        return answer
    change = mutation if answer["allowed"] else f"refuse this {what}: {answer['status']['message']}"
    metrics.WITHHELD.labels("observing").inc()
    log.info("would, in namespace %s, %s", asked.namespace, change)
    return {"allowed": True, "warnings": [f"gresgate only observes, and would {change}"]}


def _refusal(message: str) -> Json:
    return {"allowed": False, "status": {"code": 400, "message": message}}
