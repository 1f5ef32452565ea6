"""Whether a pod may go to the scheduler, and if not, why it waits.

Messages hold no figure that changes while the reason stays, for each change is a write to every waiting pod.
"""

from collections.abc import Collection

from gresgate.core.geometry import offered
from gresgate.core.inventory import Inventory, Placement
from gresgate.core.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.room import Room

# Starts each of the extender's refusals, by which they are known again in the scheduler's condition.
REFUSAL = "gresgate: "


def decide(pod: Pod, inventory: Inventory, listed: Collection[str]) -> tuple[Verdict, Placement | None]:
    """`listed` are the profiles whose resource names our kube-scheduler is told to ignore."""
    if held := why_other_gate(pod):
        return held, None
    if pod.needs_job and not pod.granted_node:
        return Verdict(Reason.SLURM_PENDING, "Waiting for a Slurm job to run"), None
    if not pod.claim:
        return Verdict(Reason.ADMITTED, f"Slurm job {pod.job} runs on {pod.granted_node}"), None
    placement = inventory.best_anywhere(pod)
    if placement is None:
        return _why_no_room(pod, inventory), None
    if unlisted := sorted(set(pod.demand.profiles).difference(listed)):
        fix = f"an admin must add {', '.join(unlisted)} to the chart value mig.profiles"
        return Verdict(Reason.PROFILE_NOT_LISTED, f"There is room, but the scheduler would refuse: {fix}"), None
    return Verdict(Reason.ADMITTED, f"There is room for {pod.demand.spell_slices()}"), placement


def why_other_gate(pod: Pod) -> Verdict | None:
    gates = ", ".join(pod.other_gates)
    return Verdict(Reason.OTHER_GATE, f"Waiting for scheduling gate {gates}") if gates else None


def _why_no_room(pod: Pod, inventory: Inventory) -> Verdict:
    wanted = pod.demand.spell_slices()
    rooms: list[Room] = []
    for room in inventory.rooms.values():
        if not _may_use(pod, room):
            continue
        if not _obstacle(pod, room) and room.could_ever_fit(pod):
            return Verdict(Reason.NO_SLICE_FREE, f"No GPU has room for {wanted}; the pod starts when slices are freed")
        rooms.append(room)
    if not rooms:
        return _why_no_node(pod, inventory)
    blocked = [room for room in rooms if _obstacle(pod, room) and (not room.emptied or room.could_ever_fit(pod))]
    if blocked:
        room = min(blocked, key=lambda room: room.node.name)
        return Verdict(Reason.NODES_UNAVAILABLE, f"Node {room.node.name} cannot carve {wanted}: {_obstacle(pod, room)}")
    models = {model for room in rooms for model in room.record.status.models}
    if missing := sorted({name for name in pod.demand.profiles if not any(offered(m, name) for m in models)}):
        on_offer = ", ".join(sorted({profile.name for model in models for profile in model.profiles}))
        return Verdict(Reason.PROFILE_NOT_OFFERED, f"No GPU offers {', '.join(missing)}; they offer {on_offer}")
    return Verdict(Reason.NEVER_FITS, f"No node could hold {wanted} even without other pods; ask for less")


def _may_use(pod: Pod, room: Room) -> bool:
    if pod.needs_job:
        return room.node.name == pod.granted_node
    return room.record.spec.carve and not room.record.spec.in_slurm and pod.rules.allow_once_healthy(room.node)


def _obstacle(pod: Pod, room: Room) -> str:
    if room.closed:
        return room.closed
    if not room.open_to(pod):
        return "Slurm has not yet said whether it is one of its nodes"
    return "" if pod.rules.allow(room.node) else "it is cordoned or tainted"


def _why_no_node(pod: Pod, inventory: Inventory) -> Verdict:
    carved = [room for room in inventory.rooms.values() if room.record.spec.carve]
    if not carved:
        why = "No GpuPool with `mig: Dynamic` selects a node"
    elif any(room.record.spec.in_slurm and pod.rules.allow_once_healthy(room.node) for room in carved):
        why = "The carved nodes that the pod may use belong to Slurm, and this namespace is no Slurm tenant"
    else:
        why = "No carved node matches the pod's node selector, affinity and tolerations"
    return Verdict(Reason.NO_CARVING_NODE, why)
