"""The nodes and pods of `bench scale`: all alike, or mixed as at a site."""

import random
import zlib

from gresgate.bench import fabric
from gresgate.core import names
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube

_TEAMS = [f"team-{number}" for number in range(20)]
_CLASSES = {"low": -10, "usual": 0, "high": 10}
_ZONES, _RACKS, _SHAPES, _GANG_SIZE = 4, 40, 400, 4
_SPELLINGS = ("x{0}c{1}s{2}b0n{3}", "ip-10-{0}-{1}-{2}{3}", "gpu{0}.hall-{1}{2}{3}.example")
URGENT = "urgent"


class Uniform:
    namespaces: tuple[str, ...] = ("mig",)
    finished_a_node = 0

    def __init__(self, nodes: int) -> None:
        self.labels: dict[str, dict[str, str]] = {name: {} for name in fabric.node_names(nodes)}  # by node

    async def prepare(self, kube: Kube) -> None:
        await _add_priority_class(kube, URGENT, 1000)

    def pod(self, name: str, profile: str, node: str = "") -> Json:
        """Returns a pod of this profile, which is to run on `node` if that is given."""
        pod = fabric.slice_pod(name, profile)
        pod["metadata"]["namespace"] = "mig"
        return pod


class Mixed(Uniform):
    """Hundreds of shapes in twenty namespaces, with selectors, affinities, priorities and gangs."""

    namespaces = ("mig", *_TEAMS)
    finished_a_node = 10

    def __init__(self, nodes: int) -> None:
        self._zones = [f"zone-{number}" for number in range(min(_ZONES, nodes))]
        self.labels = {
            _SPELLINGS[n % 3].format(n // 120, n // 20 % 6, n // 2 % 10, n % 2): {
                "rack": f"rack-{n % _RACKS}",
                names.ZONE: self._zones[n % _ZONES],
            }
            for n in range(nodes)
        }

    async def prepare(self, kube: Kube) -> None:
        await super().prepare(kube)
        for name, value in _CLASSES.items():
            await _add_priority_class(kube, name, value)
        for team in _TEAMS:
            await kube.send("POST", paths.NAMESPACES, {"metadata": {"name": team, "labels": {names.MANAGED: "true"}}})

    def pod(self, name: str, profile: str, node: str = "") -> Json:
        shape = zlib.crc32(name.encode()) % _SHAPES
        rng, pod = random.Random(shape), fabric.slice_pod(name, profile)
        zone = self.labels[node][names.ZONE] if node else rng.choice(self._zones)
        metadata, spec = pod["metadata"], pod["spec"]
        metadata |= {"namespace": _TEAMS[shape % len(_TEAMS)], "labels": {"app": f"app-{shape}"}}
        spec["containers"][0]["resources"]["limits"] |= {"cpu": rng.randint(1, 8), "memory": f"{rng.randint(1, 64)}Gi"}
        # None may preempt, or a full cluster would never come to rest.
        spec["priorityClassName"] = rng.choice(list(_CLASSES))
        match shape // len(_TEAMS) % 10:
            case 0 | 1 | 2:
                spec["nodeSelector"] = {names.ZONE: zone}
            case 3:
                term = _term(names.ZONE, zone, rng.choice(self._zones))
                spec["affinity"] = {
                    "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
                }
            case 4:
                liked = {"weight": 10, "preference": _term("rack", f"rack-{rng.randrange(_RACKS)}")}
                spec["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [liked]}}
            case 5:
                gang = zlib.crc32(name.encode()) // _SHAPES % 25
                metadata["labels"] |= {names.GANG: f"gang-{shape}-{gang}", names.GANG_SIZE: str(_GANG_SIZE)}
        return pod


def _term(key: str, *values: str) -> Json:
    return {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}


async def _add_priority_class(kube: Kube, name: str, value: int) -> None:
    policy = "PreemptLowerPriority" if name == URGENT else "Never"
    body = {"metadata": {"name": name}, "value": value, "preemptionPolicy": policy}
    await kube.send("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", body)
