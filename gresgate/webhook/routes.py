"""The webhook's routes, and what each decides."""

import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from gresgate import metrics
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.manifest import DraRequest, PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.report.explanation import QUESTION, Answer, Question
from gresgate.core.slurm.edits import check_edit
from gresgate.core.slurm.jobless import is_slurms, of_another_scheduler, why_no_job
from gresgate.core.slurm.people import People, people_in
from gresgate.web import posted_to
from gresgate.webhook.claim_reservations import check_reservation
from gresgate.webhook.dra import Claims, Translated, claimed_by, translated
from gresgate.webhook.kueue import name_the_role, without_our_claims
from gresgate.webhook.mutation import Changed, kept_off_slurm, mutated
from gresgate.webhook.needs import is_of_a_daemon_set, needs_of
from gresgate.webhook.people import checked_pod_edit, recorded_on_pod, recorded_on_workload
from gresgate.webhook.reviews import AdmissionReview as AdmissionReview  # the first release had it here
from gresgate.webhook.reviews import Asked, Decide, answered, review

Explain = Callable[[Question, Pod], Awaitable[Answer]]
ReadClaims = Callable[[str, Iterable[DraRequest]], Awaitable[Claims]]


async def _no_claims(_namespace: str, _requests: Iterable[DraRequest]) -> Claims:
    return {}


async def _no_answer(_question: Question, _dry_run_pod: Pod) -> Answer:
    return Answer()


def webhook_routes(
    settings: Settings,
    pools: Callable[[], Iterable[GpuPool] | None] = tuple,
    explain: Explain = _no_answer,
    node_named: Callable[[str], Node | None] = lambda _: None,
    pod_with: Callable[[str], Pod | None] = lambda _uid: None,
    read_claims: ReadClaims = _no_claims,
) -> APIRouter:
    routes, webhook = APIRouter(), _Webhook(settings, pools, explain, node_named, pod_with, read_claims)

    def route(path: str, decide: Decide, what: str, change: str = "") -> None:
        @posted_to(routes, f"/mutate{path}")
        async def answer(request: Request) -> Response:
            with nullcontext() if path else metrics.REQUEST_SECONDS.labels("mutate").time():
                return await review(request, decide, what, change if settings.observe_only else None)

    route("", webhook.admit, "pod", "hold this pod at its gate")
    route("/keep-off-slurm", webhook.keep_off_slurm, "pod", "keep this pod off Slurm's nodes")
    route("/workloads", webhook.record_user, "workload", "record who made this workload")
    route("/pod-edits", webhook.check_pod_edit, "pod")
    route("/job-settings", webhook.check_job_settings, "pod")
    route("/kueue-workloads", webhook.hide_from_kueue, "Workload", "take its ResourceClaim out of this Workload")
    route("/claim-reservations", webhook.check_claim_reservation, "ResourceClaim")
    return routes


@dataclass
class _Webhook:
    settings: Settings
    pools: Callable[[], Iterable[GpuPool] | None]
    explain: Explain
    node_named: Callable[[str], Node | None]
    pod_with: Callable[[str], Pod | None]
    read_claims: ReadClaims

    async def admit(self, asked: Asked) -> Changed:
        if asked.operation != "CREATE":
            return Changed(asked.object or {})
        given, sender = msgspec.convert(asked.object, PodManifest), asked.user_info.username
        pod = await self._with_claims_translated(asked, given)
        manifest = given if pod.manifest is asked.object else msgspec.convert(pod.manifest, PodManifest)
        needs = needs_of(manifest, asked.namespace, sender, self.settings, self.pools(), pod.claimed)
        # A pod has no UID yet, and may have no name, so its ResourceClaim's name is random.
        admitted = mutated(pod.manifest, needs, names.CLAIM_PREFIX + secrets.token_hex(10))
        if needs.devices_in:
            name_the_role(admitted)
        if asked.dry_run and (question := given.metadata.annotations.get(QUESTION)):
            admitted["metadata"]["namespace"] = asked.namespace
            dry_run_pod = Pod.of(msgspec.convert(admitted, PodManifest))
            raise answered(await self.explain(msgspec.json.decode(question, type=Question), dry_run_pod))
        if not needs.job:
            return Changed(admitted, needs.warnings)
        admitted, warnings = recorded_on_pod(admitted, given.metadata, sender, self._people(asked))
        return Changed(admitted, pod.warnings + needs.warnings + warnings)

    async def keep_off_slurm(self, asked: Asked) -> Changed:
        """Keeps a GPU pod that has no job off Slurm's nodes. The API server sends these from every namespace."""
        if asked.operation != "CREATE":
            return Changed(asked.object or {})
        manifest = msgspec.convert(asked.object, PodManifest)
        pod = replace(of_another_scheduler(manifest), ref=PodRef(asked.namespace, manifest.metadata.name, ""))
        claims = await self.read_claims(asked.namespace, manifest.spec.dra_requests)
        may_claim_gpus = any(claim.devices or claim.is_missing for claim in claims.values())
        if claims and not (may_claim_gpus or pod.demand.wants_devices or pod.demand.shared_gpus):
            return Changed(asked.object or {})
        is_tenant = self.settings.tenant(asked.namespace) is not None
        why = why_no_job(pod, is_tenant).message
        if is_slurms(self.node_named(pod.node)):
            raise Invalid(f"spec.nodeName is {pod.node}. {why}")
        # Outside a tenant nobody expects a job, and a warning on every GPU pod would be noise.
        kept_off = kept_off_slurm(asked.object or {}, claimed_by(manifest.spec, claims))
        return Changed(kept_off, (why,) if is_tenant else ())

    async def record_user(self, asked: Asked) -> Changed:
        """Records who made a workload. Outside the tenants with `users`, only those that bear a record get here."""
        new, old = asked.object or {}, asked.old_object or {}
        return recorded_on_workload(new, old, asked.user_info.username, self._people(asked))

    async def check_pod_edit(self, asked: Asked) -> Changed:
        new, old = asked.object or {}, asked.old_object or {}
        return checked_pod_edit(new, old, asked.user_info.username, self._people(asked))

    async def check_job_settings(self, asked: Asked) -> Changed:
        """Refuses an edit of a pod's Slurm settings that its job cannot follow."""
        old, new = (Pod.of(msgspec.convert(pod, PodManifest)) for pod in (asked.old_object, asked.object))
        check_edit(old, new, self.settings.tenant(asked.namespace), time.time())
        return Changed(asked.object or {})

    async def hide_from_kueue(self, asked: Asked) -> Changed:
        return without_our_claims(asked.object or {})

    async def check_claim_reservation(self, asked: Asked) -> Changed:
        check_reservation(asked.object or {}, asked.old_object or {}, self.node_named, self.pod_with)
        return Changed(asked.object or {})

    async def _with_claims_translated(self, asked: Asked, given: PodManifest) -> Translated:
        tenant = self.settings.tenant(asked.namespace)
        requests = given.spec.dra_requests if tenant else ()
        if not (tenant and requests) or is_of_a_daemon_set(given, asked.user_info.username):
            return Translated(asked.object or {})
        return translated(asked.object or {}, given.spec, await self.read_claims(asked.namespace, requests), tenant)

    def _people(self, asked: Asked) -> People | None:
        return people_in(self.settings.slurm, asked.namespace) if self.settings.slurm else None
