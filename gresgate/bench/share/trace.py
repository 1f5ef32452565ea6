"""The requests that are replayed, and the trace that is made up when a site brings none."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

from gresgate.core.mig.geometry import offered
from gresgate.core.objects.profiles import parse_profile
from gresgate.lab.played.models import MODELS

MODEL = MODELS["h100-80gb"].model
SBATCH = "sbatch"

_DAY, _DAYS = 86400, 14
_MEAN_GPUS_ASKED = 0.7 * 7 * 8  # of the seven nodes that are replayed by default
_MEAN_SECONDS, _SPREAD = 3 * 3600, 1.5
_TENANTS = ("team-0", "team-1", "team-2")
_GPU_COUNTS = {1: 85, 2: 8, 4: 5, 8: 2}
_PROFILES = {"1g.10gb": 40, "2g.20gb": 30, "3g.40gb": 30}
_SLICE_PODS, _WHOLE_GPU_PODS = 0.25, 0.35  # the rest are sbatch jobs


class Request(NamedTuple):
    """Asks for whole GPUs or for slices. If it has both, the GPUs stand in for the slices."""

    arrival: float
    seconds: float
    gpus: int = 0  # on each of its nodes
    slices: tuple[str, ...] = ()
    source: str = SBATCH  # or the tenant whose pod it is
    nodes: int = 1

    @property
    def size(self) -> float:
        """How many GPUs it fills."""
        profiles = filter(None, (offered(MODEL, name) for name in self.slices))
        return self.gpus * self.nodes + sum(profile.size for profile in profiles) / MODEL.slots


class Trace(NamedTuple):
    requests: list[Request]
    skipped: Mapping[str, int] = {}  # the rows that ask for nothing, by cause


def on_model(profile: str) -> str:
    """Returns the profile that stands for one of any GPU: its own, or else the first with as much compute."""
    if same := offered(MODEL, profile):
        return same.name
    return with_compute(parse_profile(profile).compute) or profile


def with_compute(units: int) -> str | None:
    return next((p.name for p in MODEL.profiles if parse_profile(p.name).compute == units), None)


def generate(seed: int) -> Trace:
    """Makes up two weeks of requests. Noon has three times as many as midnight, and durations are log-normal."""
    dice, requests, now = random.Random(seed), [], 0.0
    whole = sum(count * weight for count, weight in _GPU_COUNTS.items()) / 100
    sliced = sum(Request(0, 0, slices=(name,)).size * weight for name, weight in _PROFILES.items()) / 100
    mean_rate = _MEAN_GPUS_ASKED / _MEAN_SECONDS / (_SLICE_PODS * sliced + (1 - _SLICE_PODS) * whole)
    while (now := now + dice.expovariate(1.5 * mean_rate)) < _DAYS * _DAY:
        if dice.uniform(0, 1.5) < 1 - math.cos(math.tau * now / _DAY) / 2:
            requests.append(_request(dice, round(now)))
    return Trace(requests)


def _request(dice: random.Random, arrival: int) -> Request:
    seconds = math.ceil(_MEAN_SECONDS * dice.lognormvariate(-(_SPREAD**2) / 2, _SPREAD))
    kind, tenant = dice.random(), dice.choice(_TENANTS)
    if kind < _SLICE_PODS:
        return Request(arrival, seconds, 0, tuple(dice.choices([*_PROFILES], [*_PROFILES.values()])), tenant)
    [gpus] = dice.choices([*_GPU_COUNTS], [*_GPU_COUNTS.values()])
    return Request(arrival, seconds, gpus, (), tenant if kind < _SLICE_PODS + _WHOLE_GPU_PODS else SBATCH)
