"""What every Slurm backend does, on every Slurm that it is tested with."""

import asyncio
import importlib.util
import shutil
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from msgspec.structs import replace

from gresgate.config import SlurmSettings
from gresgate.core.durations import UNLIMITED
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.pod import PodRef
from gresgate.core.slurm.external_nodes import ExternalNode
from gresgate.core.slurm.job_settings import JobSettings
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.core.slurm.jobs import LOAN, Gone, Phase, Tag, phase_of
from gresgate.lab.lab import Lab
from gresgate.lab.plan import LOAN_USER, SLURM_USER, TENANT_USER, Shape
from gresgate.lab.ports import is_listening
from gresgate.lab.slurm.inventory import token
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.slurm.programs import why_no_real_slurm
from gresgate.lab.slurm.sim_server import SimSlurm
from gresgate.lab.startup import lay_out
from gresgate.slurm.api import Refused, SlurmError
from gresgate.slurm.library import LibrarySlurm
from gresgate.slurm.rest import RestSlurm
from tests.support.slurm import placeholder_sleeps
from tests.support.tiers import require

NODES = Shape(mig_nodes=0, slurm_nodes=2, slurm_mig_nodes=1, slurm_static_nodes=1, shared_nodes=1, gpus=2)
REAL = replace(NODES, slurm="real")
# The shape, and the API version to insist on.
CASES = {
    "sim": (NODES, None),
    "trixie-v40": (REAL, 40),
    "trixie": (REAL, None),
    "forky": (replace(REAL, slurm_suite="forky"), None),
    "forky-external": (replace(REAL, slurm_suite="forky", slurm_external=True), None),
    "pyslurm": (REAL, None),
}
TAG = Tag("contract", PodRef("team", "pod-$(reboot);'\"", "uid-1"))
GPU = NodeResources(gres=(Gres("gpu", "h100", 2),))
NOT_HPC_0 = frozenset({"hpc-1", "hpc-mig-0", "hpc-static-0", "shared-0"})
NOT_SHARED_0 = NOT_HPC_0 ^ {"hpc-0", "shared-0"}
ONE_GPU = NodeResources(gres=(Gres("gpu", "", 1),))


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def lab(case, tmp_path_factory):
    shape, _ = CASES[case]
    if case == "pyslurm" and importlib.util.find_spec("pyslurm") is None:
        pytest.skip("pyslurm is not installed; it must be built against the lab's Slurm")
    if shape.slurm == "real":
        require("real Slurm", why_no_real_slurm())
    lab = Lab(lay_out(tmp_path_factory.mktemp("slurm"), shape))
    try:
        if shape.slurm == "real":
            lab.real_slurm.launch()
            lab.real_slurm.wait_until_ready()
        yield lab
    finally:
        lab.down()


@pytest.fixture
def stand_in(lab, case):
    return SimSlurm(lab.plan) if case == "sim" else None


@asynccontextmanager
async def serving(server, plan):
    running = asyncio.create_task(server.run())
    await until(lambda: asyncio.to_thread(is_listening, plan.ports["slurmrestd"]))
    yield
    running.cancel()
    await server.stop("slurmrestd")


def rest(lab, case, **settings):
    settings = SlurmSettings(
        url=lab.plan.slurm_url, user=SLURM_USER, **(settings or {"token_file": lab.plan.slurm_token})
    )
    version = CASES[case][1]
    return RestSlurm(settings, [version]) if version else RestSlurm(settings)


@pytest.fixture
async def slurm(lab, case, stand_in, monkeypatch):
    async with AsyncExitStack() as stack:
        if case == "sim":
            await stack.enter_async_context(serving(stand_in, lab.plan))
        if case == "pyslurm":
            monkeypatch.setenv("SLURM_CONF", lab.real_slurm.environment["SLURM_CONF"])
            monkeypatch.setenv("PATH", str(lab.real_slurm.programs), prepend=":")
            backend = await stack.enter_async_context(LibrarySlurm(SlurmSettings(backend="pyslurm")))
        else:
            backend = await stack.enter_async_context(rest(lab, case))
        yield backend
        for job_id, states in (await backend.states()).items():
            if phase_of(states) is not Phase.ENDED:
                await backend.cancel(await backend.job(job_id))
        await until(lambda: is_idle(backend))


