"""What the nodes of a cloud pool will be like, learned from those that it has had."""

from collections.abc import Mapping
from functools import cached_property

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import Gpu, GpuNode, GpuNodeSpec, GpuNodeStatus, GpuState, Model
from gresgate.core.objects.node import Node
from gresgate.core.objects.records import Metadata
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.pools.prospects import prospect
from gresgate.core.pools.provision import MachineSize, ProviderName
from gresgate.core.pools.shapes import PoolShape
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.node_info import NodeInfo, Requests

_BOOT = "first"
_TEMPLATE = "/template"  # no real node has a slash in its name

Learned = tuple[dict[str, Model], dict[str, MachineSize]]  # by PoolShape.machine


class Machines:
    """Makes templates of nodes to come. It looks at the inventory once, when it is first asked."""

    def __init__(self, cluster: Inventory, default_zones: Mapping[str, str] = {}) -> None:
        self._cluster = cluster
        self._default_zones = default_zones

    @cached_property
    def learned(self) -> Learned:
        models: dict[str, Model] = {}
        sizes: dict[str, MachineSize] = {}
        for _, pool in sorted(self._cluster.gpu_pools.items()):
            pool_models, pool_sizes = learned_by(pool, self._cluster)
            models, sizes = models | pool_models, sizes | pool_sizes
        return models, sizes

    def template(self, name: str, pool: GpuPool, provider: ProviderName, shape: PoolShape) -> tuple[Node, GpuNode]:
        """Returns a node of the cloud pool `name`. Until a GPU of its kind has reported its geometry, it has none."""
        models, sizes = self.learned
        size = sizes.get(shape.machine) or _declared_size(pool, shape)
        node = prospect(replace(shape, zone=shape.zone or self._default_zones.get(provider, "")), provider)
        devices = {"TPU": names.TPU, "GPU": names.WHOLE_GPUS[0]}.get(shape.devices)
        allocatable = ({devices: shape.per_node} if devices else {}) | ({"memory": size.memory} if size.memory else {})
        allocatable |= {"pods": shape.max_pods} if shape.max_pods else {}
        own_name = name + _TEMPLATE
        labels = {names.HOSTNAME: own_name, names.POOL_LABELS.get(provider, names.POOL): name} | node.labels
        node = replace(
            node, name=own_name, labels=labels, boot_id=_BOOT, allocatable=allocatable, millicpus=size.millicpus
        )
        model = models.get(shape.machine) if shape.devices == "MIG" else None
        gpus = tuple(Gpu(str(n), n, model.name, GpuState.READY) for n in range(shape.per_node)) if model else ()
        status = GpuNodeStatus(_BOOT, models=(model,) if model else (), gpus=gpus)
        return node, GpuNode(Metadata(own_name), GpuNodeSpec(pool.key, shape.devices == "MIG", in_slurm=False), status)


def is_template(node: str) -> bool:
    return node.endswith(_TEMPLATE)


def left_to_autoscaler(pool: GpuPool) -> Verdict | None:
    """Admits a pod that has no node yet, if the GpuPool has no provider: the autoscaler sees only ungated pods."""
    provision = pool.spec.provision
    if provision and provision.provider == "None" and not provision.paused:
        return Verdict(Reason.ADMITTED, f"GpuPool {pool.key} leaves it to the cluster's autoscaler")
    return None


def learned_by(pool: GpuPool, cluster: Inventory) -> Learned:
    """Returns the geometry and the size of each kind of machine: what the pool's nodes report, or once did."""
    models, sizes = (dict(pool.status.machines), dict(pool.status.sizes or {})) if pool.status else ({}, {})
    for name, claim in sorted(cluster.pool_claims.items()) if pool.spec.provision else ():
        if claim.spec.gpu_pool == pool.key and claim.status.launched and name in cluster.nodes_of_pool:
            node, machine = cluster.nodes[min(cluster.nodes_of_pool[name])], claim.status.launched.machine
            if node.node.ready and node.node.millicpus:
                sizes[machine] = _size_of(node)
            for model in node.record.status.models if claim.shared else ():
                if model.profiles:
                    models.setdefault(machine, model)
    return models, sizes


def _size_of(node: NodeInfo) -> MachineSize:
    daemons = Requests.of(pod for pod in node.pods.values() if pod.controller and pod.controller.kind == "DaemonSet")
    cpu, memory = node.node.millicpus, node.node.allocatable.get("memory")
    return MachineSize(cpu and cpu - daemons.millicpus, memory and memory - daemons.memory)


def _declared_size(pool: GpuPool, shape: PoolShape) -> MachineSize:
    machines = pool.spec.provision.machines if pool.spec.provision else ()
    alike = (m for m in machines if m.accelerator == shape.accelerator and m.type in ("", shape.machine_type))
    return next((machine.size for machine in alike), MachineSize())
