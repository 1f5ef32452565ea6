"""Submits one placeholder job, and makes it a pod's own by a conditional label write.

If that write fails, or the process dies before it, the job is nobody's and `Leaks` cancels it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core import names
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.pod import JobMembership, Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.candidate_nodes import candidates_for, may_clash
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.slurm.job_spec import JobSpec, check_node_count, resources_for
from gresgate.core.slurm.jobs import Tag
from gresgate.core.slurm.nodes import NodeMap
from gresgate.kube import paths
from gresgate.kube.client import Patch
from gresgate.kube.errors import BadRequest, Denied
from gresgate.reconcilers.slurm.workloads import Workload
from gresgate.slurm.api import Refused, SlurmError


class NotSubmitted(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.verdict = Verdict(reason, message)


class Submitter:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster, inventory: Inventory) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._inventory = inventory
        self._refusing: set[str] = set()  # namespaces in which a policy has refused a job label

    def nodes(self) -> NodeMap:
        if self._slurm.jobs.trouble or self._slurm.map.current is None:
            raise NotSubmitted(Reason.SLURM_UNREACHABLE, self._slurm.jobs.trouble or self._slurm.map.trouble)
        return self._slurm.map.current

    def resources_for(self, pods: Sequence[Pod], workload: Workload) -> NodeResources:
        gres = self._slurm.settings.mig_gres
        return resources_for(pods, workload.settings, workload.tenant, gres, self.nodes().slurm_nodes.values())

    async def submit(self, pods: Sequence[Pod], workload: Workload, gang: str = "", room: str = "") -> None:
        """Submits a job with one node for each pod, and assigns the first pod to it. The caller assigns the rest.

        `room` is the node on which the gate keeps room for a pod that has waited for a loan.
        """
        owner, nodes, per_node = pods[0], self.nodes(), self.resources_for(pods, workload)
        check_node_count(workload.settings, len(pods))
        if any(may_clash(pod, other) for other in self._without_a_node() for pod in pods):
            raise NotSubmitted(
                Reason.SLURM_PENDING, "Waiting for another pod's job to start, for its node limits this one's"
            )
        now = self._cluster.snapshot.now()
        followers = (workload.gang and workload.gang.followers) or msgspec.UNSET
        membership = JobMembership(owner.key, workload.user, gang, 0, len(pods), per_node, followers=followers)
        candidates = candidates_for(pods, membership, nodes, self._inventory, now)
        if len(candidates.possible) < len(pods):
            raise NotSubmitted(*candidates.why_too_few(len(pods)))
        everywhere = frozenset(nodes.slurm_nodes)
        tag = Tag(self._slurm.installation, owner.ref, bool(gang))
        spec = JobSpec(tag, workload.user, workload.settings, per_node, len(pods), external=candidates.external)
        if owner.ref.namespace in self._refusing or (owner.shown and owner.shown[0] == Reason.JOB_LABEL_REFUSED):
            await self._try_label(owner, membership)
        self._slurm.jobs.submitting.add(owner.key)
        try:
            first = candidates.possible & {nodes.slurm_names.get(room)} or candidates.tightest
            choices = first, candidates.preferred, candidates.possible
            job_id = await self._submit(spec, *(everywhere - allowed for allowed in choices))
            await self.assign(owner, job_id, membership, workload)
        finally:
            self._slurm.jobs.submitting.discard(owner.key)

    async def assign(self, pod: Pod, job_id: int, membership: JobMembership, workload: Workload) -> None:
        """Makes the job the pod's own, if the pod has not changed since it was read."""
        annotations = {names.TICKET: membership, names.JOB_MINUTES: workload.settings.timelimit}
        with self._noting_refusal(pod):
            await self._cluster.pods.patch_metadata(pod, {names.JOB: str(job_id)}, annotations)
        await self._cluster.pods.record_event(
            pod, Verdict(Reason.JOB_SUBMITTED, f"Slurm job {job_id} stands for the pod")
        )

    def _without_a_node(self) -> Iterator[Pod]:
        """Yields the constrained pods that have a job, or are getting one, and are not assumed on its node yet."""
        snapshot = self._cluster.snapshot
        yield from filter(None, map(snapshot.pods.get, self._slurm.jobs.submitting))
        yield from (pod for pod in snapshot.constrained_with_job if pod.key not in self._inventory.assumed)

    async def _try_label(self, pod: Pod, membership: JobMembership) -> None:
        """Makes a dry run of the label write, so that no job is submitted only to be cancelled."""
        metadata = {"labels": {names.JOB: "1"}, "annotations": {names.TICKET: msgspec.json.encode(membership).decode()}}
        with self._noting_refusal(pod):
            await self._cluster.kube.send(
                "PATCH", paths.pod(pod.ref), {"metadata": metadata}, {"dryRun": "All"}, Patch.MERGE
            )

    @contextmanager
    def _noting_refusal(self, pod: Pod) -> Iterator[None]:
        try:
            yield
        except (Denied, BadRequest) as error:
            self._refusing.add(pod.ref.namespace)
            raise NotSubmitted(Reason.JOB_LABEL_REFUSED, f"The label {names.JOB} cannot be written: {error}") from None

    async def _submit(self, spec: JobSpec, *exclusions: frozenset[str]) -> int:
        try:
            return await self._slurm.submit(spec, *exclusions)
        except Refused as error:
            raise NotSubmitted(Reason.SLURM_REFUSED, f"Slurm refused the job: {error}") from None
        except SlurmError as error:
            raise NotSubmitted(Reason.SLURM_UNREACHABLE, str(error)) from None
