"""Which GpuPool has a node, in whatever order things happen, and what its status says."""

from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import POOL_LABEL, Shape
from gresgate.lab.processes import output_of, wait_for
from gresgate.lab.tools import tool
from tests.support.labs import gpu_node, is_untouched, on, patch_node

SHAPE = Shape(mig_nodes=2, slurm_nodes=1)
CARVED = {"matchLabels": {POOL_LABEL: "dynamic"}}


def until_status(lab, pool, **expected):
    def status():
        found = lab.api.get(paths.named(paths.GPU_POOLS, pool)).get("status", {})
        return found if expected.items() <= found.items() else None

    return wait_for(status, f"GpuPool {pool} to report {expected}")


def test_the_status_totals_nodes_gpus_and_free_slices(lab, mig):
    mig.create("pod", {"4g.40gb": 1})
    free = until_status(lab, "mig", nodes=2, gpus=2, freeSlices=10)["free"]
    assert (free["7g.80gb"], free["3g.40gb"]) == (1, 3)
    options = (f"--kubeconfig={lab.plan.kubeconfig}", f"--cache-dir={lab.plan.home / 'kubectl-cache'}")
    assert output_of(tool("kubectl"), *options, "get", "gpupools").splitlines()[1].split()[:5] == [
        *("mig", "Dynamic", "2", "2", "10")
    ]


def test_a_pool_that_is_deleted_and_made_again_adopts_its_nodes_and_disturbs_no_pod(lab, mig):
    mig.create("pod", {"1g.10gb": 1}, **on("mig-0"))
    mig.until_ready("pod")
    lab.api.delete(paths.named(paths.GPU_POOLS, "mig"))
    wait_for(lambda: not gpu_node(lab, "mig-1") and gpu_node(lab, "mig-0")["spec"].get("leaving"), "the nodes to leave")
    lab.api.create(paths.GPU_POOLS, gpu_pool("mig", nodeSelector=CARVED, mig="Dynamic"))
    until_status(lab, "mig", nodes=2, freeSlices=13)
    assert not gpu_node(lab, "mig-0")["spec"].get("leaving")
    assert is_untouched(mig, "pod")


def test_two_pools_on_one_node_both_say_so_and_the_node_moves_only_once_it_is_empty(lab, mig):
    mig.create("pod", {"1g.10gb": 1}, **on("mig-0"))
    mig.until_ready("pod")
    lab.api.create(paths.GPU_POOLS, gpu_pool("newer", nodeSelector={"matchLabels": {"team": "a"}}, mig="Dynamic"))
    patch_node(lab, "mig-0", {"metadata": {"labels": {"team": "a"}}})
    for pool, nodes in (("mig", 2), ("newer", 0)):
        until_status(lab, pool, nodes=nodes, problem="mig and newer select the same 1 node(s), and mig has them")

    patch_node(lab, "mig-0", {"metadata": {"labels": {POOL_LABEL: None}}})
    wait_for(lambda: gpu_node(lab, "mig-0")["spec"].get("leaving"), "the node to start leaving")
    assert gpu_node(lab, "mig-0")["spec"]["pool"] == "mig"
    mig.delete("pod")
    until_status(lab, "newer", nodes=1, problem="")
    patch_node(lab, "mig-0", {"metadata": {"labels": {POOL_LABEL: "dynamic", "team": None}}})
    lab.api.delete(paths.named(paths.GPU_POOLS, "newer"))
