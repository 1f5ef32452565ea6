"""A cluster for stories about the scheduling cycle: events go in, and what each pod is told comes out."""

import msgspec
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode, reserving
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool, GpuPoolSpec
from gresgate.core.scheduling.plan import Admission
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.state import State
from tests.support.records import allocations_for, carved, manifest, ready_node

SMALL, MEDIUM, WHOLE = {"1g.10gb": 1}, {"3g.40gb": 1}, {"7g.80gb": 1}
HOST, ZONE = "kubernetes.io/hostname", names.ZONE
POLICY = Policy("test", frozenset(["1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"]), ["GKE"], 120, 30)


def pod(name, limits, labels={}, namespace="team", annotations={}, ours=True, **spec):  # noqa: B006
    """Makes a pod as the webhook leaves it. Without `ours`, it is another scheduler's."""
    if ours and any(key[0].isdigit() for key in limits):
        spec["resourceClaims"] = [{"name": names.CLAIM_REFERENCE, "resourceClaimName": names.CLAIM_PREFIX + name}]
    if ours and "nodeName" not in spec:
        spec.setdefault("schedulingGates", [{"name": names.GATE}])
    metadata = {"namespace": namespace, "labels": labels, "annotations": annotations}
    return Pod.of(msgspec.convert(manifest(limits, name, metadata, **spec), PodManifest))


def apart(key=HOST, **labels):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": key}
    return {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def spread(key=ZONE, **labels):
    constraint = {"labelSelector": {"matchLabels": labels}, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule"}
    return {"topologySpreadConstraints": [constraint]}


def mounting(claim):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}


def machine(name, labels={}, cpus=64, **fields):  # noqa: B006
    allocatable = {"memory": 2**38, "pods": 110} | fields.pop("allocatable", {})
    return ready_node(name, labels={HOST: name} | labels, millicpus=1000 * cpus, allocatable=allocatable, **fields)


class Story:
    """Plays the API server too: reservations and NodePoolClaims are stored as soon as they are planned."""

    def __init__(self, *nodes, policy=POLICY):
        self.state, self.now, self.pods, self.nodes = State(policy), 0, {}, {}
        self.cluster = self.state.cluster
        for name in nodes:
            self.set_node(machine(name), carved(name))

    def set_node(self, node: Node, record: GpuNode | None):
        self.nodes[node.name] = node, record
        self.state.requeue(self.cluster.update_node(node.name, node, record), self.now)

    def delete_node(self, name):
        del self.nodes[name]
        self.state.requeue(self.cluster.update_node(name, None, None), self.now)

    def change_ledger(self, name, **spec):
        node, record = self.nodes[name]
        self.set_node(node, replace(record, spec=replace(record.spec, **spec)))

    def add_gpu_pool(self, name, **spec):
        self.cluster.gpu_pools[name] = GpuPool(Metadata(name), msgspec.convert(spec, GpuPoolSpec))

    def create(self, *pods):
        for each in pods:
            self.pods[each.key] = each = replace(each, created=each.created or self.now)
            self.state.update_pod(each, True, self.now)

    def change(self, name, **fields):
        self.pods[name] = replace(self.pods[name], **fields)
        self.state.update_pod(self.pods[name], True, self.now)

    def delete(self, name):
        gone = self.pods.pop(name)
        self.state.update_pod(gone, False, self.now)
        if gone.claim and gone.node in self.nodes:
            allocations = self.nodes[gone.node][1].spec.allocations
            self.change_ledger(gone.node, allocations=tuple(a for a in allocations if a.pod != gone.ref))

    def start(self, *pods):
        """Creates the pods, has them admitted, and binds each where it was assumed."""
        self.create(*pods)
        self.settle()
        for each in pods:
            self.bind(each.key)

    def bind(self, name, placement=None):
        placement = placement or self.cluster.assumed[name]
        if placement.places:
            allocations = self.nodes[placement.node][1].spec.allocations
            self.change_ledger(
                placement.node, allocations=allocations + allocations_for(self.pods[name], placement.places)
            )
        self.change(name, gates=(), node=placement.node)

    def refuse(self, name, message):
        """Plays kube-scheduler's refusal of a pod that has left the gate."""
        self.change(name, gates=(), unschedulable=message)

    def settle(self, after=0):
        """Runs cycles until one changes nothing."""
        self.now += after
        for _ in range(1000):
            if self.state.is_idle:
                return self.reasons()
            self.state.cycle(self.now)
            plan, version = self.state.last, self.cluster.version
            assert plan.failures == []
            for request in plan.provision:
                claim = request.stored or NodePoolClaim(Metadata(request.name), request.spec)
                self.cluster.pool_claims[request.name] = replace(claim, spec=request.spec)
            for name in {*self.cluster.reserved, *plan.reservations}:
                wanted = plan.reservations.get(name, ())
                if wanted != self.nodes[name][1].spec.reservations:
                    self.change_ledger(name, **reserving(wanted))
            if not (plan.admit or plan.provision) and self.cluster.version == version and plan.again_at != self.now:
                return self.reasons()
        raise AssertionError("the cycles never settle")

    def verdict(self, name):
        outcome = self.state.outcome_for(name)
        return outcome.verdict if isinstance(outcome, Admission) else outcome

    def reasons(self):
        return {name: verdict.reason for name in self.pods if (verdict := self.verdict(name))}

    def holders(self):
        return {name: self.nodes[name][1].spec.reservation.pod.name for name in self.cluster.reserved}

    def nodes_bought(self):
        return sum(claim.spec.nodes for claim in self.cluster.pool_claims.values())
