"""An event loop on which waiting takes no time, and nothing depends on the machine."""

import asyncio
import itertools
from heapq import heappop, heappush

EPOCH = 1_800_000_000


class _Call:
    """Stands for asyncio's handles, whose bookkeeping would take a sixth of a storm's time."""

    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments, self.context = callback, arguments, context

    def cancel(self):
        self.callback = None


class _Loop(asyncio.BaseEventLoop):
    get_debug = staticmethod(bool)  # every future asks, so the answer False comes from C

    def __init__(self):
        super().__init__()
        self._now, self._timers, self._order = 0.0, [], itertools.count()

    def time(self):
        return self._now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(call := _Call(callback, arguments, context))
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        heappush(self._timers, (when, next(self._order), call := _Call(callback, arguments, context)))
        return call

    def run_in_executor(self, _executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def _run_once(self):
        """Runs until nothing is left to do at this instant, after moving the clock to the next timer if need be."""
        ready, timers = self._ready, self._timers
        if not ready and not self._stopping:
            assert timers, "every task waits, and no timer is set"
            self._now = max(self._now, timers[0][0])
        while timers and timers[0][0] <= self._now:
            ready.append(heappop(timers)[2])
        while ready and not self._stopping:
            call = ready.popleft()
            try:
                if call.callback and call.context is not None:
                    call.context.run(call.callback, *call.arguments)
                elif call.callback:
                    call.callback(*call.arguments)
            except Exception as error:
                self.call_exception_handler({"message": "a callback failed", "exception": error, "handle": call})


def run_in_virtual_time(main):
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)


def now():
    return EPOCH + asyncio.get_running_loop().time()
