"""Decides what a new pod needs of gresgate, or why it cannot have it."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from gresgate.config import Settings
from gresgate.core import names, near_misses
from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import MAX_SLICES, Demand, SliceRequest, demand_of
from gresgate.core.objects.manifest import PodManifest, PodSpec
from gresgate.core.objects.pod import job_notes
from gresgate.core.objects.profiles import usual_spelling
from gresgate.core.objects.quantities import amount
from gresgate.core.objects.timing import warning_asked_in
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.pools.tpus import tpu_slice
from gresgate.core.slurm.gangs import Counting
from gresgate.core.slurm.job_settings import READERS, read_settings, within_bounds
from gresgate.core.workloads.marks import exclusive_domains, is_in_a_group, is_leader, is_placed_by_kueue
from gresgate.core.workloads.pod_groups import joins_a_gang
from gresgate.webhook.job_warnings import job_warnings

_MAX_REQUESTS = 32  # in one ResourceClaim
_DAEMON_SET_CONTROLLERS = ("system:serviceaccount:kube-system:daemon-set-controller", "system:kube-controller-manager")
_PLAIN_SCHEDULERS = ("", "default-scheduler", *names.SCHEDULERS)
_PRODUCT = "nvidia.com/gpu.product"


class Needs(NamedTuple):
    job: bool = False
    slices_in: tuple[str, ...] = ()  # the containers that get carved slices
    warnings: tuple[str, ...] = ()
    pool: bool = False
    old_spellings: tuple[str, ...] = ()  # the profiles to rename, so that a quota on the usual name counts them
    whole_gpus_in: tuple[str, ...] = ()  # the containers that get whole GPUs from the agent
    claimed: tuple[str, ...] = ()  # the profiles of what another DRA driver hands it
    follows_by: frozenset[str] = frozenset()  # the node labels by which its controller sends it after its leader

    @property
    def devices_in(self) -> tuple[str, ...]:
        return self.slices_in or self.whole_gpus_in

    @property
    def gate(self) -> bool:
        return self.job or self.pool or bool(self.devices_in)


def needs_of(
    pod: PodManifest,
    namespace: str,
    creator: str,
    settings: Settings,
    pools: Iterable[GpuPool] | None = (),
    claimed: tuple[str, ...] = (),
) -> Needs:
    """Returns what the pod needs, or raises Invalid to refuse it. `pools` is None while they are not known."""
    meta, spec, tenant = pod.metadata, pod.spec, settings.tenant(namespace)
    demand, notes = demand_of(spec), job_notes(meta.labels | meta.annotations)
    _refuse_borrowed_resource_claims(spec)
    carved = () if tenant and tenant.mig == "Static" else demand.slices
    whole = _whole_gpus(spec, demand) if _agent_serves(namespace, settings) else ()
    if carved:
        _check_carvable(spec, demand)
    slices_in, whole_gpus_in = _containers_of(carved), _containers_of(whole)
    if claimed and (carved or whole):
        raise Invalid("the pod asks for devices from both gresgate's agent and a DRA driver; split it into two pods")

    of_daemon_set = is_of_a_daemon_set(pod, creator)
    job, pool, warnings = False, False, list(near_misses.in_metadata(meta.labels | meta.annotations, READERS))
    if tenant and not of_daemon_set and (claimed or Counting(tenant.all_pods).counts(pod, demand)):
        asked = within_bounds(read_settings(notes), tenant, spec.active_deadline_seconds, spec.priority_class_name)
        warnings += job_warnings(spec, asked, tenant)
        job = True
    elif not (carved or whole or of_daemon_set) and _needs_pool(pod, namespace, demand, pools, settings):
        pool = True
    elif _has_job_settings(meta.labels | meta.annotations):
        why = "this pod gets no Slurm job" if tenant else f"namespace {namespace} is no Slurm tenant"
        warnings.append(f"gresgate ignores the Slurm annotations, because {why}")
    if job or pool or carved or whole:
        warning_asked_in(meta.annotations)
        warnings += _scheduler_warnings(spec.scheduler_name, settings.webhook.replaceable_schedulers)
    # The scheduler ignores only the listed names, so a pod keeps its own where the usual one is not among them.
    listed = settings.mig.profiles
    old = {r.profile for r in carved if (usual := usual_spelling(r.profile)) != r.profile and usual in listed}
    follows_by = frozenset(() if not pool or is_leader(meta.labels) else exclusive_domains(meta.annotations))
    return Needs(job, slices_in, tuple(warnings), pool, tuple(sorted(old)), whole_gpus_in, claimed, follows_by)


def is_of_a_daemon_set(pod: PodManifest, creator: str) -> bool:
    """Anyone can write an owner reference, so only the controller's own pods count as a DaemonSet's."""
    controller = pod.metadata.controller
    return creator in _DAEMON_SET_CONTROLLERS and controller is not None and controller.kind == "DaemonSet"


def _has_job_settings(metadata: Iterable[str]) -> bool:
    """Leaves out the labels of a gang, which preemption heeds without a job too."""
    settings = (key for key in metadata if key.startswith((names.SETTINGS_PREFIX, names.BRIDGE_PREFIX)))
    return any(key not in (names.GANG, names.GANG_SIZE) for key in settings)


def _agent_serves(namespace: str, settings: Settings) -> bool:
    """Says whether the namespace's whole GPUs come from the agent, and not from a device plugin."""
    tenant = settings.tenant(namespace)
    return tenant.whole_gpus == "Agent" if tenant else namespace in settings.whole_gpu_namespaces


