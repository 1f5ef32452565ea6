"""What preemption and moves promise, checked against what is really so."""

import re

from gresgate.core import names
from tests.simulation.clock import now
from tests.simulation.manifests import name_of, node_of
from tests.simulation.promises import Promises

START_SECONDS = 30  # a victim stops within three, and the scheduler may take its time over a bind or two


def priority(pod):
    return pod["spec"].get("priority", 0)


def controller_of(pod):
    return pod["metadata"]["ownerReferences"][0]["uid"]


class PriorityPromises(Promises):
    """Under faults an eviction must have a cause. In a calm it must also serve a start, and soon."""

    def __init__(self, world):
        super().__init__(world)
        self.is_calm = False
        self._pods = {}  # every pod that there has been, by name
        self._evicted = {}  # by name: the pod, and whether that was in a calm
        self._owed = {}  # by controller: the pod that was evicted so that one of its pods starts, and when

    def on_change(self, plural, old, new, actor):
        super().on_change(plural, old, new, actor)
        if plural == "events" and new and new["reason"] in ("Preempted", "Moved"):
            self._check_cause(new["involvedObject"]["name"], new["reason"], new["message"])
        if plural != "pods":
            return
        self._pods[name_of(new or old)] = new or old
        if actor == "eviction":
            self.hold(9, node_of(old), "a pod that held nothing was evicted")
            self._evicted[name_of(old)] = old, self.is_calm
        elif new and old and node_of(new) and not node_of(old):
            self._owed.pop(controller_of(new), None)
            self._excuse_those_below(priority(new))

    def excuse(self, controller):
        """Takes in that the controller's user no longer wants a pod."""
        self._owed.pop(controller, None)

    def on_tick(self):
        super().on_tick()
        for victim, since, _ in self._owed.values():
            self.hold(9, now() - since <= START_SECONDS, f"the eviction of {victim} serves no start")

    def _may_be_deleted(self, pod, reason):
        return False

    def _check_cause(self, name, reason, message):
        if name not in self._evicted:  # the eviction changed nothing, which is so if its user was quicker
            self.hold(9, "deletionTimestamp" in self._pods[name]["metadata"], f"{name} is told of no real eviction")
        victim, is_calm = self._evicted.get(name, (self._pods[name], self.is_calm))
        served = self._pods[re.search(r"pod \w+/([\w-]+)", message)[1]]
        if reason == "Moved":
            self.hold(9, names.MOVABLE in victim["metadata"]["annotations"], f"{name} was moved, and is not movable")
        else:
            self.hold(9, priority(victim) < priority(served), f"{name} was preempted by no higher pod")
            self.hold(9, served["spec"].get("preemptionPolicy") != "Never", f"{name} was preempted against the policy")
        owed = [served, victim] if reason == "Moved" else [served]
        for pod in owed if is_calm else ():
            if self._waits(controller_of(pod)):
                self._owed.setdefault(controller_of(pod), (name, now(), priority(pod)))

    def _waits(self, controller):
        pods = (pod for pod in self._world.api.all("pods") if controller_of(pod) == controller)
        return any(not node_of(pod) for pod in pods)

    def _excuse_those_below(self, level):
        """A pod of higher priority may take the room that was made."""
        self._owed = {controller: debt for controller, debt in self._owed.items() if debt[2] >= level}
