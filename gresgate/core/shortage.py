"""What is free for a slice pod, and why that is not enough. It names no other pod."""

from collections import Counter
from collections.abc import Iterable

from gresgate.core.geometry import Layout, offered
from gresgate.core.packing import pack
from gresgate.core.pod import Pod
from gresgate.core.pools.totals import free_slices
from gresgate.core.room import Room


def shortage(pod: Pod, rooms: Iterable[Room]) -> tuple[dict[str, int], str]:
    usable = [room for room in rooms if room.open_to(pod) and pod.rules.allow(room.node)]
    layouts = Counter(layout for room in usable for layout in room.gpus.values())
    free = {profile: count for profile, count in free_slices(layouts).items() if count}
    if not layouts or any(room.fit(pod) for room in usable):
        return free, ""
    if any(pack(room.gpus, pod.demand.profiles) for room in usable):
        return free, "The GPU that has room is reserved for a pod that has waited longer"
    for name in pod.demand.profiles:
        profiles = [(layout, profile) for layout in layouts if (profile := offered(layout.model, name))]
        if profiles and not any(layout.options(name) for layout, _ in profiles):
            emptiest, profile = max(profiles, key=lambda pair: free_slots(pair[0]))
            starts = " or ".join(map(str, profile.starts))
            needs = f"{name} needs {profile.size} slot(s) in a row, starting at slot {starts}"
            return free, f"{needs}; the emptiest GPU has {free_slots(emptiest)} free"
    return free, "Each slice fits somewhere, but not all on one node" if len(pod.demand.slices) > 1 else ""


def free_slots(layout: Layout) -> int:
    return layout.model.slots - layout.slots_used


def fragmentation(layouts: Counter[Layout]) -> float:
    """The share of the free slots that lie on GPUs in partial use, where the largest profile cannot have them."""
    free = sum(free_slots(layout) * gpus for layout, gpus in layouts.items())
    return sum(free_slots(layout) * gpus for layout, gpus in layouts.items() if layout.slots_used) / free if free else 0