def _whole_gpus(spec: PodSpec, demand: Demand) -> tuple[SliceRequest, ...]:
    """Returns the GPUs that the agent is to hand out. It knows only NVIDIA's, and leaves AMD's to their plugin."""
    if not any(amount(c.resources.asked.get(names.NVIDIA_GPU, 0)) for c in (*spec.init_containers, *spec.containers)):
        return ()
    if demand.slices:
        raise Invalid(
            "the pod asks for a whole GPU and a slice, and gresgate hands a pod only one of the two; "
            "split it into two pods, or ask for your GPUs' largest profile instead"
        )
    if demand.gpus > MAX_SLICES:
        raise Invalid(f"the pod asks for {demand.gpus} GPUs, and no node holds more than {MAX_SLICES}")
    if not demand.whole_gpus:
        raise Invalid(
            f"the pod asks for {' and '.join(names.WHOLE_GPUS)}, and in this namespace gresgate hands out NVIDIA's "
            "GPUs, but not AMD's; split it into two pods"
        )
    return demand.whole_gpus


def _containers_of(devices: Iterable[SliceRequest]) -> tuple[str, ...]:
    containers = tuple(dict.fromkeys(name for device in devices for name in device.containers))
    if len(containers) > _MAX_REQUESTS:
        raise Invalid(
            f"{len(containers)} containers ask for slices or GPUs, and one ResourceClaim serves at most {_MAX_REQUESTS}"
        )
    return containers


def _needs_pool(
    pod: PodManifest, namespace: str, demand: Demand, pools: Iterable[GpuPool] | None, settings: Settings
) -> bool:
    """Says whether the pod gets a dedicated pool. One that names a pool that is not ours has chosen already."""
    meta, spec = pod.metadata, pod.spec
    chosen = (spec.node_selector.get(label, names.POOL_PREFIX) for label in names.POOL_LABELS.values())
    if not all(pool.startswith(names.POOL_PREFIX) for pool in chosen) or is_placed_by_kueue(meta.annotations):
        return False
    # Such a leader takes its workers wherever it goes, so it must wait for their pool, whatever it asks for itself.
    leads = is_leader(meta.labels) and meta.annotations.get(names.LWS_EXCLUSIVE) in names.POOL_LABELS.values()
    is_grouped = joins_a_gang(pod) or is_in_a_group(meta.labels, settings.workload_kinds)
    if not (leads or demand.tpus or (demand.gpus and is_grouped)):
        is_replaceable = _is_replaceable(spec.scheduler_name, settings.webhook.replaceable_schedulers)
        return is_replaceable and _selects_a_machine(spec, namespace, demand, pools or ())
    if pools is None:
        raise Invalid("gresgate has not read the GpuPools yet; try again")
    demands = [demand] if demand.tpus or demand.gpus else [Demand(tpus=1), Demand(gpus=1)]
    if not any(pool.provision_for(namespace, each) for pool in pools for each in demands):
        return False
    if demand.tpus:
        tpu_slice(spec.node_selector, demand.tpus)
    return True


def _selects_a_machine(spec: PodSpec, namespace: str, demand: Demand, pools: Iterable[GpuPool]) -> bool:
    """Says whether a GPU pod names an accelerator that a GpuPool creates for it, as GKE's own examples do."""
    if not (demand.gpus and (accelerator := spec.node_selector.get(names.GPU_ACCELERATOR))):
        return False
    provisions = filter(None, (pool.provision_for(namespace, demand) for pool in pools))
    return any(machine.accelerator == accelerator for provision in provisions for machine in provision.machines)


def _refuse_borrowed_resource_claims(spec: PodSpec) -> None:
    for claim in spec.resource_claims:
        if claim.name != names.CLAIM_REFERENCE and claim.resource_claim_name.startswith(names.CLAIM_PREFIX):
            fix = f"ask for {names.MIG_PREFIX}PROFILE or {names.NVIDIA_GPU} instead"
            raise Invalid(f"resource claim {claim.resource_claim_name!r} is another pod's slice or GPU; {fix}")


def _check_carvable(spec: PodSpec, demand: Demand) -> None:
    if demand.gpus:
        raise Invalid(
            "the pod asks for a whole GPU and a slice, and a carved node has no whole GPUs; "
            "ask for your GPUs' largest profile instead"
        )
    rules = spec.node_rules
    wanted = [r for term in rules.required for r in term.match_expressions if (r.key, r.operator) == (_PRODUCT, "In")]
    for product in (spec.node_selector.get(_PRODUCT, ""), *(value for r in wanted for value in r.values)):
        model, mig, profile = product.partition("-MIG-")
        if mig:
            fix = f"select {model!r} and ask for {names.MIG_PREFIX}{profile}"
            raise Invalid(f"no carved node has the label {_PRODUCT}={product}; {fix}")


def _is_replaceable(scheduler: str, patterns: tuple[str, ...]) -> bool:
    return scheduler in _PLAIN_SCHEDULERS or any(fnmatchcase(scheduler, pattern) for pattern in patterns)


def _scheduler_warnings(scheduler: str, replaceable: tuple[str, ...]) -> list[str]:
    if scheduler in _PLAIN_SCHEDULERS:
        return []
    if _is_replaceable(scheduler, replaceable):
        return [f"gresgate schedules this pod in place of {scheduler!r}"]
    raise Invalid(
        f"schedulerName {scheduler!r} would bind the pod without its slice, its GPU or its Slurm job; remove it, "
        "or have an admin add it to the chart value webhook.replaceableSchedulers"
    )
