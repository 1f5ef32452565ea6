"""One seed's story: a while of pods and faults, a calm in which all must settle, and the end of every pod."""

import asyncio

from gresgate.core.objects.pod import PodRef
from gresgate.core.slurm.jobs import Tag
from gresgate.kube import paths
from tests.simulation import api, outside
from tests.simulation.deadlines import Deadlines
from tests.simulation.manifests import has_finished, name_of

PATIENCE_SECONDS = 1800
STRANGERS_COMMENTS = ["", str(Tag("other", PodRef("hpc", "pod-1", "uid-1")))]


class Storm:
    """What all kinds of storm share. A kind builds its cluster in `build`, and has a method for each of its events.

    A seed leaves some kinds of event out, so that the rest come thick enough to meet. `favoured` names the events to
    use, and may name `stalls`, `losses`, `lags` and `crashes` to have them at their worst, `two_leaders`, and
    `slow:FIELD` for writes of that field to stall often.
    """

    ARRIVALS: tuple[str, ...]
    FAULTS: tuple[str, ...]
    SECONDS: float  # for which it rages
    EVENTS_A_SECOND: float
    QUIET_SECONDS: float  # without a write, after which all has settled

    def __init__(self, world, room, favoured):
        self.world, self.rng, self._favoured, self._down = world, world.rng, favoured, set()
        self._deadlines = Deadlines(world, room)

    async def run(self):
        await self.world.play(self._story())
        return self.world.api.version

    def _level(self, what, *levels):
        return levels[-1] if what in self._favoured else self.rng.choice(levels)

    async def _story(self):
        self.build()
        self._start_service()
        await self._rage()
        await asyncio.sleep(api.LONGEST_STALL)  # by which time all that is down is back, too
        self.world.spawn(self._keep_deadlines())
        self.rng.choice((self._end_job, self._requeue))()  # the storm's own orphans have gone by now
        await self._until_quiet()
        self.world.promises.check_at_rest()
        await self._finish_every_pod()
        await self._until_quiet()
        self.world.promises.check_nothing_is_left()

    def _start_service(self):
        self.world.add_replica().lead()
        second = self.world.add_replica()
        if self._level("two_leaders", False, False, False, True, True):
            second.lead()

    async def _rage(self):
        world, rng, weather = self.world, self.rng, self.world.weather
        weather.stall, weather.loss, weather.lag = (self._level(x, 0, 0.01, 0.05) for x in ("stalls", "losses", "lags"))
        weather.slow_fields = tuple(word.removeprefix("slow:") for word in self._favoured if word.startswith("slow:"))
        crash_chance = self._level("crashes", 0, 0.02, 0.1)
        world.is_fatal_write = lambda: rng.random() < crash_chance
        events = [event for event in self._favoured if event in self.ARRIVALS + self.FAULTS]
        await self._play(events or [*2 * rng.sample(self.ARRIVALS, 2), "end_pod", *rng.sample(self.FAULTS, 5)])
        weather.stall = weather.loss = weather.lag = crash_chance = 0
        weather.slow_fields = ()
        world.replicas[1].follow()
        if not world.replicas[0].leads:
            world.replicas[0].lead()

    async def _play(self, events):
        while asyncio.get_running_loop().time() < self.SECONDS:
            self._let_happen(self.rng.choice(events))
            await asyncio.sleep(self.rng.expovariate(self.EVENTS_A_SECOND))

    def _let_happen(self, event):
        getattr(self, f"_{event}")()

    async def _keep_deadlines(self):
        while True:
            self._deadlines.check()
            await asyncio.sleep(1)

    async def _until_quiet(self):
        """Waits until no deadline is pending, and nothing has been written for a while."""
        world, clock = self.world, asyncio.get_running_loop().time
        give_up = clock() + PATIENCE_SECONDS
        while clock() < give_up:
            await asyncio.sleep(3)
            self._deadlines.check()  # a time limit may have ended a job this very second
            if not self._deadlines.are_pending and clock() - world.weather.written_at >= self.QUIET_SECONDS:
                return
        world.promises.hold(5, False, "the writes never stop")

    async def _finish_every_pod(self):
        """Pods that can never run stay until the last, so that all others have to get past them."""
        world = self.world
        for _ in range(PATIENCE_SECONDS // 3):
            left = [pod for pod in world.api.all("pods") if not has_finished(pod)]
            if not left:
                return
            hopeless = [pod for pod in left if _lacks_its_gang(pod) or self._is_hopeless(pod, left)]
            for pod in left:
                world.finish(pod)
                if len(hopeless) == len(left):
                    world.write("DELETE", world.path_of(pod))
            await asyncio.sleep(3)
        world.promises.hold(5, False, f"pod {name_of(left[0])} never runs: {left[0]['status']}")

    def _end_pod(self):
        if pods := [pod for pod in self.world.api.all("pods") if pod["metadata"]["namespace"] != "default"]:
            pod, grace = self.rng.choice(pods), self.rng.choice((None, 0, 30))
            if grace is None:
                self.world.finish(pod)
            else:
                self.world.write("DELETE", self.world.path_of(pod), {"gracePeriodSeconds": grace})

    def _some_job(self):
        self.world.promises.note_running_jobs()
        running = [job for job in self.world.slurm.jobs.values() if job.state == "RUNNING"]
        return self.rng.choice(running) if running else None

    def _outage_of(self, part):
        self._for_a_while(part, lambda: self.world.outages.add(part), lambda: self.world.outages.discard(part))

    def _wipe(self):
        def come_back():
            self.world.promises.note_running_jobs()
            self._lose_slurms_state()
            self.world.outages.discard("slurm")
            for _ in range(self.rng.randrange(4)):
                self._sbatch()

        self._for_a_while(
            "slurm", lambda: self.world.outages.add("slurm"), come_back, at_least=3 * outside.LONGEST_STALL
        )

    def _lose_slurms_state(self):
        self.world.slurm.wipe()

    def _crash(self):
        self.rng.choice(self.world.replicas).crash(self.rng.uniform(0, 5))

    def _swap_leaders(self):
        replica = self.rng.choice(self.world.replicas)
        (replica.follow if replica.leads and self.rng.random() < 0.3 else (lambda: replica.leads or replica.lead()))()

    def _cordon_node(self, name):
        path = f"{paths.NODES}/{name}"

        def cordon(on):
            return lambda: self.world.write("PATCH", path, {"spec": {"unschedulable": on}})

        self._for_a_while(path, cordon(True), cordon(False))

    def _drop_for_a_while(self, pool):
        write, path = self.world.write, f"{paths.GPU_POOLS}/{name_of(pool)}"
        self._for_a_while(path, lambda: write("DELETE", path), lambda: write("POST", paths.GPU_POOLS, pool))

    def _for_a_while(self, what, begin, end, at_least=0):
        def over():
            self._down.discard(what)
            end()

        if what not in self._down:
            self._down.add(what)
            begin()
            asyncio.get_running_loop().call_later(self.rng.uniform(at_least, 12), over)


def _lacks_its_gang(pod):
    return any(condition.get("reason") == "GangIncomplete" for condition in pod["status"].get("conditions", ()))