@pytest.fixture
def spec(lab):
    return JobSpec(TAG, TENANT_USER, seat=GPU, excluded=frozenset({"shared-0"}), external=lab.plan.shape.slurm_external)


@pytest.fixture
def shared(lab, spec):
    """A job for one GPU of the node that has both kinds of GRES."""
    if spec.external:
        pytest.skip("an external node has no slurmd and no Epilog, and a static one reports no indices")
    return replace(spec, seat=ONE_GPU, excluded=NOT_SHARED_0)


@pytest.fixture
def operator(lab):
    return Operator(lab.plan)


@pytest.fixture
def site(lab, case, stand_in):
    """Does to either Slurm what a site's administrator or its hardware would."""

    async def do(action, *arguments):
        if case == "sim":
            await getattr(stand_in, action)(*arguments)
        else:
            await asyncio.to_thread(getattr(lab.real_slurm, action), *arguments)

    return do


@pytest.fixture
def fences(lab):
    folder = lab.plan.root_of("shared-0") / "run/gresgate/fence"
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    shutil.rmtree(lab.plan.root_of("shared-0"))


async def until(check):
    # slurmd can miss a cancel that overtakes the job's launch, and slurmctld repeats it only after a minute.
    async with asyncio.timeout(90):
        while not (result := await check()):
            await asyncio.sleep(0.05)
    return result


async def is_idle(slurm):
    return not any(node.busy for node in (await slurm.nodes()).values())


async def in_phase(slurm, job_id, phase):
    async def job():
        found = await slurm.job(job_id, TENANT_USER)
        return found if found.phase is phase else None

    return await until(job)


async def running(slurm, spec, **changes):
    return await in_phase(slurm, await slurm.submit(replace(spec, **changes)), Phase.RUNNING)


async def node_that(slurm, holds):
    async def node():
        found = await slurm.node("shared-0")
        return found if holds(found) else None

    return await until(node)


async def described(lab, job_id):
    return await asyncio.to_thread(Operator(lab.plan).job, job_id)


def is_trapping(lab, case, job):
    """A job is RUNNING a moment before its script is."""
    return case == "sim" or placeholder_sleeps(lab, job.id)


async def test_a_job_runs_as_the_tenant_and_keeps_its_tag_as_text(slurm, spec):
    job = await running(slurm, spec, excluded=NOT_HPC_0, settings=JobSettings(timelimit=90))
    assert (job.user, job.tag, job.nodes, job.restarts, job.preempted) == (TENANT_USER, TAG, ("hpc-0",), 0, False)
    assert job.end_time - job.start_time == 90 * 60
    assert (await slurm.states())[job.id] == ("RUNNING",)


async def test_a_job_waits_while_its_gpus_are_taken_and_runs_after_a_cancel(slurm, spec):
    first = await running(slurm, spec, excluded=NOT_HPC_0)
    second = await slurm.submit(replace(spec, excluded=NOT_HPC_0))

    async def has_a_reason():
        return (await slurm.job(second)).reason == "Resources"

    await until(has_a_reason)
    assert (await slurm.job(second)).excluded == NOT_HPC_0
    await slurm.cancel(first)
    assert (await in_phase(slurm, second, Phase.RUNNING)).nodes == ("hpc-0",)
    assert (await slurm.job(first.id)).phase is Phase.ENDED


@pytest.mark.parametrize("remaining", [frozenset(), frozenset({"hpc-mig-0"})], ids=["none", "some"])
async def test_a_pending_job_can_be_offered_more_nodes(slurm, spec, remaining):
    await running(slurm, spec, excluded=NOT_HPC_0)
    waiting = await slurm.job(await slurm.submit(replace(spec, excluded=NOT_HPC_0)))
    await slurm.exclude(waiting, remaining)
    job = await in_phase(slurm, waiting.id, Phase.RUNNING)
    assert (job.nodes, job.excluded) == (("hpc-1",), remaining)


async def test_a_gang_holds_the_same_resources_on_each_node(slurm, spec):
    job = await running(slurm, spec, nodes=2, seat=NodeResources(4, 2048, (Gres("gpu", "h100", 1),)))
    assert job.nodes == ("hpc-0", "hpc-1")


