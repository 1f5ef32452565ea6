"""Chooses the pools that would serve a pod, within what an admin allows, in the admin's order."""

import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.provision import Machine, NodeTaint, ProviderName, Provision
from gresgate.core.pools.shapes import Devices, PoolShape
from gresgate.core.pools.tpus import is_placed_by_policy, tpu_slice

# GKE acts on these when a pool's nodes bear them.
_HINTS = ("cloud.google.com/gke-tpu-ici-resiliency", "cloud.google.com/gke-location-hint")


def atomic_shapes(
    pod: Pod, width: int, provision: Provision, pods_per_node: Callable[[PoolShape], int]
) -> tuple[PoolShape, ...]:
    """Returns a pool of each machine that would hold `width` such pods. Raises Invalid, with what rules each out."""
    shapes, refusals = [], []
    for machine in provision.machines:
        if bool(machine.gpus) == bool(pod.demand.gpus):
            try:
                shapes.append(_atomic_shape(pod, width, machine, provision, pods_per_node))
            except Invalid as error:
                refusals.append(f"{machine.type or machine.accelerator} {error}")
    if not shapes:
        raise Invalid("; ".join(dict.fromkeys(refusals)))
    return tuple(shapes)


def shared_shapes(provision: Provision) -> tuple[PoolShape, ...]:
    """Returns a one-node pool of each GPU machine.

    Pods share these nodes, so no pod shapes them. Its selectors only choose among them.
    """
    return tuple(
        _shape("MIG", machine, provision, machine.spot == "Always", next(iter(machine.reservations), ""))
        for machine in provision.machines
        if machine.gpus and machine.type
    )


def why_not_carvable(shape: PoolShape, provider: ProviderName) -> str:
    """Says why such a node would never come up with MIG on, or returns an empty string."""
    if provider == "GKE" and "a100" in shape.accelerator.lower().split("-"):
        return "an A100 in a virtual machine needs a reboot to turn MIG on, and GKE gives it none"
    return ""


def _atomic_shape(
    pod: Pod, width: int, machine: Machine, provision: Provision, pods_per_node: Callable[[PoolShape], int]
) -> PoolShape:
    selector = dict(pod.rules.selector)
    spot = machine.spot == "Always" or (machine.spot == "Allowed" and selector.get(names.SPOT) == "true")
    shape = _shape("GPU" if machine.gpus else "TPU", machine, provision, spot, _reservation(selector, machine))
    if not machine.gpus:
        shape = _as_tpu_slice(shape, selector, pod.demand.tpus, width, machine)
    if provision.provider == "GKE":
        shape = _on_gke(shape, selector)
    if not shape.machine_type:
        raise Invalid("needs a machine type in the GpuPool")
    capacity = pods_per_node(shape)
    return replace(shape, nodes=math.ceil(width / capacity)) if machine.gpus else shape


def _as_tpu_slice(shape: PoolShape, selector: Mapping[str, str], chips: int, width: int, machine: Machine) -> PoolShape:
    asked = tpu_slice(selector, chips)
    if asked.accelerator != machine.accelerator:
        raise Invalid(f"is not {asked.accelerator}")
    if machine.topologies and asked.topology not in machine.topologies:
        raise Invalid(f"is allowed only as {', '.join(machine.topologies)}")
    return replace(
        shape,
        machine_type=machine.type or asked.machine_type,
        per_node=chips,
        nodes=asked.hosts if asked.hosts > 1 else width,
        topology=asked.topology,
        multi_host=asked.hosts > 1,
        placement_policy=shape.placement_policy if asked.hosts > 1 else "",
        labels=shape.labels | {key: selector[key] for key in _HINTS if key in selector},
    )


def _on_gke(shape: PoolShape, selector: Mapping[str, str]) -> PoolShape:
    """Adds what only GKE lets a pod select. Raises Invalid for a slice that GKE could not place."""
    if shape.multi_host and is_placed_by_policy(shape.accelerator) and not shape.placement_policy:
        raise Invalid(f"needs a placementPolicy for {shape.topology} in the GpuPool")
    return replace(
        shape,
        latest_driver=shape.devices == "GPU" and selector.get(names.GPU_DRIVER) == "latest",
        metadata_server=selector.get(names.METADATA_SERVER) == "true",
    )


def _reservation(selector: Mapping[str, str], machine: Machine) -> str:
    asked = "/".join(filter(None, (selector.get(names.RESERVATION_PROJECT), selector.get(names.RESERVATION))))
    if asked and asked not in machine.reservations:
        raise Invalid(f"may not use reservation {asked}")
    return asked


def _shape(devices: Devices, machine: Machine, provision: Provision, spot: bool, reservation: str) -> PoolShape:
    spot_taint = [NodeTaint(names.SPOT, "NoSchedule", "true")] if spot and provision.provider == "GKE" else []
    return PoolShape(
        devices,
        machine.type,
        machine.accelerator,
        per_node=machine.gpus,
        spot=spot,
        reservation=reservation,
        zone=machine.zone,
        labels=provision.labels | machine.labels,
        taints=tuple(sorted({*provision.taints, *spot_taint})),
        placement_policy=machine.placement_policy,
        secure_boot=provision.secure_boot,
        max_pods=machine.max_pods,
        gvnic=machine.gvnic,
        networks=machine.networks,
    )
