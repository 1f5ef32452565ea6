"""A watch that breaks or expires. The lab's tests restart a real API server; this one makes the rarer cases."""

import asyncio
import json
from itertools import pairwise

import msgspec
import pytest

from gresgate.cluster.cache import Cache
from gresgate.core.objects.records import Resource
from gresgate.kube.client import Event, ListMetadata, Page
from gresgate.kube.errors import Expired, KubeError, Throttled
from tests.simulation.clock import run_in_virtual_time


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


def test_a_broken_watch_resumes_from_the_last_event_or_bookmark():
    steps = [(1, []), Event("ADDED", raw("a", 2)), KubeError(), Event("BOOKMARK", raw("", 9)), KubeError()]
    assert run_in_virtual_time(play(*steps)) == ([("a", 2)], [1, 2, 9])


def test_an_expired_watch_lists_again_and_reports_only_what_it_missed():
    first, second = [raw("same", 1), raw("changed", 2), raw("gone", 3)], [raw("same", 1), raw("changed", 5)]
    seen, watched_from = run_in_virtual_time(play((3, first), Expired(), (8, second)))
    assert (seen[3:], watched_from) == ([("changed", 5), ("gone", None)], [3, 8])


class Scripts:
    """Plays one script for each query."""

    def __init__(self, **scripts):
        self.scripts = scripts
        self.cache = Cache(self, "/things", Resource, lambda thing: thing, *({"part": part} for part in scripts))

    def pages(self, path, query, may_lag):
        return self.scripts[query["part"]].pages()

    def watch(self, path, query, version):
        return self.scripts[query["part"]].watch(path, query, version)

    async def play(self):
        running = asyncio.create_task(self.cache.run())
        for script in self.scripts.values():
            await script.over.wait()
        running.cancel()
        return sorted(thing.key for thing in self.cache)


def test_a_query_that_is_listed_again_drops_only_its_own_records():
    steady = Script((1, [raw("listed", 1)]), Event("ADDED", raw("watched", 5)))
    expiring = Script((2, [raw("gone", 2)]), Event("ADDED", raw("also-gone", 3)), Expired(), (8, [raw("new", 7)]))
    assert run_in_virtual_time(Scripts(steady=steady, expiring=expiring).play()) == ["listed", "new", "watched"]
    assert (steady.watched_from, expiring.watched_from) == ([1], [2, 8])


def test_a_cache_is_synced_only_once_every_query_is_listed():
    server = Scripts(first=Script((1, [raw("a", 1)])), second=Paged(1, KubeError()))
    with pytest.raises(KubeError):
        run_in_virtual_time(server.cache.fill())
    assert (len(list(server.cache)), server.cache.synced.is_set()) == (1, False)


class Failing:
    """Each watch lasts so many seconds, and then ends with an error or without one."""

    def __init__(self, watches):
        self.watches, self.times, self.over = list(watches), [], asyncio.Event()

    async def pages(self, *_):
        yield Page(ListMetadata("1"), [])

    async def watch(self, *_):
        self.times.append(asyncio.get_running_loop().time())
        if not self.watches:
            self.over.set()
            await asyncio.Future()
        seconds, error = self.watches.pop(0)
        await asyncio.sleep(seconds)
        if error:
            raise error
        yield Event("BOOKMARK", raw("", 1))


def pauses(watches, uptime=0):
    async def watch():
        await asyncio.sleep(uptime)
        running = asyncio.create_task(Cache.of_all(server, "/things", Resource).run())
        await server.over.wait()
        running.cancel()

    server = Failing(watches)
    run_in_virtual_time(watch())
    return [b - a - seconds for (a, b), (seconds, _) in zip(pairwise(server.times), watches, strict=True)]


@pytest.mark.parametrize("ending", [KubeError(), Expired(), None])
def test_watches_that_keep_ending_are_tried_ever_more_rarely_up_to_a_bound(ending):
    for pause, least in zip(pauses([(0, ending)] * 8), (0.5, 1, 2, 4, 8, 10, 10, 10), strict=True):
        assert least <= pause <= 2 * least


def test_a_watch_that_ran_its_time_is_renewed_at_once_and_the_next_failure_is_retried_soon():
    *_, renewal, retry = pauses([(0, KubeError())] * 6 + [(60, None), (1, KubeError())])
    assert (renewal, retry <= 1) == (pytest.approx(0), True)


def test_agents_that_lose_the_api_server_together_do_not_come_back_together():
    outage = [(0, KubeError())]
    assert len({round(pauses(outage, uptime)[0], 6) for uptime in range(20)}) == 20
    assert pauses(outage) == pauses(outage)


def test_a_throttled_watch_waits_as_long_as_it_was_told():
    assert 25 <= pauses([(0, Throttled("busy", 25))])[0] <= 26


class Paged:
    """Serves a list of 60 objects a page, and notes how many the cache had when each page was asked for."""

    def __init__(self, count, failure=None):
        self.count, self.failure, self.asked_at = count, failure, []
        self.cache = Cache.of_all(self, "/things", Resource)

    async def pages(self, *_):
        for number in range(self.count):
            self.asked_at.append(len(list(self.cache)))
            is_last = number == self.count - 1
            if is_last and self.failure:
                raise self.failure
            yield Page(
                ListMetadata("7", next_page="" if is_last else "more"), [raw(f"{number}-{n}", 1) for n in range(60)]
            )


def test_the_next_page_is_asked_for_while_one_is_taken_in():
    server = Paged(3)
    run_in_virtual_time(server.cache.fill())
    assert len(list(server.cache)) == 180
    assert [known // 60 for known in server.asked_at] == [0, 0, 1]


def test_a_list_whose_later_page_fails_does_not_count_as_synced():
    server = Paged(3, Expired())
    with pytest.raises(Expired):
        run_in_virtual_time(server.cache.fill())
    assert not server.cache.synced.is_set()


def test_only_the_first_list_may_lag_so_that_the_cache_never_goes_back_in_time():
    class Noting(Script):
        async def pages(self, _path, _query, may_lag):
            lags.append(may_lag)
            async for page in super().pages():
                yield page

    async def follow():
        script = Noting((1, []), Expired(), (2, []))
        running = asyncio.create_task(Cache.of_all(script, "/things", Resource).run())
        await script.over.wait()
        running.cancel()

    lags = []
    run_in_virtual_time(follow())
    assert lags == [True, False]


def test_a_listener_that_catches_up_hears_of_the_changes_made_meanwhile():
    names = [f"thing-{number}" for number in range(100)]
    first = [raw(name, 1) for name in names]
    second = [raw(names[0], 2), raw(names[-2], 3), raw("new", 4)]
    cache, told, calls = Cache.of_all(Script((1, first), (4, second)), "/things", Resource), {}, []

    def listener(latest, old, new):
        calls.append((told.pop(latest.key, None), old))
        told.update({latest.key: new} if new else {})

    async def catch_up():
        await cache.fill()
        changing = asyncio.create_task(cache.fill())
        async with cache.watching(listener):
            assert changing.done()

    run_in_virtual_time(catch_up())
    assert {key: thing.version for key, thing in told.items()} == {names[0]: 2, names[-2]: 3, "new": 4}
    assert all(last_told == old for last_told, old in calls)
