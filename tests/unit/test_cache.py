"""A watch that breaks or expires. The lab's tests restart a real API server; this one makes the rarer cases."""

import asyncio
import json

import msgspec

from gresgate.cluster.cache import Cache
from gresgate.core.records import Resource
from gresgate.kube.client import Event, ListMetadata, Page
from gresgate.kube.errors import Expired, KubeError


def raw(name, version, **metadata):
    return msgspec.Raw(json.dumps({"metadata": {"name": name, "resourceVersion": str(version), **metadata}}))


class Script:
    def __init__(self, *steps):
        self.steps, self.watched_from, self.over = list(steps), [], asyncio.Event()

    async def pages(self, *_):
        version, items = self.steps.pop(0)
        yield Page(ListMetadata(str(version)), items)

    async def watch(self, _path, _query, version):
        self.watched_from.append(int(version))
        while self.steps:
            if isinstance(step := self.steps.pop(0), Exception):
                raise step
            yield step
        self.over.set()
        await asyncio.Future()


async def play(*steps):
    script, seen = Script(*steps), []
    cache = Cache.of_all(script, "/things", Resource)
    async with cache.watching(lambda latest, _old, new: seen.append((latest.key, new and new.version))):
        running = asyncio.create_task(cache.run())
        await script.over.wait()
        running.cancel()
    return seen, script.watched_from


async def test_a_broken_watch_resumes_from_the_last_event_or_bookmark():
    steps = [(1, []), Event("ADDED", raw("a", 2)), KubeError(), Event("BOOKMARK", raw("", 9)), KubeError()]
    assert await play(*steps) == ([("a", 2)], [1, 2, 9])


async def test_an_expired_watch_lists_again_and_reports_only_what_it_missed():
    first, second = [raw("same", 1), raw("changed", 2), raw("gone", 3)], [raw("same", 1), raw("changed", 5)]
    seen, watched_from = await play((3, first), Expired(), (8, second))
    assert (seen[3:], watched_from) == ([("changed", 5), ("gone", None)], [3, 8])
