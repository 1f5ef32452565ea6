"""Says whether a pod may use a node, and why not. The gate, the extender, jobs, pools and `explain` all ask here.

To add a rule, write a function under `@_rule`. It returns why the node will not do, or an empty string. Rules run in
the order in which they stand, from the most lasting cause to the most passing, so the later the rule that stops a
pod, the closer that node came. A pod that fits nowhere is told about the closest.

A rule must never be stricter than kube-scheduler, or a pod that could run would stay gated.
"""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.mig.geometry import offered
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.node_info import NodeInfo, Requests
from gresgate.core.scheduling.prefilter import Context, Domains, can_preempt
from gresgate.core.slurm.jobless import is_slurms
from gresgate.core.slurm.loans import why_lends_nothing

Check = Callable[[Pod, NodeInfo, Context], str]


class Cause(Enum):
    MISMATCH = auto()  # the node would not do even if it were empty
    CONFLICT = auto()  # something keeps the pod off that neither Slurm's queue nor a reservation can wait for
    UNAVAILABLE = auto()  # the node would do once it has recovered
    FULL = auto()  # it will do when pods of ours leave


class Rule(NamedTuple):
    position: int
    check: Check
    cause: Cause
    reason: Reason
    message: str


class Obstacle(NamedTuple):
    rule: Rule
    node: str
    why: str

    @property
    def cause(self) -> Cause:
        return self.rule.cause

    @property
    def is_lasting(self) -> bool:
        return self.cause in (Cause.MISMATCH, Cause.CONFLICT)

    @property
    def distance(self) -> tuple[int, str]:
        """Sorts the node that came closest first."""
        return -self.rule.position, self.node

    def verdict(self, pod: Pod) -> Verdict:
        """Tells a pod why it waits. The message holds no figure that changes, for each change is a write."""
        reason, message = self.rule.reason, self.rule.message
        if pod.needs_whole_gpus and reason in (Reason.NO_CARVING_NODE, Reason.NODES_UNAVAILABLE):
            reason, message = Reason.NO_NODE_FITS if reason is Reason.NO_CARVING_NODE else reason, _CANNOT_TAKE
        return Verdict(reason, message.format(node=self.node, why=self.why, slices=pod.demand.spell_slices()))


RULES: list[Rule] = []
_NOTHING = Requests()
_CANNOT_TAKE = "Node {node} cannot take the pod: {why}"
_NO_CARVED_NODE = "No GpuPool with `mig: Dynamic` or `mig: OnDemand` selects a node"
_NO_AGENT_NODE = "No GpuPool with `wholeGpus: Agent` or `mig: OnDemand` selects a node"
_NONE_MATCHES = "No carved node matches the pod's node selector, affinity and tolerations"
_ONLY_SLURMS = "The carved nodes that the pod may use belong to Slurm, and this namespace is no Slurm tenant"


def why_not(pod: Pod, node: NodeInfo, context: Context) -> Obstacle | None:
    for rule in RULES:
        if why := rule.check(pod, node, context):
            return Obstacle(rule, node.name, why)
    return None


def _rule(cause: Cause, reason: Reason, message: str = _CANNOT_TAKE) -> Callable[[Check], Rule]:
    def add(check: Check) -> Rule:
        RULES.append(Rule(len(RULES), check, cause, reason, message))
        return RULES[-1]

    return add


@_rule(Cause.MISMATCH, Reason.VOLUME_NOT_READY, "{why}")
def volumes_are_ready(pod: Pod, node: NodeInfo, context: Context) -> str:
    return context.volume_problem


@_rule(Cause.MISMATCH, Reason.NO_CARVING_NODE, _NO_CARVED_NODE)
def is_carved(pod: Pod, node: NodeInfo, context: Context) -> str:
    return "its pool does not carve it" if not node.record.spec.has_slices and pod.needs_slices else ""


