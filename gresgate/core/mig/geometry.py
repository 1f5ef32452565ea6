"""Decides where a slice should go on one GPU.

A layout is worth the slices that it could still take. Each legal placement adds the square of its size, shared among
the placements of its profile, and each slice in its way cuts that to a fraction: a blocked placement still counts for a
little, because slices leave. The best place for a new slice is the one that loses least worth.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from gresgate.core.mig.gpu_node import Model, Place, Profile
from gresgate.core.objects.profiles import can_share_a_gpu, same_profile, takes_all_media_engines

_WORTH_WHEN_BLOCKED = 0.15  # `gresgate bench pack` measures it


class Option(NamedTuple):
    loss: float
    start: int
    profile: Profile
    after: "Layout"


class Layout:
    """The slices on a GPU of some model. Equal layouts are one object, so what is worked out for one serves all."""

    def __init__(self, model: Model, masks: tuple[int, ...], scarce: tuple[str, ...]) -> None:
        self.model = model
        self._masks = masks
        self._scarce = scarce
        self._used = 0
        for mask in masks:
            self._used |= mask
        self.slots_used = min(self._used.bit_count(), model.slots)  # a whole GPU's place covers more than it has
        self._worth = sum(self._worth_of(profile) for profile in model.profiles)
        self._options: dict[str, tuple[Option, ...]] = {}
        self._successors: dict[tuple[str, int], Layout] = {}

    def options(self, name: str) -> tuple[Option, ...]:
        """Returns every legal place for a slice, best first."""
        if name not in self._options:
            if not (profile := offered(self.model, name)):
                return ()  # not remembered, for users can make up any number of names
            self._options[name] = tuple(sorted(self._places_for(profile), key=lambda o: o[:2]))
        return self._options[name]

    def plus(self, profile: str, mask: int) -> "Layout":
        if (profile, mask) not in self._successors:
            known = offered(self.model, profile)
            scarce = (known.name,) if known and self._is_scarce(known) else ()
            masks = tuple(sorted((*self._masks, mask)))
            self._successors[profile, mask] = _layout(self.model, masks, tuple(sorted(self._scarce + scarce)))
        return self._successors[profile, mask]

    def _is_scarce(self, profile: Profile) -> bool:
        """Says whether a slice of it can keep another off slots that are free."""
        rationed = profile.media or profile.limit < len(profile.starts)
        return bool(rationed) or any(takes_all_media_engines(other.name) for other in self.model.profiles)

    def _places_for(self, profile: Profile) -> Iterable[Option]:
        if not self._has_engines_for(profile):
            return
        for start in profile.starts:
            if not (mask := _mask(profile, start)) & self._used:
                after = self.plus(profile.name, mask)
                yield Option(round(self._worth - after._worth, 9), start, profile, after)

    def _has_engines_for(self, profile: Profile) -> bool:
        profiles = self.model.profiles
        media_used = sum(p.media * self._scarce.count(p.name) for p in profiles)
        media_fits = not profile.media or media_used + profile.media <= max(p.media for p in profiles)
        shares = all(can_share_a_gpu(profile.name, other) for other in self._scarce)
        return media_fits and shares and self._scarce.count(profile.name) < profile.limit

    def _worth_of(self, profile: Profile) -> float:
        if not profile.starts or profile.limit < len(profile.starts):
            return 0  # a rationed variant shares its placements with a plain profile, which counts them
        in_the_way = (sum(1 for mask in self._masks if mask & _mask(profile, start)) for start in profile.starts)
        return profile.size**2 / len(profile.starts) * sum(_WORTH_WHEN_BLOCKED**n for n in in_the_way)


def layout_of(model: Model, taken: Iterable[Place] = ()) -> Layout:
    layout = _layout(model, (), ())
    for place in taken:
        layout = layout.plus(place.profile, place.mask)
    return layout


@lru_cache(maxsize=1024)
def offered(model: Model, name: str) -> Profile | None:
    alike = (profile for profile in model.profiles if same_profile(profile.name, name))
    return min(alike, key=lambda profile: profile.name != name, default=None)


@cache  # bounded by the layouts that the hardware allows
def _layout(model: Model, masks: tuple[int, ...], scarce: tuple[str, ...]) -> Layout:
    return Layout(model, masks, scarce)


def _mask(profile: Profile, start: int) -> int:
    return ((1 << profile.size) - 1) << start
