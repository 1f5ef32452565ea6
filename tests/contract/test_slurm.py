"""What every Slurm backend does, on every Slurm that it is tested with."""

import asyncio
import importlib.util
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from msgspec.structs import replace

from gresgate.config import SlurmSettings
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.pod import PodRef
from gresgate.core.slurm.external_nodes import ExternalNode
from gresgate.core.slurm.job_settings import JobSettings
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.core.slurm.jobs import Gone, Phase, Tag, phase_of
from gresgate.lab.lab import Lab
from gresgate.lab.plan import SLURM_USER, TENANT_USER, Shape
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

NODES = Shape(mig_nodes=0, slurm_nodes=2, slurm_mig_nodes=1, slurm_static_nodes=1, gpus=2)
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
NOT_HPC_0 = frozenset({"hpc-1", "hpc-mig-0", "hpc-static-0"})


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


@asynccontextmanager
async def simulated(plan):
    server = SimSlurm(plan)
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
async def slurm(lab, case, monkeypatch):
    async with AsyncExitStack() as stack:
        if case == "sim":
            await stack.enter_async_context(simulated(lab.plan))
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
    return JobSpec(TAG, TENANT_USER, seat=GPU, external=lab.plan.shape.slurm_external)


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
    assert job.nodes == ("extra-0",)
    await slurm.cancel(job)
    await until(lambda: is_idle(slurm))
    await slurm.unregister("extra-0")
    assert "extra-0" not in await slurm.nodes()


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