@_rule(Cause.MISMATCH, Reason.NO_NODE_FITS, _NO_AGENT_NODE)
def hands_out_whole_gpus(pod: Pod, node: NodeInfo, context: Context) -> str:
    is_wrong_pool = pod.needs_whole_gpus and not node.record.spec.whole_gpus
    return "it is in no GpuPool whose whole GPUs the agent hands out" if is_wrong_pool else ""


@_rule(Cause.MISMATCH, Reason.NO_CARVING_NODE, _NONE_MATCHES)
def matches_selectors(pod: Pod, node: NodeInfo, context: Context) -> str:
    for key, value in pod.rules.selector:
        if node.node.labels.get(key) != value:
            return f"it lacks {key}={value}"
    if pod.rules.required and not pod.rules.select(node.node):
        return "it does not match the pod's node affinity"
    for taint in pod.rules.untolerated(node.node) if node.node.taints else ():
        if not taint.passing:
            return f"it has the taint {taint.key}, which is not among the pod's tolerations"
    return ""


@_rule(Cause.MISMATCH, Reason.NO_CARVING_NODE, _ONLY_SLURMS)
def is_not_slurms(pod: Pod, node: NodeInfo, context: Context) -> str:
    in_slurm = node.record.spec.in_slurm or is_slurms(node.node)
    lacks_a_job = in_slurm and not pod.needs_job and (pod.demand.wants_devices or pod.demand.tpus)
    return "it is Slurm's, and the pod has no job" if lacks_a_job else ""


@_rule(Cause.MISMATCH, Reason.NO_CARVING_NODE)
def was_created_for_its_namespace(pod: Pod, node: NodeInfo, context: Context) -> str:
    """Keeps a cloud node for the namespaces that its pool lists, or others could fill it and make it buy more."""
    pool = node.record.spec.pool
    is_others = pool in context.pools_of_others and node.node.provisioned and not pod.needs_job
    return f"it was created by GpuPool {pool}, which does not list this namespace" if is_others else ""


@_rule(Cause.MISMATCH, Reason.NO_NODE_FITS)
def has_its_topology(pod: Pod, node: NodeInfo, context: Context) -> str:
    for volume in context.volumes:
        if not any(term.selects(node.node) for term in volume.node_affinity):
            return f"it cannot mount PersistentVolume {volume.key}"
    for spread in pod.constraints.spread:
        if spread.topology_key not in node.node.labels:
            return f"it lacks the label {spread.topology_key}, by which the pod is spread"
    return ""


@_rule(Cause.MISMATCH, Reason.PROFILE_NOT_OFFERED)
def offers_its_profiles(pod: Pod, node: NodeInfo, context: Context) -> str:
    if not (pod.claim and pod.demand.slices and node.emptied) or node.could_hold(pod):
        return ""
    models = node.record.status.models
    missing = sorted({name for name in pod.demand.profiles if not any(offered(model, name) for model in models)})
    on_offer = sorted({profile.name for model in models for profile in model.profiles})
    return f"its GPUs lack {', '.join(missing)}; they offer {', '.join(on_offer)}" if missing else ""


@_rule(Cause.MISMATCH, Reason.NEVER_FITS, "Node {node} is too small, like all others: {why}; ask for less")
def is_large_enough(pod: Pod, node: NodeInfo, context: Context) -> str:
    if node.whole and pod.needs_whole_gpus and len(pod.devices) > len(node.whole):
        return f"it has only {len(node.whole)} usable GPUs"
    if pod.claim and node.emptied and not node.could_hold(pod):
        return f"it has no place for {pod.demand.spell_slices()}"
    return _too_small(pod, node)


@_rule(Cause.MISMATCH, Reason.NODES_UNAVAILABLE, "Node {node} cannot carve {slices}: {why}")
def has_a_usable_gpu(pod: Pod, node: NodeInfo, context: Context) -> str:
    if not pod.claim or (node.emptied if pod.demand.slices else node.whole):
        return ""
    stuck = (f"GPU {gpu.index}: {gpu.fixed}" for gpu in node.record.status.gpus if gpu.fixed)
    return node.closed or next(stuck, "it has no usable GPU")


