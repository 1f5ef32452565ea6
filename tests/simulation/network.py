"""What happens to a request on its way. Once sent it arrives, even if its sender has died meanwhile."""

import asyncio
import random
from dataclasses import dataclass, field


@dataclass
class Weather:
    """Chances, for each request or watch event."""

    rng: random.Random = field(default_factory=random.Random)
    stall: float = 0
    loss: float = 0
    lag: float = 0
    slow_fields: tuple[str, ...] = ()  # every other write that names one stalls
    pods_have_lagged: bool = False
    written_at: float = 0  # when a write was last sent, whether or not it changed anything

    def happens(self, chance):
        return chance > 0 and self.rng.random() < chance


class Link:
    """`longest` is the longest stall. `after_write` hears of each write that has taken effect."""

    def __init__(self, weather, lost, longest, after_write=lambda: None):
        self._weather, self._lost, self._longest, self._after_write = weather, lost, longest, after_write

    def carry(self, request, writes, stall_prone=False):
        weather, loop = self._weather, asyncio.get_running_loop()
        reply = loop.create_future()
        if writes:
            weather.written_at = loop.time()

        def delay(factor=1):
            if weather.happens(weather.stall * factor):
                return weather.rng.uniform(0, self._longest)
            return weather.rng.uniform(0.001, 0.02)

        def answer(settle, outcome):
            if not reply.done():
                settle(outcome)

        def arrive():
            try:
                outcome = (reply.set_result, request())
                if writes:
                    self._after_write()
            except type(self._lost) as refusal:
                outcome = (reply.set_exception, refusal)
            if weather.happens(weather.loss):
                outcome = (reply.set_exception, type(self._lost)(*self._lost.args))
            loop.call_later(delay(), answer, *outcome)

        loop.call_later(delay(8 if stall_prone else 1), arrive)
        return reply