async def test_a_gang_reports_each_nodes_own_gpus(slurm, spec):
    await running(slurm, spec, seat=ONE_GPU, excluded=NOT_HPC_0)
    job = await running(slurm, spec, nodes=2, seat=ONE_GPU, excluded=NOT_HPC_0 - {"hpc-1"})
    assert job.gpus == ({} if spec.external else {"hpc-0": (1,), "hpc-1": (0,)})


async def test_only_slurm_24_through_slurmrestd_gives_a_lone_job_the_fuller_node(slurm, spec, case):
    await running(slurm, spec, seat=ONE_GPU, excluded=NOT_HPC_0 ^ {"hpc-0", "hpc-1"})
    job = await running(slurm, spec, seat=ONE_GPU, excluded=NOT_HPC_0 - {"hpc-1"})
    assert job.nodes == ("hpc-1" if case.startswith("trixie") else "hpc-0",)


async def test_a_job_reports_the_gpus_that_sbatch_jobs_have_left(slurm, shared, operator):
    foreign = await asyncio.to_thread(operator.sbatch_gpus, 1, "shared-0")
    await in_phase(slurm, foreign, Phase.RUNNING)
    job = await running(slurm, shared, seat=NodeResources(gres=(Gres("gpu", "", 1), Gres("mig", "", 3))))
    assert job.gpus == {"shared-0": (1,)}
    assert await asyncio.to_thread(operator.gpu_holders, "shared-0") == {0: foreign, 1: job.id}
    slices = await running(slurm, shared, seat=NodeResources(gres=(Gres("mig", "", 1),)))
    waiting = await slurm.job(await slurm.submit(shared))
    assert (slices.gpus, waiting.gpus) == ({}, {})


async def test_a_loan_can_have_no_time_limit_and_then_reads_as_ending_in_a_year(slurm, shared):
    tag = Tag("contract", PodRef("", LOAN, "uid-2"))
    settings = JobSettings(job_name="gresgate-loan", timelimit=UNLIMITED)
    job = await running(slurm, shared, tag=tag, user=LOAN_USER, settings=settings, seat=GPU)
    assert (job.tag.is_loan, job.user, job.gpus) == (True, LOAN_USER, {"shared-0": (0, 1)})
    assert job.end_time - job.start_time == 365 * 86400


@pytest.mark.parametrize("ending", ["cancel", pytest.param("preemption", marks=pytest.mark.long)])
async def test_a_fence_holds_a_jobs_gpus_back_until_it_is_down(slurm, shared, operator, fences, ending):
    job = await running(slurm, shared, seat=GPU)
    (fences / str(job.id)).touch()
    assert await asyncio.to_thread(operator.gpu_holders, "shared-0") == {0: job.id, 1: job.id}
    partition = "high" if ending == "preemption" else "k8s"
    following = await asyncio.to_thread(operator.sbatch_gpus, 1, "shared-0", partition=partition)
    if ending == "cancel":
        await slurm.cancel(job)
    await until(lambda: asyncio.to_thread((fences / "epilog-ran").exists))
    await running(slurm, shared, excluded=NOT_HPC_0)  # a later job has been scheduled, so the other has had its turn
    ended = await slurm.job(job.id)
    assert (ended.phase, ended.gpus, (await slurm.job(following)).phase) == (Phase.ENDED, {}, Phase.WAITING)
    assert "COMPLETING" in (await slurm.states())[job.id]
    assert await asyncio.to_thread(operator.gpu_holders, "shared-0") == {0: job.id, 1: job.id}
    (fences / str(job.id)).unlink()
    await in_phase(slurm, following, Phase.RUNNING)
    assert await asyncio.to_thread(operator.gpu_holders, "shared-0") == {0: following}


@pytest.mark.long
async def test_a_fence_that_outlasts_the_bound_drains_the_node(slurm, lab, shared, fences):
    (lab.plan.root_of("shared-0") / "fence-seconds").write_text("1\n")
    job = await running(slurm, shared)
    (fences / str(job.id)).touch()
    await slurm.cancel(job)
    assert (await node_that(slurm, lambda node: node.drained)).reason.startswith("Epilog error")
    await slurm.undrain("shared-0")


