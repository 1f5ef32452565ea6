"""Which GPUs to leave to drain, so that small pods cannot starve a large one."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice

from gresgate.core.gpu_node import Reservation
from gresgate.core.inventory import Inventory
from gresgate.core.packing import pack
from gresgate.core.pod import Pod
from gresgate.core.room import Room

_ROOMS_COMPARED = 16


def reserve(
    overdue: Iterable[Pod], rooms: Mapping[str, Room], kept: Mapping[str, Reservation]
) -> dict[str, Reservation]:
    """Among pods that compete for a node only the first reserves, which bounds the capacity that stands idle."""
    reservations = dict(kept)
    for pod in overdue:
        if any(name in rooms and _usable(pod, rooms[name]) for name in reservations):
            continue
        drains = (drain for room in rooms.values() if _usable(pod, room) for drain in _drain(pod, room))
        if closest := min(drains, default=None):
            *_, name, gpus = closest
            reservations[name] = Reservation(pod.ref, pod.priority, gpus)
    return reservations


def closest_rooms(overdue: Iterable[Pod], inventory: Inventory) -> dict[str, Room]:
    """The few with the emptiest GPUs, so that the work does not grow with the cluster."""
    rooms: dict[str, Room] = {}
    for pod in overdue:
        usable = filter(partial(_usable, pod), inventory.emptiest_first())
        rooms |= {room.node.name: room for room in islice(usable, _ROOMS_COMPARED)}
    return rooms


def _usable(pod: Pod, room: Room) -> bool:
    return room.open_to(pod) and pod.rules.allow(room.node) and room.could_ever_fit(pod)


def _drain(pod: Pod, room: Room) -> Iterator[tuple[int, bool, str, tuple[str, ...]]]:
    """The emptiest GPUs that would hold the pod. What it has reserved already wins a tie, or it would hop about."""
    current = room.record.spec.reservation
    mine = current.gpus if current and current.pod == pod.ref else ()
    by_use = sorted(room.gpus, key=lambda uuid: (room.gpus[uuid].slots_used, uuid not in mine))
    for count in range(1, len(by_use) + 1):
        if packing := pack({uuid: room.emptied[uuid] for uuid in by_use[:count]}, pod.demand.profiles):
            gpus = tuple(sorted({place.gpu for place in packing.places}))
            yield sum(room.gpus[uuid].slots_used for uuid in gpus), gpus != mine, room.node.name, gpus
            return
