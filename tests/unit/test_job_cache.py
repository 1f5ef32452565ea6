"""What the poll of Slurm reads, and how soon, in virtual time."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gresgate.cluster.cache import Index
from gresgate.cluster.job_cache import JobCache
from gresgate.core.objects.pod import JobMembership, Pod, PodRef
from gresgate.core.slurm.jobs import Gone, Job, Phase, Tag
from gresgate.slurm.api import SlurmError
from tests.simulation.clock import now, run_in_virtual_time

POLL = 0.5


class Site:
    """A Slurm that counts its reads, and the pods whose jobs it has."""

    def __init__(self):
        self.jobs, self.pods, self.reads, self.failing, self.down = {}, [], [], set(), False
        self.pods_of_job = Index(lambda pod: pod.job_in_use)

    def add(self, count, state, **pod_fields):
        """Jobs of pods with these fields, or of strangers if there are none."""
        ids = range(len(self.jobs) + 1, len(self.jobs) + count + 1)
        for job_id in ids:
            ref = PodRef("team", f"pod-{job_id}", f"uid-{job_id}")
            self.jobs[job_id] = Job(job_id, (state,), "alice", Tag("prod", ref) if pod_fields else None, submit_time=1)
            if pod_fields:
                self.pods.append(
                    Pod(ref, needs_job=True, job=job_id, ticket=JobMembership(ref.uid, "alice"), **pod_fields)
                )
                self.pods_of_job.update(None, self.pods[-1])
        return ids

    def change(self, job_id, **fields):
        self.jobs[job_id] = replace(self.jobs[job_id], **fields)

    async def states(self):
        if self.down:
            raise SlurmError("down")
        return {job.id: job.states for job in self.jobs.values()}

    async def job(self, job_id, user=None):
        self.reads.append(job_id)
        await asyncio.sleep(0.004)
        if job_id in self.failing:
            self.failing.remove(job_id)
            raise SlurmError("timed out")
        return self.jobs.get(job_id, Gone())

    @asynccontextmanager
    async def polled(self, poll=POLL):
        cache = JobCache(self, SimpleNamespace(now=now, pods=self.pods, pods_of_job=self.pods_of_job), "prod", poll)
        polling = asyncio.create_task(cache.run())
        await asyncio.sleep(10)
        self.reads.clear()
        yield cache
        polling.cancel()

    async def outage(self):
        self.down = True
        await asyncio.sleep(2)
        self.down = False


def in_virtual_time(test):
    return lambda site: run_in_virtual_time(test(site))


@pytest.fixture
def site():
    return Site()


@in_virtual_time
async def test_finished_pods_and_strangers_jobs_cost_no_reads_at_rest_or_after_a_failed_read(site):
    site.add(2000, "COMPLETED", node="n", finished=True)
    site.add(300, "RUNNING")
    (live,) = site.add(1, "RUNNING", node="n")
    async with site.polled():
        site.failing.add(live)
        await asyncio.sleep(10)
    assert (set(site.reads), site.failing) == ({live}, set())


@in_virtual_time
async def test_after_an_outage_one_read_shows_that_the_strangers_jobs_are_the_same(site):
    strangers = site.add(300, "RUNNING")
    async with site.polled() as cache:
        await site.outage()
        await asyncio.sleep(10)
        assert (site.reads, cache.unended()) == ([strangers[-1]], [])


@in_virtual_time
async def test_a_strangers_id_that_is_ours_after_slurm_lost_its_state_is_found(site):
    strangers = site.add(3, "RUNNING")
    async with site.polled() as cache:
        await site.outage()
        for job_id in strangers:
            site.change(job_id, submit_time=2)
        site.change(1, tag=Tag("prod", PodRef("team", "pod", "uid")), tag_is_command=True)
        await asyncio.sleep(2)
        assert cache.unended() == [site.jobs[1]]


@in_virtual_time
async def test_after_an_outage_a_bound_pods_ended_job_is_read_first(site):
    site.add(1000, "PENDING", node="")
    orphaned = site.add(500, "RUNNING", node="n")[250]
    async with site.polled():
        await site.outage()
        site.change(orphaned, states=("CANCELLED",))
        site.reads.clear()
        await asyncio.sleep(2 * POLL)
    assert site.reads[0] == orphaned
    assert {site.jobs[job_id].states for job_id in site.reads[1:200]} == {("RUNNING",)}


@in_virtual_time
async def test_every_grace_time_preemption_among_a_thousand_pods_is_seen_in_six_seconds(site):
    site.add(500, "PENDING", node="")
    running = site.add(1000, "RUNNING", node="n")
    async with site.polled() as cache:
        for job_id in running:
            site.change(job_id, preempted=True)
        await asyncio.sleep(6)
        assert {cache.view(job_id).phase for job_id in running} == {Phase.ENDED}


@in_virtual_time
async def test_jobs_that_cannot_be_preempted_are_read_ten_a_poll(site):
    site.add(1, "PENDING")
    for job_id in site.add(1000, "RUNNING", node="n"):
        site.change(job_id, preemptible=False)
    async with site.polled():
        await asyncio.sleep(10 * POLL)
    assert 0 < len(site.reads) <= 110


@pytest.mark.parametrize("poll", [0.14, 0.2, 0.25, 0.5, 2])
def test_a_faster_poll_makes_no_more_calls_at_rest_and_still_reads_running_and_waiting_jobs(site, poll):
    waiting, running = site.add(200, "PENDING", node=""), site.add(200, "RUNNING", node="n")
    for job_id in running:
        site.change(job_id, preemptible=False)

    async def rest():
        async with site.polled(poll):
            await asyncio.sleep(100 * poll)

    run_in_virtual_time(rest())
    assert (100 + len(site.reads)) / (100 * poll) <= 22.2  # a poll may straddle the end
    assert min(len(set(jobs).intersection(site.reads)) for jobs in (waiting, running)) >= 99