async def test_any_job_proves_the_epilog(slurm, lab, shared, operator, fences):
    await asyncio.to_thread(operator.run_trivial_job, "shared-0")
    assert (fences / "epilog-ran").stat().st_mtime >= (await slurm.node("shared-0")).slurmd_start_time > 0


@pytest.mark.long
async def test_slurmds_start_time_is_steady_until_a_reconfigure(slurm, shared, site):
    started = (await slurm.node("shared-0")).slurmd_start_time
    await until(lambda: asyncio.to_thread(lambda: time.time() > started + 2))
    assert (await slurm.nodes())["shared-0"].slurmd_start_time == started
    await site("reconfigure")
    assert (await node_that(slurm, lambda node: node.slurmd_start_time > started)).slurmd_start_time <= time.time()


@pytest.mark.long
async def test_a_reboot_requeues_the_nodes_jobs_and_moves_slurmds_start_time(slurm, shared, site):
    job, before = await running(slurm, shared), await slurm.node("shared-0")
    await site("power_off", "shared-0")
    await site("power_on", "shared-0")
    assert (await slurm.job(job.id)).restarts == 1
    assert (await slurm.node("shared-0")).slurmd_start_time > before.slurmd_start_time


@pytest.mark.parametrize(
    ("gres", "node"),
    [(Gres("mig", "", 7), "hpc-mig-0"), (Gres("gpu", "nvidia_h100_80gb_hbm3_1g.10gb", 1), "hpc-static-0")],
    ids=["carved", "static"],
)
async def test_slices_are_counted(slurm, spec, gres, node):
    jobs = [await running(slurm, spec, seat=NodeResources(gres=(gres,))) for _ in range(2)]
    assert [job.nodes for job in jobs] == [(node,)] * 2
    third = await slurm.submit(replace(spec, seat=NodeResources(gres=(gres,))))
    await running(slurm, spec)  # a later job has been scheduled, so the third has had its turn
    assert (await slurm.job(third)).phase is Phase.WAITING


@pytest.mark.parametrize(("isolation", "own_user_shares"), [("User", True), ("Node", False)])
async def test_an_isolated_job_keeps_others_off_its_node(slurm, spec, isolation, own_user_shares):
    half = replace(spec, seat=NodeResources(gres=(Gres("gpu", "h100", 1),)))
    isolated = replace(half, seat=replace(half.seat, isolation=isolation))
    await running(slurm, isolated, excluded=NOT_HPC_0)
    stranger = await slurm.submit(replace(half, user=SLURM_USER, excluded=NOT_HPC_0))
    await running(slurm, half, excluded=frozenset({"hpc-0"}))
    assert (await slurm.job(stranger)).phase is Phase.WAITING
    await slurm.cancel(await slurm.job(stranger))
    if own_user_shares:
        await running(slurm, isolated, excluded=NOT_HPC_0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"settings": JobSettings(partition="nowhere")}, "Invalid partition name"),
        ({"seat": NodeResources(gres=(Gres("gpu", "h100", 9),))}, "node configuration is not available"),
        ({"seat": NodeResources(gres=(Gres("fpga", "", 1),))}, "Invalid generic resource"),
        ({"excluded": frozenset({"nowhere"})}, "Invalid node name"),
    ],
    ids=["partition", "too-many", "gres", "node"],
)
async def test_a_refusal_is_in_slurms_words(slurm, spec, changes, words):
    with pytest.raises(Refused, match=words):
        await slurm.submit(replace(spec, **changes))


async def test_an_unknown_job_is_gone_and_an_ended_one_can_be_cancelled_again(slurm, spec):
    job = await running(slurm, spec)
    assert await slurm.job(job.id + 1000, TENANT_USER) == Gone()
    for target in (job, job, replace(job, id=job.id + 1000)):
        await slurm.cancel(target)
    assert (await slurm.job(job.id)).phase is Phase.ENDED


@pytest.mark.parametrize(("exit_code", "state"), [(0, "COMPLETED"), (137, "FAILED")])
async def test_a_job_ends_with_the_exit_code_that_it_is_told(slurm, lab, case, spec, exit_code, state):
    job = await running(slurm, spec)
    async with rest(lab, case) as client:
        if spec.external or case == "pyslurm":
            with pytest.raises(Refused):
                await client.finish(await client.job(job.id), exit_code)
            return
        await until(lambda: asyncio.to_thread(is_trapping, lab, case, job))
        await client.finish(job, exit_code)
    assert (await in_phase(slurm, job.id, Phase.ENDED)).states[0] == state
    assert (await described(lab, job.id))["exit_code"]["return_code"]["number"] == exit_code


