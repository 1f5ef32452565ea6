"""A storm of teams that compete for a few carved GPUs, with preemption, moves, a disruption budget and turns."""

import asyncio
from itertools import count

from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import PlannedNode
from gresgate.lab.user import container
from tests.simulation.api import LONGEST_STALL
from tests.simulation.deadlines import Room
from tests.simulation.manifests import is_live, name_of, node_of, uid
from tests.simulation.priority_promises import PriorityPromises, controller_of, priority
from tests.simulation.storm import Storm
from tests.simulation.world import PROFILES, World

TEAMS = ("red", "green", "blue")
GUARDED, LEAST_GUARDED = {"app": "guarded"}, 2
BUDGETS = paths.namespaced("policy/v1", TEAMS[0], "poddisruptionbudgets")
GPUS_OF_THE_NODES = (1, 1, 1), (2, 1), (3,)
CALM_SECONDS, SWEEP_PODS = 90, 12


class UnreservedRoom(Room):
    """Leaves out the GPUs that drain for a waiting pod of no lower priority, whose patience may have grown long."""

    def _takes(self, node, pod):
        record = self._world.api.find("gpunodes", name_of(node)) or {"spec": {}}
        reservations = filter(None, [record["spec"].get("reservation"), *record["spec"].get("laterReservations", ())])
        holders = {reservation["pod"]["uid"] for reservation in reservations} - {uid(pod)}
        ahead = (other for other in self._pods if not node_of(other) and priority(other) >= priority(pod))
        return holders.isdisjoint(map(uid, ahead)) and super()._takes(node, pod)


class PriorityStorm(Storm):
    """Each pod has a controller, which makes it again when it is evicted."""

    ARRIVALS = ("small_pod", "small_pod", "large_pod", "urgent_pod")
    FAULTS = ("end_pod", "reboot", "kill_agent", "crash", "swap_leaders", "cordon")
    SECONDS, EVENTS_A_SECOND, QUIET_SECONDS = 40, 0.6, 30

    def __init__(self, seed, folder, favoured=()):
        super().__init__(
            World(seed, folder, promises=PriorityPromises, mig={"moveSeconds": 5}), UnreservedRoom, favoured
        )
        self._movable_chance = self._level("movable", 0, 0.5, 1)
        self._templates, self._numbers = {}, count()  # by controller

    def build(self):
        world = self.world
        for number, gpus in enumerate(self.rng.choice(GPUS_OF_THE_NODES)):
            world.add_node(PlannedNode(f"mig-{number}", "carved", False, count=gpus))
        world.write(
            "POST", paths.GPU_POOLS, gpu_pool("mig", nodeSelector={}, mig="Dynamic", preemption="LowerPriority")
        )
        world.write("POST", BUDGETS, {"metadata": {"name": "guard"}, "spec": {"selector": {"matchLabels": GUARDED}}})
        world.api.observers.append(self._play_controllers)

    async def _story(self):
        world = self.world
        self.build()
        self._start_service()
        await self._rage()
        await asyncio.sleep(3 * LONGEST_STALL)
        world.spawn(self._keep_deadlines())
        world.promises.is_calm = True
        self.SECONDS = asyncio.get_running_loop().time() + CALM_SECONDS
        await self._play([*self.ARRIVALS, "end_pod", "end_pod", "end_pod"])
        await self._until_quiet()
        world.promises.check_at_rest()
        await self._finish_every_pod()
        await self._sweep()
        await self._finish_every_pod()
        await self._until_quiet()
        world.promises.check_nothing_is_left()

    async def _sweep(self):
        """One team fills the queue, and another then asks for one slice of no larger size."""
        world, size = self.world, self.rng.choice((2, 3))
        for _ in range(SWEEP_PODS):
            self._create("red", PROFILES[size])
        await asyncio.sleep(self.rng.choice((10, 30)))  # before or after the sweep has reserved a GPU
        single, started = self._create("blue", self.rng.choice(PROFILES[2 : size + 1])), self._started()
        await asyncio.sleep(1)
        while not node_of(world.latest(single)):
            world.promises.hold(9, len(self._started() - started) <= 1, "a namespace is passed over more than once")
            reserved = [name_of(record) for record in world.api.all("gpunodes") if record["spec"].get("reservation")]
            running = [pod for pod in world.api.all("pods") if is_live(pod)]
            world.finish(self.rng.choice([pod for pod in running if node_of(pod) in reserved] or running))
            await asyncio.sleep(8)

    def _started(self):
        return {name_of(pod) for pod in self.world.api.all("pods") if node_of(pod)}

    def _is_hopeless(self, pod, others):
        return False

    def _create(self, team, profile, movable=False, guarded=False, **spec):
        controller = f"job-{next(self._numbers)}"
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": controller, "uid": controller, "controller": True}
        spec["containers"] = [container({profile: 1})]
        annotations = {names.MOVABLE: "true"} if movable else {}
        self._templates[controller] = team, spec, GUARDED if guarded else {}, owner, annotations
        return self.world.create_pod(*self._templates[controller])

    def _arrive(self, profiles, **spec):
        rng = self.rng
        if sum(not node_of(pod) for pod in self.world.api.all("pods")) < 8:
            movable, guarded = rng.random() < self._movable_chance, rng.random() < 0.5
            self._create(rng.choice(TEAMS), rng.choice(profiles), movable, guarded, **spec)

    def _small_pod(self):
        self._arrive(PROFILES[:2], priority=self.rng.choice((0, 0, 10)))

    def _large_pod(self):
        self._arrive(PROFILES[2:], priority=self.rng.choice((0, 0, 10)))

    def _urgent_pod(self):
        policy = self.rng.choice(("Never", "PreemptLowerPriority", "PreemptLowerPriority"))
        self._arrive(PROFILES, priority=self.rng.choice((10, 100)), preemptionPolicy=policy)

    def _play_controllers(self, plural, old, new, actor):
        if plural != "pods":
            return
        if actor == "eviction" and "deletionTimestamp" not in old["metadata"]:
            self.world.create_pod(*self._templates[controller_of(old)])
        elif new is None and not node_of(old):
            self.world.promises.excuse(controller_of(old))
        pods = (pod for pod in self.world.api.all("pods") if pod["metadata"]["namespace"] == TEAMS[0])
        guarded = (pod for pod in pods if pod["metadata"]["labels"] == GUARDED)
        running = sum(p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"] for p in guarded)
        status = {"disruptionsAllowed": max(0, running - LEAST_GUARDED)}
        self.world.write("PATCH", f"{BUDGETS}/guard/status", {"status": status})

    def _reboot(self):
        machine = self.rng.choice(list(self.world.machines.values()))
        self._for_a_while(machine.name, lambda: machine.crash(self.rng.random() < 0.5), machine.boot)

    def _kill_agent(self):
        machine = self.world.machines["mig-0"]
        self._for_a_while("agent", machine.stop_agent, machine.start_agent)

    def _cordon(self):
        self._cordon_node(self.rng.choice(list(self.world.machines)))
