"""The live page, in headless Chromium."""

import asyncio
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from gresgate.bench import fabric
from gresgate.core.reasons import Reason
from gresgate.endpoints.page import NODES_A_PAGE
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.lab.plan import Shape
from tests.support.labs import running_lab
from tests.support.tiers import require

pytestmark = pytest.mark.long

SHAPE = Shape()
MARKUP = '<img src=x onerror="document.title=1">'

expect.set_options(timeout=20_000)


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    require("the live page", "" if chromium else "chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, errors = browser.new_page(ignore_https_errors=True), []
        page.on("pageerror", errors.append)
        yield page
        browser.close()
    assert errors == []


def test_it_shows_nothing_until_it_is_given_a_token_with_the_role(lab, page):
    address, _, token = lab.page_address().partition("#token=")
    assert page.goto(address).status == 401
    field = page.get_by_label("Kubernetes token")
    field.fill(lab.api.token_for("default", "default"))
    field.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("needs the ClusterRole gresgate-debug or gresgate-viewer")
    assert "mig-0" not in page.content()
    field.fill(token)
    field.press("Enter")
    expect(page.locator(".node")).to_contain_text(["hpc-0", "mig-0"])
    expect(field).to_be_hidden()


def test_it_follows_the_cluster_and_only_reads_from_its_own_server(lab, mig, hpc, page):
    requests = []
    page.on("request", requests.append)
    page.goto(lab.page_address())
    mig.create("small", {"3g.40gb": 1})
    expect(page.locator(".slice")).to_have_text("mig/small\n3g.40gb")
    mig.create("large", {"7g.80gb": 1})
    hpc.create("simulate", {"gpu": 1})
    expect(page.locator("#waiting")).to_contain_text(mig.until_waiting("large", Reason.NO_SLICE_FREE))
    expect(page.locator("#jobs")).to_contain_text("runs on hpc-0")
    expect(page.locator("#pools")).to_contain_text("mig")
    expect(page.locator("#decisions")).to_contain_text("mig/large")
    mig.delete("small")
    expect(page.locator(".slice:not(.whole)")).to_have_text("mig/large\n7g.80gb")
    expect(page.locator("#waiting-count")).to_have_text("none")
    assert "token" not in page.url
    assert {(request.method, request.url.startswith(page.url)) for request in requests} == {("GET", True)}


def test_users_text_stays_text(lab, page):
    claim = {"apiVersion": "gresgate.io/v1alpha1", "kind": "NodePoolClaim", "metadata": {"name": "odd"}}
    lab.api.create(paths.POOL_CLAIMS, claim | {"spec": {"provider": "GKE", "namespace": MARKUP}})
    page.goto(lab.page_address())
    expect(page.locator("#claims")).to_contain_text(MARKUP)
    assert (page.locator("img").count(), page.title()) == (0, "gresgate")
    lab.api.delete(paths.named(paths.POOL_CLAIMS, "odd"))


def test_an_sbatch_jobs_name_stays_text_on_its_gpu_and_in_the_queue(lab, slurm, page):
    for _ in range(2):
        slurm.sbatch_gpus(1, name=MARKUP)
    page.goto(lab.page_address())
    expect(page.locator(".Job")).to_contain_text(MARKUP)
    expect(page.locator("#waiting")).to_contain_text(MARKUP)
    assert (page.locator("img").count(), page.title()) == (0, "gresgate")


@pytest.mark.parametrize("width", [1366, 375], ids=["laptop", "phone"])
def test_it_fits_the_screen_and_is_drilled_into_by_keyboard(lab, mig, page, width):
    mig.create("a-name-that-is-much-longer-than-a-phone-is-wide-and-has-to-go-somewhere", {"1g.10gb": 1})
    mig.create("large", {"7g.80gb": 2})
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(lab.page_address())
    expect(page.locator("#waiting")).to_contain_text("NeverFits")
    expect(page.locator(".slice")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    reached = []
    for _ in range(10):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id || document.activeElement.tagName"))
        if reached[-1] == "BUTTON":
            break
    assert (reached[:4], reached[-1]) == (["filter", "namespace", "user", "pool"], "BUTTON")
    page.keyboard.press("Enter")
    expect(page.locator(".node")).to_have_count(1)
    expect(page.get_by_role("button", name="mig")).to_be_focused()


def test_it_says_when_it_is_out_of_date(lab, page):
    page.goto(lab.page_address())
    expect(page.locator(".node")).to_have_count(2)
    lab.stop("gresgate")
    expect(page.get_by_role("status")).to_contain_text("out of date")
    lab.start("gresgate")
    expect(page.get_by_role("status")).to_be_empty()


@pytest.fixture
def large_lab(tmp_path_factory):
    async def add_nodes():
        async with Kube(lab.plan.kubeconfig) as kube:
            await fabric.for_each(fabric.node_names(1000), lambda name: fabric.add_node(kube, name))

    with running_lab(tmp_path_factory, Shape(0, 0, slurm="none")) as lab:
        lab.stop("gresgate")
        asyncio.run(add_nodes())
        lab.start("gresgate")
        yield lab


def test_a_thousand_nodes_come_in_pages_and_can_be_searched(large_lab, page):
    page.goto(large_lab.page_address())
    expect(page.locator("#nodes-count")).to_have_text("1000 node(s), page 1 of 42")
    expect(page.locator(".node")).to_have_count(NODES_A_PAGE)
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".node").first).to_contain_text(f"node-{NODES_A_PAGE:04}")
    page.get_by_label("Filter by node or pod").fill("0777")
    expect(page.locator(".node")).to_have_count(1)
    expect(page.locator(".node")).to_contain_text("node-0777")
