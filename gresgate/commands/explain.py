"""Explains why a pod waits, or what would happen to one. It needs a tenant's own rights, and creates nothing."""

import msgspec
from msgspec.structs import replace
from rich.text import Text

from gresgate.commands.manifests import Template
from gresgate.commands.terminal import printable
from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Resource
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.advice import ADVICE
from gresgate.core.report.explanation import (
    ANSWER,
    QUESTION,
    Answer,
    Evidence,
    Explanation,
    Question,
    verdict_of,
    why_deleted,
)
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import BadRequest, Denied, KubeError, NotFound

PROBE = {
    "metadata": {"generateName": "explain-"},
    "spec": {"schedulerName": names.SCHEDULER, "containers": [{"name": "question", "image": "none"}]},
}


class _Event(Resource, frozen=True):
    reason: str = ""
    message: str = ""


async def explain_pods(kube: Kube, namespace: str | None, name: str | None) -> list[Explanation]:
    """Explains the named pod, or else every pod that is not bound. With no namespace, it looks in all."""
    path = paths.namespaced("v1", namespace, "pods") if namespace else paths.PODS
    found = await kube.all(path, PodManifest, fieldSelector=f"metadata.name={name}" if name else "spec.nodeName=")
    if found or name is None:
        return [await _explain_pod(kube, manifest) for manifest in found]
    if namespace and (verdict := why_deleted(await _events(kube, namespace, f"name={name}"))):
        return [_explanation(namespace, name, verdict, Evidence())]
    raise NotFound(f"there is no pod {name} in {f'namespace {namespace}' if namespace else 'any namespace'}")


async def explain_template(kube: Kube, namespace: str, template: Template) -> Explanation:
    """Says what would happen to a pod of this template.

    The first dry run meets every admission check, quotas included. The second asks what gresgate would do next.
    """
    namespace, evidence = template.namespace or namespace, Evidence()
    try:
        pod = Pod.of(msgspec.json.decode(await dry_run(kube, namespace, template.pod), type=PodManifest))
    except (BadRequest, Denied, NotFound) as refusal:
        return _explanation(namespace, template.title, Verdict(Reason.REFUSED, str(refusal)), evidence)
    if pod.ours:
        answer = await ask(kube, namespace, template.pod, Question(together=template.together))
        verdict, evidence = answer.verdict, answer.evidence
    elif pod.demand.slices:
        verdict = Verdict(Reason.NOT_MANAGED, "It asks for slices, and gresgate would not carve them")
    else:
        verdict = Verdict(Reason.ADMITTED, "gresgate would leave it unchanged")
    return _explanation(namespace, template.title, verdict or Verdict(Reason.NOT_SEEN, "It would be gated"), evidence)


def as_text(explanations: list[Explanation]) -> Text:
    text = Text()
    for explanation in explanations:
        evidence, fine = explanation.evidence, explanation.reason in (Reason.ADMITTED, Reason.RUNNING, Reason.FINISHED)
        details = {
            "Why": explanation.message,
            "Slurm job": evidence.slurm_job,
            "Slurm user": evidence.slurm_user,
            "Has": "; ".join(evidence.holds),
            "Queue": evidence.place_in_queue and f"number {evidence.place_in_queue}; smaller pods may pass",
            "Free": _spell_free(evidence),
            "Loans": _spell_loans(evidence),
            "No fit": evidence.why_it_does_not_fit,
            "Pool": evidence.pool_progress,
            "Next": explanation.next,
        }
        text.append("\n\n" if text else "").append(printable(f"{explanation.namespace}/{explanation.name}: "), "bold")
        text.append(explanation.reason, "bold green" if fine else "bold yellow")
        for label, value in details.items():
            if value:
                text.append(f"\n  {label + ':':<12}", "dim").append(printable(str(value)))
    return text or Text("No pod waits.")


def _spell_free(evidence: Evidence) -> str:
    if evidence.free_gpus is not None:
        return f"at most {evidence.free_gpus} whole GPU(s) on one node" if evidence.free_gpus else "nothing"
    if evidence.free_slices is not None:
        return ", or ".join(f"{count} x {profile}" for profile, count in evidence.free_slices.items()) or "nothing"
    return ""


def _spell_loans(evidence: Evidence) -> str:
    bound = f", of at most {evidence.max_borrowed_gpus}" if evidence.max_borrowed_gpus else ""
    return "" if evidence.borrowed_gpus is None else f"{evidence.borrowed_gpus} GPU(s) borrowed from Slurm{bound}"


async def _explain_pod(kube: Kube, manifest: PodManifest) -> Explanation:
    pod, evidence = Pod.of(manifest), Evidence()
    namespace = pod.ref.namespace
    if (pod.ours and pod.awaits_node) or (pod.claim and not pod.finished):
        evidence = (await ask(kube, namespace, PROBE, Question(pod.key))).evidence
    verdict = verdict_of(manifest, await _events(kube, namespace, f"uid={pod.key}") if pod.node else ())
    own = replace(evidence, slurm_job=pod.job, node=pod.node, pool=pod.pool)
    return _explanation(namespace, pod.ref.name, verdict, own)


async def ask(kube: Kube, namespace: str, pod: Json, question: Question) -> Answer:
    """Puts a question to the service, in a dry-run pod.

    One who may only read pods, or who asks while gresgate is down, gets an empty answer.
    """
    try:
        await dry_run(kube, namespace, asking(pod, question))
    except KubeError as refusal:
        if answer := str(refusal).partition(ANSWER)[2]:
            return msgspec.json.decode(answer, type=Answer)
    return Answer()


def asking(pod: Json, question: Question) -> Json:
    annotations = pod["metadata"].get("annotations", {}) | {QUESTION: msgspec.json.encode(question).decode()}
    return pod | {"metadata": pod["metadata"] | {"annotations": annotations}}


async def dry_run(kube: Kube, namespace: str, pod: Json) -> bytes:
    return await kube.send("POST", paths.namespaced("v1", namespace, "pods"), pod, {"dryRun": "All"})


async def _events(kube: Kube, namespace: str, about: str) -> list[tuple[str, str]]:
    try:
        events = await kube.all(
            paths.namespaced("v1", namespace, "events"), _Event, fieldSelector=f"involvedObject.{about}"
        )
    except Denied:
        return []
    return [(event.reason, event.message) for event in sorted(events, key=lambda event: event.version)]


def _explanation(namespace: str, name: str, verdict: Verdict, evidence: Evidence) -> Explanation:
    return Explanation(namespace, name, verdict.reason, verdict.message, evidence, ADVICE[verdict.reason])