@_rule(Cause.CONFLICT, Reason.NO_NODE_FITS)
def knows_slurms_gpus(pod: Pod, node: NodeInfo, context: Context) -> str:
    if not (pod.needs_job and pod.claim) or node.record.spec.in_slurm is None:
        return ""
    if node.gpu_map.doubt or not (pod.grant and pod.needs_whole_gpus):
        return node.gpu_map.doubt
    if len(granted := node.granted_gpus(pod)) < len(pod.devices):
        return "Slurm does not say which of its GPUs the job has; each needs a File in gres.conf"
    unusable = (gpu for gpu in node.record.status.gpus if gpu.uuid in granted and gpu.uuid not in node.whole)
    return next((f"the job's GPU {gpu.index} cannot serve whole: {gpu.problem or gpu.fixed}" for gpu in unusable), "")


@_rule(Cause.CONFLICT, Reason.NO_LOAN_POSSIBLE)
def lends(pod: Pod, node: NodeInfo, context: Context) -> str:
    spec = node.record.spec
    is_asked = spec.on_demand and spec.in_slurm and pod.needs_job and pod.needs_slices and not node.gpus
    return why_lends_nothing(node.record) if is_asked else ""


@_rule(Cause.CONFLICT, Reason.NO_NODE_FITS)
def has_no_pod_in_the_way(pod: Pod, node: NodeInfo, context: Context) -> str:
    if context.repelled_from and (key := _key_among(node, context.repelled_from)):
        return f"pod anti-affinity keeps the pod out of its {key}"
    if context.crowded and (key := _key_among(node, context.crowded)):
        return f"the pod's topology spread has no room in its {key}"
    for port in pod.constraints.host_ports:
        if any(port in other.constraints.host_ports for other in _staying(pod, node)):
            return f"its host port {port} is in use"
    if _lacking(pod, node, node.requested):
        lacking = _lacking(pod, node, Requests.of(other for other in _staying(pod, node) if not other.ours))
        return lacking and f"other schedulers' pods leave it too little {lacking}"
    return ""


@_rule(Cause.CONFLICT, Reason.UNSCHEDULABLE)
def was_not_refused(pod: Pod, node: NodeInfo, context: Context) -> str:
    refusal = context.refusal
    return f"the scheduler refuses such pods ({refusal.message})" if refusal and refusal.covers(node.name) else ""


@_rule(Cause.CONFLICT, Reason.NAMESPACE_AT_CAP, "The pod must wait: {why}")
def is_within_its_cap(pod: Pod, node: NodeInfo, context: Context) -> str:
    pool = node.record.spec.pool
    if (cap := context.caps.get(pool)) is None or (share := node.share_for(pod)) <= cap.left:
        return ""
    why = f"the pod alone counts as {share:g}" if share > cap.gpus else "the pod would take it over that"
    return f"GpuPool {pool} caps namespace {pod.ref.namespace} at {cap.gpus:g} GPU(s), and {why}"


@_rule(Cause.UNAVAILABLE, Reason.NODES_UNAVAILABLE, "Node {node} cannot carve {slices}: {why}")
def is_available(pod: Pod, node: NodeInfo, context: Context) -> str:
    if pod.claim and node.closed:
        return node.closed
    spec = node.record.spec
    if spec.in_slurm is None and pod.demand.wants_devices and (spec.whole_gpus or not pod.needs_job):
        return "Slurm has not yet said whether it is one of its nodes"
    if not node.node.ready:
        return "it is not Ready"
    return "it is cordoned or tainted" if node.node.taints and pod.rules.untolerated(node.node) else ""


@_rule(Cause.FULL, Reason.NO_GPU_FREE, "No node has {slices} free; the pod starts when GPUs are freed")
def has_free_gpus(pod: Pod, node: NodeInfo, context: Context) -> str:
    if not (node.whole and pod.needs_whole_gpus) or node.pack(pod) or node.pack_despite_reservation(pod):
        return ""
    return "a GPU of the job is still in use" if pod.grant else f"it does not have {pod.demand.spell_slices()} free"