async def test_an_ordinary_users_job_gets_its_priority(slurm, lab, spec):
    job = await running(slurm, spec, settings=JobSettings(priority=77))
    assert (await described(lab, job.id))["priority"]["number"] == 77


async def test_nodes_are_listed_drained_and_undrained(slurm, lab):
    nodes = await slurm.nodes()
    assert {name: node.gres[0] for name, node in nodes.items() if name in ("hpc-0", "hpc-mig-0")} == {
        "hpc-0": Gres("gpu", "h100", 2),
        "hpc-mig-0": Gres("mig", "", 14),
    }
    assert nodes["hpc-0"].external == lab.plan.shape.slurm_external
    await slurm.drain("hpc-0", "gresgate/contract: test")
    drained = await slurm.node("hpc-0")
    await slurm.undrain("hpc-0")
    back = await slurm.node("hpc-0")
    assert [(n.drained, n.reason) for n in (drained, back)] == [(True, "gresgate/contract: test"), (False, "")]
    assert (await asyncio.to_thread(Operator(lab.plan).node, "hpc-0"))["reason"] in ("", "none")
    with pytest.raises(SlurmError):
        await slurm.node("nowhere")


async def test_a_node_is_registered_where_slurm_can_and_refused_where_it_cannot(slurm, lab, spec):
    gres = (Gres("gpu", "", 4), Gres("mig", "", 21))
    node = ExternalNode("extra-0", "127.0.0.1", 8, 4096, gres, ("gresgate-contract",))
    if lab.plan.shape.slurm_suite != "forky":
        with pytest.raises(Refused, match="needs slurmrestd"):
            await slurm.register(node)
        return
    await slurm.register(node)
    registered = await slurm.node("extra-0")
    assert (registered.external, registered.features, node.matches(registered)) == (True, node.features, True)
    job = await running(slurm, spec, seat=NodeResources(gres=gres), external=True)
    assert (job.nodes, job.gpus, registered.slurmd_start_time) == (("extra-0",), {"extra-0": (0, 1, 2, 3)}, 0)
    await slurm.cancel(job)
    await until(lambda: is_idle(slurm))
    await slurm.unregister("extra-0")
    assert "extra-0" not in await slurm.nodes()


@pytest.mark.long
async def test_indices_are_right_where_nodes_were_registered_out_of_order(slurm, lab, spec):
    if lab.plan.shape.slurm_suite != "forky":
        pytest.skip("this Slurm registers no nodes")
    nodes, others = ("x-9", "x-10", "a-2"), frozenset(await slurm.nodes())
    for name in nodes:
        await slurm.register(ExternalNode(name, "127.0.0.1", 8, 4096, (Gres("gpu", "", 4),), ("gresgate-contract",)))
    one = replace(spec, seat=ONE_GPU, external=True)
    jobs = [await running(slurm, one, excluded=others | set(nodes) - {name}) for name in ("x-9", "x-10", "x-10")]
    jobs.append(await running(slurm, one, nodes=3, excluded=others))
    assert jobs[-1].gpus == {"x-9": (1,), "x-10": (2,), "a-2": (0,)}
    for job in jobs:
        await slurm.cancel(job)
    await until(lambda: is_idle(slurm))
    for name in nodes:
        await slurm.unregister(name)


async def test_an_expired_token_is_no_answer_until_its_file_is_replaced(slurm, lab, case, tmp_path):
    file = tmp_path / "token"
    file.write_text(token(lab.plan, seconds=-60))
    async with rest(lab, case, token_file=file) as client:
        for call in (client.states, client.nodes, lambda: client.job(1)):
            with pytest.raises(SlurmError, match="rejects the token"):
                await call()
        file.write_text(f"SLURM_JWT={token(lab.plan)}\r\n")
        assert await client.nodes()


async def test_a_key_signs_its_own_tokens(slurm, lab, case, spec):
    async with rest(lab, case, key_file=lab.plan.slurm_key) as client:
        assert (await running(client, spec)).user == TENANT_USER
