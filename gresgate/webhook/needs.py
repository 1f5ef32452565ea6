"""Decides what a new pod needs of gresgate, or why it cannot have it."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import Demand, demand_of
from gresgate.core.objects.manifest import PodManifest, PodSpec
from gresgate.core.objects.pod import job_notes
from gresgate.core.objects.profiles import usual_spelling
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.pools.tpus import tpu_slice
from gresgate.core.slurm.gangs import is_in_a_group, joins_by_label
from gresgate.core.slurm.job_settings import read_settings, within_bounds

_MAX_REQUESTS = 32  # in one ResourceClaim
_DAEMON_SET_CONTROLLERS = ("system:serviceaccount:kube-system:daemon-set-controller", "system:kube-controller-manager")
_PRODUCT = "nvidia.com/gpu.product"


class Needs(NamedTuple):
    job: bool = False
    slices_in: tuple[str, ...] = ()  # the containers that get carved slices
    warnings: tuple[str, ...] = ()
    pool: bool = False
    old_spellings: tuple[str, ...] = ()  # the profiles to rename, so that a quota on the usual name counts them

    @property
    def gate(self) -> bool:
        return self.job or self.pool or bool(self.slices_in)


def needs_of(
    pod: PodManifest, namespace: str, creator: str, settings: Settings, pools: Iterable[GpuPool] | None = ()
) -> Needs:
    """Returns what the pod needs, or raises Invalid to refuse it. `pools` is None while they are not known."""
    meta, spec, tenant = pod.metadata, pod.spec, settings.tenant(namespace)
    demand, notes = demand_of(spec), job_notes(meta.labels | meta.annotations)
    _refuse_borrowed_resource_claims(spec)
    carved = () if tenant and tenant.mig == "Static" else demand.slices
    containers = tuple(dict.fromkeys(name for request in carved for name in request.containers))
    if containers:
        _check_carvable(spec, demand, containers)

    # Anyone can write an owner reference, so only the controller's own pods count as a DaemonSet's.
    of_daemon_set = creator in _DAEMON_SET_CONTROLLERS and meta.controller and meta.controller.kind == "DaemonSet"
    job, pool, warnings = False, False, []
    if tenant and not of_daemon_set and (demand.wants_devices or tenant.all_pods or joins_by_label(meta.labels)):
        within_bounds(read_settings(notes), tenant, spec.active_deadline_seconds)
        job = True
    elif not (containers or of_daemon_set) and _needs_pool(pod, namespace, demand, pools):
        pool = True
    elif any(key.startswith((names.SETTINGS_PREFIX, names.BRIDGE_PREFIX)) for key in notes):
        why = "this pod gets no Slurm job" if tenant else f"namespace {namespace} is no Slurm tenant"
        warnings.append(f"gresgate ignores the Slurm annotations, because {why}")
    if job or pool or containers:
        warnings += _scheduler_warnings(spec.scheduler_name, settings.webhook.replaceable_schedulers)
    # The scheduler ignores only the listed names, so a pod keeps its own where the usual one is not among them.
    listed = settings.mig.profiles
    old = {r.profile for r in carved if (usual := usual_spelling(r.profile)) != r.profile and usual in listed}
    return Needs(job, containers, tuple(warnings), pool, tuple(sorted(old)))


def _needs_pool(pod: PodManifest, namespace: str, demand: Demand, pools: Iterable[GpuPool] | None) -> bool:
    """Says whether the pod gets a dedicated pool. One that names a pool that is not ours has chosen already."""
    spec = pod.spec
    chosen = (spec.node_selector.get(label, names.POOL_PREFIX) for label in names.POOL_LABELS.values())
    if not all(pool.startswith(names.POOL_PREFIX) for pool in chosen):
        return False
    if not (demand.tpus or (demand.gpus and is_in_a_group(pod.metadata.labels))):
        return False
    if pools is None:
        raise Invalid("gresgate has not read the GpuPools yet; try again")
    if not any(pool.provision_for(namespace, demand) for pool in pools):
        return False
    if demand.tpus:
        tpu_slice(spec.node_selector, demand.tpus)
    return True


def _refuse_borrowed_resource_claims(spec: PodSpec) -> None:
    for claim in spec.resource_claims:
        if claim.name != names.CLAIM_REFERENCE and claim.resource_claim_name.startswith(names.CLAIM_PREFIX):
            fix = f"ask for {names.MIG_PREFIX}PROFILE instead"
            raise Invalid(f"resource claim {claim.resource_claim_name!r} is another pod's slice; {fix}")


def _check_carvable(spec: PodSpec, demand: Demand, containers: tuple[str, ...]) -> None:
    if demand.gpus:
        raise Invalid(
            "the pod asks for a whole GPU and a slice, and a carved node has no whole GPUs; "
            f"ask for the largest profile instead, such as {names.MIG_PREFIX}7g.80gb"
        )
    if len(containers) > _MAX_REQUESTS:
        raise Invalid(
            f"{len(containers)} containers ask for slices, and one ResourceClaim serves at most {_MAX_REQUESTS}"
        )
    rules = spec.node_rules
    wanted = [r for term in rules.required for r in term.match_expressions if (r.key, r.operator) == (_PRODUCT, "In")]
    for product in (spec.node_selector.get(_PRODUCT, ""), *(value for r in wanted for value in r.values)):
        model, mig, profile = product.partition("-MIG-")
        if mig:
            fix = f"select {model!r} and ask for {names.MIG_PREFIX}{profile}"
            raise Invalid(f"no carved node has the label {_PRODUCT}={product}; {fix}")


def _scheduler_warnings(scheduler: str, replaceable: tuple[str, ...]) -> list[str]:
    if scheduler in ("", "default-scheduler", names.SCHEDULER):
        return []
    if any(fnmatchcase(scheduler, pattern) for pattern in replaceable):
        return [f"gresgate schedules this pod in place of {scheduler!r}"]
    raise Invalid(
        f"schedulerName {scheduler!r} would bind the pod without its slice or its Slurm job; remove it, "
        "or have an admin add it to the chart value webhook.replaceableSchedulers"
    )