@_rule(Cause.FULL, Reason.NO_SLICE_FREE, "No GPU has room for {slices}; the pod starts when slices are freed")
def has_free_slices(pod: Pod, node: NodeInfo, context: Context) -> str:
    if pod.claim:
        is_free = node.pack(pod) or node.pack_despite_reservation(pod)
        return "" if is_free else f"it has no room for {pod.demand.spell_slices()}"
    # Our scheduler ignores these resource names, and the kubelet fails a pod whose static slice is still in use.
    for profile, wanted in Counter(pod.demand.profiles).items():
        used = sum(other.demand.profiles.count(profile) for other in _staying(pod, node) if not other.claim)
        if used + wanted > node.node.allocatable.get(names.MIG_PREFIX + profile, 0):
            return f"every {profile} slice on it is in use"
    return ""


@_rule(Cause.FULL, Reason.NO_SLICE_FREE, "A GPU has room for {slices}, but {why}")
def is_not_reserved(pod: Pod, node: NodeInfo, context: Context) -> str:
    """Keeps waiting pods off reserved GPUs. One admitted before the reservation may use them as a last resort."""
    reserved = node.reserved_against(pod) if pod.claim and pod.awaits_admission else {}
    if reserved and not node.pack(pod) and (packing := node.pack_despite_reservation(pod)):
        in_the_way = (reserved[place.gpu] for place in packing.places if place.gpu in reserved)
        reservation = next(in_the_way, next(iter(reserved.values())))
        why = "has waited longer" if reservation.priority == pod.priority else "goes first"
        return f"it is reserved for pod {reservation.pod}, which {why}"
    return ""


@_rule(Cause.FULL, Reason.NO_NODE_FITS)
def has_free_resources(pod: Pod, node: NodeInfo, context: Context) -> str:
    lacking = _lacking(pod, node, node.requested) and _lacking(pod, node, Requests.of(_staying(pod, node)))
    return lacking and f"it has too little free {lacking}"


def _staying(pod: Pod, node: NodeInfo) -> list[Pod]:
    return [other for other in node.pods.values() if other.key != pod.key and not can_preempt(pod, other)]


def _lacking(pod: Pod, node: NodeInfo, used: Requests) -> str:
    """Names a resource that the node has too little of. A node that does not report its size is not judged by it."""
    asked, cpu, has = pod.demand, node.node.millicpus, node.node.allocatable
    if asked.millicpus and cpu is not None and used.millicpus + asked.millicpus > cpu:
        return "CPU"
    if asked.memory and "memory" in has and used.memory + asked.memory > has["memory"]:
        return "memory"
    if asked.gpus and not pod.claim and used.gpus + asked.gpus > node.node.whole_gpus:
        return "GPU"
    if asked.tpus and used.tpus + asked.tpus > node.node.tpus:
        return "TPU"
    return "room for pods" if "pods" in has and used.pods >= has["pods"] else ""


def _too_small(pod: Pod, node: NodeInfo) -> str:
    match _lacking(pod, node, _NOTHING):
        case "CPU":
            return f"it has only {(node.node.millicpus or 0) / 1000:g} CPUs"
        case "memory":
            return f"it has only {node.node.allocatable['memory'] / 2**30:.1f} GiB of memory"
        case "GPU":
            return f"it has only {node.node.whole_gpus} GPUs"
        case "TPU":
            return f"it has only {node.node.tpus} TPU chips"
    for profile in () if pod.claim else pod.demand.profiles:
        if not node.node.allocatable.get(names.MIG_PREFIX + profile):
            return f"it has no {profile} slice"
    return ""


def _key_among(node: NodeInfo, domains: Domains) -> str:
    return min((key for key, values in domains.items() if node.node.labels.get(key) in values), default="")
