"""Explains pods, the workloads that make them, Slurm jobs and nodes."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from gresgate.cluster.owners import Owners
from gresgate.commands.questions import PROBE, ask
from gresgate.commands.status import StatusReader
from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.objects.records import OwnerReference, Record, Resource
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.explanation import Evidence, Explanation, Question, verdict_of, why_deleted, why_ended
from gresgate.core.report.history import Ending
from gresgate.core.report.loans import spell_end
from gresgate.core.report.status import Query
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Denied, NotFound, NotServed

_T = TypeVar("_T")
_SHORT_NAMES = {
    "po": "pod",
    "no": "node",
    "deploy": "deployment",
    "rs": "replicaset",
    "sts": "statefulset",
    "ds": "daemonset",
    "cj": "cronjob",
    "lws": "leaderworkerset",
}


class _Subject(Record, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""


class _Event(Resource, frozen=True):
    involved_object: _Subject = _Subject()
    reason: str = ""
    message: str = ""


class _JobSpec(Record, frozen=True):
    suspend: bool = False


class _Job(Resource, frozen=True):
    spec: _JobSpec = _JobSpec()


class Explainer:
    def __init__(self, kube: Kube, namespace: str | None, groups: bool = False) -> None:
        """With no namespace, it looks in all. With `groups`, one explanation stands for all like pods."""
        self._kube = kube
        self._namespace = namespace
        self._groups = groups
        self._owners = Owners(kube)

    async def explain(self, target: str | None) -> list[Explanation]:
        """Explains NAME, KIND/NAME or a Slurm job's id. Without a target, it explains all that waits."""
        if target is None:
            return [*await self._pods(await self._list(fieldSelector="spec.nodeName=")), *await self._not_created()]
        kind, _, name = target.rpartition("/")
        kind = kind.lower().partition(".")[0]
        kind = _SHORT_NAMES.get(kind, kind)
        if kind in ("", "pod", "pods"):
            found = await self._pod(name) or (await self._slurm_job(int(name)) if name.isdecimal() and not kind else [])
        else:
            found = await (self._node(name) if kind in ("node", "nodes") else self._workload(kind, name))
        if not found:
            what = (
                f"pod of {target}"
                if kind not in ("", "pod", "pods")
                else f"pod{' or Slurm job' * name.isdecimal()} {name}"
            )
            raise NotFound(
                f"there is no {what} in {f'namespace {self._namespace}' if self._namespace else 'any namespace'}"
            )
        return found

    async def _pod(self, name: str) -> list[Explanation]:
        if found := await self._list(fieldSelector=f"metadata.name={name}"):
            return await self._pods(found)
        if ended := await self._ended(name, lambda ending: ending.name == name):
            return ended[-1:]
        events = await self._events(f"involvedObject.name={name}") if self._namespace else []
        verdict = why_deleted([(event.reason, event.message) for event in events])
        return [Explanation.of(self._namespace or "", name, verdict)] if verdict else []

    async def _workload(self, kind: str, name: str) -> list[Explanation]:
        async def is_its(link: OwnerReference | None, namespace: str) -> bool:
            links = (await self._owners.of(Pod(PodRef(namespace, "", ""), controller=link))).links
            return any(each.name == name and kind in (each.kind.lower(), paths.plural(each.kind)) for each in links)

        pods = [m for m in await self._list() if await is_its(m.metadata.controller, m.metadata.namespace)]
        present = {manifest.metadata.uid for manifest in pods}
        ended = await self._ended(name, lambda ending: bool(ending.owner) and ending.uid not in present)
        held = [each for each in await self._not_created() if re.fullmatch(rf".*/{re.escape(name)}(-.*)?", each.name)]
        return [*ended, *await self._pods(pods), *held]

    async def _slurm_job(self, job_id: int) -> list[Explanation]:
        if found := await self._list(labelSelector=f"{names.JOB}={job_id}"):
            return await self._pods(found)
        if ended := await self._ended(str(job_id), lambda ending: ending.job == job_id):
            return ended
        status, title = await StatusReader(self._kube, self._namespace).read(Query(job=job_id)), f"Slurm job {job_id}"
        gpus = [(node, gpu) for node in status.nodes for gpu in node.gpus if gpu.job == job_id]
        if holds := tuple(f"GPU {gpu.index} of {node.name}: {gpu.in_words}" for node, gpu in gpus):
            return [Explanation.of("", title, Verdict(Reason.RUNNING, "The job runs"), Evidence(holds=holds))]
        waits = [f"It stands for pod {p.pod}. {p.message}" for p in status.queue]
        for job in status.pending_jobs:
            start = f"; Slurm expects it to start at {spell_end(job.expected_start)}" if job.expected_start else ""
            waits.append(f"The job of {job.user} is PENDING ({job.reason}){start}")
        return [Explanation.of("", title, Verdict(Reason.SLURM_PENDING, message)) for message in waits]

    async def _node(self, name: str) -> list[Explanation]:
        status = await StatusReader(self._kube, self._namespace).read(Query(node=name))
        if not status.nodes:
            raise NotFound(". ".join([f"no node {name} with GPUs can be seen", *status.notices]))
        (node,) = status.nodes
        holds = tuple(f"GPU {gpu.index}: {gpu.in_words}" + (gpu.note and f" ({gpu.note})") for gpu in node.gpus)
        message = f"It takes no new work: {node.problem}" if node.problem else "It takes new work"
        verdict = Verdict(Reason.OUT_OF_SERVICE if node.problem else Reason.IN_SERVICE, message)
        explanation = Explanation.of("", f"node/{name}", verdict, Evidence(node=name, holds=holds))
        return [replace(explanation, warnings=tuple(status.notices))]

    async def _pods(self, manifests: Iterable[PodManifest]) -> list[Explanation]:
        def likeness(manifest: PodManifest) -> Hashable:
            pod, (reason, message) = Pod.of(manifest), verdict_of(manifest, ())
            return pod.signature, manifest.metadata.controller, reason, pod.exit_code, _without_numbers(message)

        return [
            replace(await self._explain_pod(first), like=tuple(other.metadata.name for other in others))
            for first, *others in self._grouped(sorted(manifests, key=lambda m: Pod.of(m).rank), likeness)
        ]

    async def _explain_pod(self, manifest: PodManifest) -> Explanation:
        pod, evidence = Pod.of(manifest), Evidence()
        namespace, name = pod.ref.namespace, pod.ref.name
        if pod.ours and not pod.finished:
            evidence = (await ask(self._kube, namespace, PROBE, Question(pod.key))).evidence
        events = await self._events(f"involvedObject.uid={pod.key}", namespace) if pod.node else []
        verdict = verdict_of(manifest, [(event.reason, event.message) for event in events])
        if pod.exit_code and pod.ours:
            endings = (await ask(self._kube, namespace, PROBE, Question(history=name))).endings
            if ending := next((ending for ending in endings if ending.uid == pod.key), None):
                return _of_ending(ending)
        own = replace(evidence, slurm_job=pod.job, node=pod.node, pool=pod.pool)
        return Explanation.of(namespace, name, verdict, own)

    async def _ended(self, name: str, keeps: Callable[[Ending], bool]) -> list[Explanation]:
        if self._namespace:
            namespaces = [self._namespace]
        else:
            managed = await self._kube.all(paths.NAMESPACES, Resource, labelSelector=f"{names.MANAGED}=true")
            namespaces = [each.key for each in managed]
        answers = [await ask(self._kube, namespace, PROBE, Question(history=name)) for namespace in namespaces]
        endings = (ending for answer in answers for ending in answer.endings if keeps(ending))
        groups = self._grouped(
            endings, lambda e: (e.namespace, e.owner or e.uid, e.reason, _without_numbers(e.message))
        )
        return [replace(_of_ending(last), like=tuple(other.name for other in others)) for *others, last in groups]

    async def _not_created(self) -> list[Explanation]:
        """Explains the workloads whose controller is refused their pods, and the Jobs that are suspended."""
        refused = {event.involved_object.uid: event for event in await self._events("reason=FailedCreate")}
        found = []
        for event in await self._events("reason=SuccessfulCreate") if refused else ():
            if (refusal := refused.get(uid := event.involved_object.uid)) and event.version > refusal.version:
                del refused[uid]
        for event in refused.values():
            subject, namespace = event.involved_object, event.metadata.namespace
            with suppress(Denied, NotServed):
                owner = await self._owners.read(
                    OwnerReference(subject.api_version, subject.kind, subject.name), namespace
                )
                if owner and owner["metadata"]["uid"] == subject.uid:
                    verdict = Verdict(Reason.NOT_CREATED, event.message)
                    found.append(Explanation.of(namespace, f"{subject.kind}/{subject.name}", verdict))
        suspended = Verdict(Reason.NOT_CREATED, "The Job is suspended, as Kueue does until there is quota for it")
        with suppress(Denied):
            jobs = await self._kube.all(self._path("batch/v1", "jobs"), _Job)
            found += (Explanation.of(j.metadata.namespace, f"Job/{j.key}", suspended) for j in jobs if j.spec.suspend)
        return found

    def _grouped(self, items: Iterable[_T], likeness: Callable[[_T], Hashable]) -> Iterable[Sequence[_T]]:
        groups: defaultdict[Hashable, list[_T]] = defaultdict(list)
        for number, item in enumerate(items):
            groups[likeness(item) if self._groups else number].append(item)
        return groups.values()

    async def _list(self, **query: str) -> list[PodManifest]:
        return await self._kube.all(self._path("v1", "pods"), PodManifest, **query)

    async def _events(self, selector: str, namespace: str | None = None) -> list[_Event]:
        path = paths.namespaced("v1", namespace, "events") if namespace else self._path("v1", "events")
        try:
            return sorted(await self._kube.all(path, _Event, fieldSelector=selector), key=lambda event: event.version)
        except Denied:
            return []

    def _path(self, api_version: str, plural: str) -> str:
        if self._namespace:
            return paths.namespaced(api_version, self._namespace, plural)
        return f"/{'apis' if '/' in api_version else 'api'}/{api_version}/{plural}"


def _of_ending(ending: Ending) -> Explanation:
    evidence = Evidence(slurm_job=ending.job, node=ending.node, ended_at=ending.at, ended_by=ending.by)
    return Explanation.of(ending.namespace, ending.name, why_ended(ending), evidence)


def _without_numbers(message: str) -> str:
    """Leaves out what differs between like pods: the ids of their jobs, times, and the numbers of their nodes."""
    return re.sub(r"\d+", "", message)
