"""The placeholder job that stands for a pod, or for a gang with one pod a node."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import WHOLE
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.profiles import parse_profile, profile_of_gres_type, same_profile
from gresgate.core.objects.records import Record
from gresgate.core.slurm.job_settings import JobSettings
from gresgate.core.slurm.jobs import Tag
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.core.slurm.tenants import Tenant

MCS_LABEL = "gresgate"
_SHOWN_BY_SQUEUE = 8


class JobSpec(Record, frozen=True):
    tag: Tag
    user: str
    settings: JobSettings = JobSettings()
    seat: NodeResources = NodeResources()  # what it asks for on each node
    nodes: int = 1
    excluded: frozenset[str] = frozenset()
    external: bool = False

    @property
    def name(self) -> str:
        """The pod's name, after its last part: squeue shows eight characters, and a sweep's pods differ at the end."""
        owner = str(self.tag.owner)
        _, dash, tail = self.tag.owner.name.rpartition("-")
        return self.settings.job_name or (f"{tail}:{owner}" if dash and len(owner) > _SHOWN_BY_SQUEUE else owner)


def namespace_in(job_name: str) -> str:
    """Returns the namespace in the name that gresgate gives a job."""
    return job_name.rpartition("/")[0].rpartition(":")[2]


def resources_for(
    pods: Sequence[Pod], settings: JobSettings, tenant: Tenant, mig_gres: str, nodes: Iterable[SlurmNode]
) -> NodeResources:
    """Returns what the job asks for on each node: enough for the largest pod. Annotations can only add to that."""
    types = {gres.type for node in nodes for gres in node.gres if gres.name == "gpu"}
    needed: Counter[tuple[str, str]] = Counter()
    for pod in pods:
        needed |= _gres_of(pod, mig_gres, types)
    gres = _with_annotation(needed, settings.gres, mig_gres)
    # A device plugin hands out other GPUs than the ones that Slurm granted, so sbatch jobs must keep off the node.
    isolation = tenant.isolation if any(pod.demand.wants_devices and not pod.claim for pod in pods) else "None"
    return NodeResources(
        cpus=max(1, settings.cpu_per_task, *(math.ceil(pod.demand.millicpus / 1000) for pod in pods)),
        mebibytes=max(settings.mem_per_node, *(pod.demand.mebibytes or tenant.default_memory or 0 for pod in pods)),
        gres=gres,
        isolation="Node" if settings.exclusive else isolation,
    )


def check_node_count(settings: JobSettings, pods: int) -> None:
    if not settings.min_nodes <= pods <= (settings.max_nodes or pods):
        raise Invalid(f"min-nodes or max-nodes rules out {pods} node(s); a job has one node a pod, so size the gang")


def _gres_of(pod: Pod, mig_gres: str, types: set[str]) -> Counter[tuple[str, str]]:
    needed = Counter({("gpu", ""): len(pod.devices) if pod.needs_whole_gpus else pod.demand.gpus})
    for profile in pod.demand.profiles:
        if pod.claim:
            needed[mig_gres, ""] += parse_profile(profile).compute
        else:
            needed["gpu", _static_type(profile, types)] += 1
    needed.update(("gpu", "" if profile == WHOLE else _static_type(profile, types)) for profile in pod.demand.claimed)
    return +needed


def _static_type(profile: str, types: set[str]) -> str:
    alike = (kind for kind in sorted(types) if same_profile(profile_of_gres_type(kind) or "", profile))
    return next(alike, profile)


def _with_annotation(needed: Counter[tuple[str, str]], given: tuple[Gres, ...], mig_gres: str) -> tuple[Gres, ...]:
    """Applies the `gres` annotation.

    The annotation may name the type of the pod's GPUs, and add GRES that Kubernetes knows nothing of.
    """
    if any(item.name == mig_gres for item in given):
        raise Invalid(f"the gres annotation names {mig_gres!r}, which follows from the pod's slices; leave it out")
    if gpus := [item for item in given if item.name == "gpu"]:
        asked = sum(units for (name, _), units in needed.items() if name == "gpu")
        if sum(item.units for item in gpus) != asked:
            raise Invalid(f"the gres annotation says {','.join(map(str, gpus))}, but the pod asks for {asked} GPU(s)")
        if _static_profiles(gpus) != _static_profiles(Gres(*key, units) for key, units in needed.items()):
            raise Invalid(f"the gres annotation says {','.join(map(str, gpus))}, but the pod asks for other slices")
        needed = Counter({key: units for key, units in needed.items() if key[0] != "gpu"})
    return tuple(sorted((*(Gres(*key, units) for key, units in needed.items()), *given)))


def _static_profiles(gres: Iterable[Gres]) -> dict[str, int]:
    return {profile: item.units for item in gres if (profile := profile_of_gres_type(item.type))}
