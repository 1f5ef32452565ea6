"""A stand-in for kube-scheduler. It judges nodes by its own code, and knows of resources that gresgate does not."""

import asyncio
from collections import Counter
from contextlib import suppress

import msgspec

from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod
from gresgate.extender.choice import Unfit
from tests.simulation.manifests import is_gresgates, is_live, limits, name_of, node_of, uid

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_LONGEST_UNTRIED = 300
_UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}


def why_refused(pod, node, neighbours):
    """Returns the words of the first of kube-scheduler's filters that refuses the node, or None."""
    spec, labels = pod["spec"], node["metadata"]["labels"]
    if node["spec"].get("unschedulable"):
        return "node(s) were unschedulable"
    is_ready = node["status"]["conditions"][0]["status"] == "True"
    taints = [*node["spec"].get("taints", ()), *([] if is_ready else [_UNREACHABLE])]
    tolerated = {toleration.get("key") for toleration in spec.get("tolerations", ())}
    if None not in tolerated and any(taint["key"] not in tolerated for taint in taints):
        return "node(s) had untolerated taint(s)"
    if not spec.get("nodeSelector", {}).items() <= labels.items() or not _matches_affinity(spec, labels):
        return "node(s) didn't match Pod's node affinity/selector"
    for resource, wanted in limits(pod).items():
        used = sum(limits(other).get(resource, 0) for other in neighbours)
        if not _is_ignored(resource, spec["schedulerName"]) and used + wanted > node["status"]["allocatable"].get(
            resource, 0
        ):
            return f"Insufficient {resource}"
    if any(repels(pod, other) for other in neighbours):
        return "node(s) didn't match pod anti-affinity rules"
    if any(repels(other, pod) for other in neighbours):
        return "node(s) didn't satisfy existing pods anti-affinity rules"
    return None


def _is_ignored(resource, scheduler):
    """As the chart configures the two profiles."""
    return resource.startswith(names.MIG_PREFIX) or (resource, scheduler) == (
        names.NVIDIA_GPU,
        names.WHOLE_GPU_SCHEDULER,
    )


def _matches_affinity(spec, labels):
    """The only node affinity here is the webhook's, against a label."""
    terms = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {}).get("nodeSelectorTerms", ())
    return not any(expression["key"] in labels for term in terms for expression in term["matchExpressions"])


def repels(pod, other):
    terms = pod["spec"].get("affinity", {}).get("podAntiAffinity", {}).get(REQUIRED, ())
    return pod["metadata"]["namespace"] == other["metadata"]["namespace"] and any(
        term["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items() for term in terms
    )


def _summary(refusals):
    """Counts nodes by why they were refused, as the real one's PodScheduled message does."""
    counts = ", ".join(sorted(f"{count} {why}" for why, count in Counter(refusals).items()))
    nodes = f"0/{len(refusals)} nodes are available"
    return f"{nodes}: {counts}. preemption: {nodes}: {len(refusals)} Preemption is not helpful for scheduling."


class Scheduler:
    """As the real one, it gives up on a slow bind and tries again.

    A refused pod is tried again when it changes, when a node that its own filters refused passes them, or after five
    minutes. So room that only the extender knows of wakes no pod.
    """

    def __init__(self, world):
        self._world, self._pods = world, set()
        self._assumed = {}  # the node of each pod whose bind is under way, by UID
        self._refused = {}  # the pod, the nodes that were offered, and what wakes it, by UID

    def on_change(self, plural, old, new):
        if plural == "pods" and (refused := self._refused.get(uid(new or old))):
            refused[2].set()
        if plural == "pods" and new and is_gresgates(new):
            self._notice(new)
        if plural == "nodes" or (plural == "pods" and old and is_live(old) and not (new and is_live(new))):
            self._wake_those_with_a_new_node()

    def _notice(self, pod):
        if not pod["spec"].get("schedulingGates") and uid(pod) not in self._pods:
            self._pods.add(uid(pod))
            self._world.spawn(self._schedule(pod))

    async def _schedule(self, pod):
        world = self._world
        while (pod := world.latest(pod)) and not node_of(pod):
            replica, refusals = world.rng.choice(world.replicas), self._filter(pod)
            offered = [name for name, why in refusals.items() if not why]
            if not offered:
                await self._refuse(pod, offered, list(refusals.values()))
            elif not replica.chooser.ready:
                await asyncio.sleep(1.5)
            else:
                try:
                    await self._bind(Pod.of(msgspec.convert(pod, PodManifest)), replica, offered)
                except Unfit as unfit:
                    await self._refuse(pod, offered, [why or f"gresgate: {unfit}" for why in refusals.values()])

    def _filter(self, pod):
        neighbours = {name_of(node): [] for node in self._world.api.all("nodes")}
        for other in self._world.api.all("pods"):
            name = node_of(other) if is_live(other) else self._assumed.get(uid(other))
            if name in neighbours and uid(other) != uid(pod):
                neighbours[name].append(other)
        return {
            name: why_refused(pod, self._world.api.find("nodes", name), others) for name, others in neighbours.items()
        }

    async def _bind(self, pod, replica, offered):
        node = self._assumed[pod.key] = self._world.rng.choice(replica.chooser.choose(pod, offered)).node
        _, slow = await asyncio.wait([replica.bind(pod, node)], timeout=10)
        del self._assumed[pod.key]
        self._wake_those_with_a_new_node()
        await asyncio.sleep(16.5 if slow else 1.5)  # slow, as when its replica froze and another must take over

    async def _refuse(self, pod, offered, refusals):
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        patch = {"status": {"conditions": [condition | {"message": _summary(refusals)}]}}
        self._world.write("PATCH", self._world.path_of(pod) + "/status", patch)
        self._refused[uid(pod)] = pod, offered, (woken := asyncio.Event())
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_UNTRIED):
                await woken.wait()
        del self._refused[uid(pod)]

    def _wake_those_with_a_new_node(self):
        for pod, offered, woken in self._refused.values():
            if any(not why and name not in offered for name, why in self._filter(pod).items()):
                woken.set()
