"""Says what creating a file of manifests would give. It needs a tenant's own rights, and creates nothing."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gresgate.commands.manifests import Template
from gresgate.commands.questions import DRY_RUN, ask, dry_run
from gresgate.core import names, near_misses
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod, job_notes
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.explanation import Answer, Explanation, Question
from gresgate.core.slurm.job_settings import READERS
from gresgate.core.workloads.lineage import annotations_of, labels_of
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import BadRequest, Conflict, Denied, NotFound, NotServed


async def explain_template(kube: Kube, namespace: str, template: Template) -> Explanation:
    """Says what would happen to a pod of this template.

    Dry runs of the workload and of the pod meet every admission check, quotas included. One more asks what gresgate
    would do next.
    """
    namespace = template.namespace or namespace
    try:
        await _try_workload(kube, namespace, template.workload)
        manifest = msgspec.json.decode(await dry_run(kube, namespace, template.pod), type=PodManifest)
    except (BadRequest, Denied, NotFound) as refusal:
        return Explanation.of(namespace, template.title, Verdict(Reason.REFUSED, str(refusal)))
    answer = await _answer(kube, namespace, template, manifest)
    verdict = answer.verdict or Verdict(Reason.NOT_SEEN, "It would be gated")
    explanation = Explanation.of(namespace, template.title, verdict, answer.evidence)
    return replace(explanation, warnings=tuple(dict.fromkeys(_dropped_settings(template))))


async def _try_workload(kube: Kube, namespace: str, workload: Json) -> None:
    if not (api_version := workload.get("apiVersion")):
        return
    try:
        with suppress(Conflict):  # `kubectl apply` would update it
            path = paths.namespaced(str(api_version), namespace, paths.plural(workload["kind"]))
            await kube.send("POST", path, workload, DRY_RUN)
    except NotServed:
        raise NotFound(f"the cluster has no kind {workload['kind']} in {api_version}; install its CRD") from None


async def _answer(kube: Kube, namespace: str, template: Template, manifest: PodManifest) -> Answer:
    pod, containers = Pod.of(manifest), (*manifest.spec.init_containers, *manifest.spec.containers)
    if hint := next(near_misses.in_resources(name for each in containers for name in each.resources.asked), ""):
        return Answer(Verdict(Reason.MISSPELT, f"It would be created and never start: {hint}"))
    if pod.ours:
        return await ask(kube, namespace, template.pod, Question(together=template.together))
    if pod.demand.slices:
        return Answer(Verdict(Reason.NOT_MANAGED, "It asks for slices, and gresgate would not carve them"))
    return Answer(Verdict(Reason.ADMITTED, "gresgate would leave it unchanged"))


def _dropped_settings(template: Template) -> Iterator[str]:
    for part in (template.workload, template.pod):
        yield from near_misses.in_metadata(labels_of(part) | annotations_of(part), READERS)
    for key in job_notes(labels_of(template.workload)).keys() - labels_of(template.pod).keys():
        if key.startswith((names.SETTINGS_PREFIX, names.BRIDGE_PREFIX)):
            yield f"gresgate ignores the label {key} on a workload; did you mean to make it an annotation?"
