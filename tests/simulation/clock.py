"""An event loop on which waiting takes no time, and nothing depends on the machine."""

import asyncio
import selectors

EPOCH = 1_800_000_000


class _Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Skipping())

    def time(self):
        return self._selector.now

    def run_in_executor(self, _executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def run_in_virtual_time(main):
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)


def now():
    return EPOCH + asyncio.get_running_loop().time()
