"""What a pod's job asks of Slurm, what an external node offers, and which pods have no job."""

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.selectors import NodeRules, Requirement, Term
from gresgate.core.slurm.external_nodes import ExternalNode, external_node
from gresgate.core.slurm.job_settings import read_settings
from gresgate.core.slurm.job_spec import check_node_count, resources_for
from gresgate.core.slurm.jobless import OFF_SLURM, is_jobless, is_kept_off, of_another_scheduler, why_no_job
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.core.slurm.tenants import Tenant
from tests.support.records import carved, manifest, slice_pod

GPU, TWO_GPUS = Gres("gpu", "", 1), Gres("gpu", "", 2)
STATIC = Gres("gpu", "nvidia_h100_1g.10gb", 1)


def pod(limits):
    return Pod.of(msgspec.convert(manifest(limits), PodManifest))


def settings(**given):
    return read_settings({names.SETTINGS_PREFIX + key.replace("_", "-"): value for key, value in given.items()})


def resources(*pods, **given):
    tenant = Tenant(user="alice", default_memory="1Gi")
    return resources_for(pods, settings(**given), tenant, "mig", [SlurmNode("static", gres=(STATIC,))])


@pytest.mark.parametrize(
    ("pods", "given", "asked"),
    [
        ([pod({"gpu": 1, "cpu": "1500m", "memory": "2Gi"})], {}, NodeResources(2, 2048, (GPU,), "User")),
        ([pod({"gpu": 2}), pod({"gpu": 1, "cpu": 8})], {}, NodeResources(8, 1024, (TWO_GPUS,), "User")),
        ([slice_pod({"3g.40gb": 1, "1g.10gb": 1})], {}, NodeResources(1, 1024, (Gres("mig", "", 4),))),
        ([pod({"1g.10gb": 1})], {}, NodeResources(1, 1024, (STATIC,), "User")),
        ([pod({"cpu": 4})], {"cpu_per_task": "2", "exclusive": "true"}, NodeResources(4, 1024, (), "Node")),
        ([pod({"gpu": 1})], {"gres": "gpu:h100:1"}, NodeResources(1, 1024, (Gres("gpu", "h100", 1),), "User")),
    ],
)
def test_a_job_asks_on_each_node_for_what_its_largest_pod_needs(pods, given, asked):
    assert resources(*pods, **given) == asked


@pytest.mark.parametrize(
    ("gres", "saying"), [("gpu:2", "asks for 1 GPU"), ("gpu:1g.10gb:1", "other slices"), ("mig:1", "leave it out")]
)
def test_an_annotation_cannot_contradict_the_pod(gres, saying):
    with pytest.raises(Invalid, match=saying):
        resources(pod({"gpu": 1}), gres=gres)


@pytest.mark.parametrize("pods", [1, 4])
def test_a_gang_must_lie_within_the_node_counts_that_it_names(pods):
    bounds = settings(min_nodes="2", max_nodes="3")
    check_node_count(bounds, 2)
    check_node_count(bounds, 3)
    with pytest.raises(Invalid, match=f"rules out {pods} node"):
        check_node_count(bounds, pods)


@pytest.mark.parametrize(
    ("needed", "covered"),
    [
        (NodeResources(2, 100, (GPU,), "User"), True),
        (NodeResources(), True),
        (NodeResources(cpus=3), False),
        (NodeResources(mebibytes=101), False),
        (NodeResources(gres=(TWO_GPUS,)), False),
        (NodeResources(gres=(STATIC,)), False),
        (NodeResources(isolation="Node"), False),
    ],
)
def test_a_job_covers_a_pod_only_if_it_holds_as_much_of_everything(needed, covered):
    assert NodeResources(2, 100, (GPU,), "User").covers(needed) == covered


EXTERNAL = Node("a", labels={names.EXTERNAL_NODE: "true"}, address="10.0.0.1", allocatable={"cpu": 8, "memory": 2**30})


@pytest.mark.parametrize(
    ("devices", "record", "gres"),
    [
        ({"nvidia.com/gpu": 2}, None, (TWO_GPUS,)),
        ({"nvidia.com/mig-1g.10gb": 3, "nvidia.com/mig-2g.20gb": 0}, None, (Gres("gpu", "1g.10gb", 3),)),
        ({}, carved(gpus=2), (Gres("mig", "", 14),)),
    ],
)
def test_an_external_node_offers_slurm_what_the_node_has(devices, record, gres):
    node = replace(EXTERNAL, allocatable=EXTERNAL.allocatable | devices)
    assert external_node(node, record, "mig", "ours") == ExternalNode("a", "10.0.0.1", 8, 1024, gres, ("ours",))


@pytest.mark.parametrize(
    "change", [{"labels": {}}, {"address": ""}, {"labels": EXTERNAL.labels | {names.POOL_LABELS["GKE"]: "gg-pool"}}]
)
def test_a_node_is_not_registered_without_its_label_or_an_address_or_in_a_cloud_pool(change):
    assert external_node(replace(EXTERNAL, **change), None, "mig", "ours") is None


def test_an_external_node_is_registered_again_when_it_gains_devices_but_not_when_it_loses_some():
    one, two = (ExternalNode("a", "10.0.0.1", 8, 1024, (gres,), ()) for gres in (GPU, TWO_GPUS))
    assert one.matches(SlurmNode("a", gres=two.gres))
    assert not two.matches(SlurmNode("a", gres=one.gres))


@pytest.mark.parametrize(
    ("limits", "jobless"), [({"gpu": 1}, True), ({"1g.10gb": 1}, True), ({names.SHARED_GPU: 1}, True), ({}, False)]
)
def test_a_gpu_pod_of_another_scheduler_is_jobless_whatever_its_annotations_say(limits, jobless):
    forged = manifest(limits, metadata={"annotations": {names.NEEDS_JOB: "true"}})
    assert is_jobless(of_another_scheduler(msgspec.convert(forged, PodManifest))) == jobless


KEEPS_OFF, ANY_RACK = Term((OFF_SLURM,)), Term((Requirement("rack", "Exists"),))


@pytest.mark.parametrize(
    ("terms", "kept_off"),
    [((), False), ((KEEPS_OFF,), True), ((KEEPS_OFF, Term()), True), ((KEEPS_OFF, ANY_RACK), False)],
)
def test_a_pod_is_kept_off_slurms_nodes_only_if_every_term_says_so(terms, kept_off):
    assert is_kept_off(replace(pod({"gpu": 1}), rules=NodeRules(required=terms))) == kept_off


@pytest.mark.parametrize(
    ("limits", "is_tenant", "saying"),
    [
        ({"gpu": 1}, False, "is no Slurm tenant"),
        ({names.SHARED_GPU: 1}, True, "gpu.shared"),
        ({"gpu": 1}, True, "label"),
    ],
)
def test_a_pod_is_told_why_it_has_no_job(limits, is_tenant, saying):
    assert saying in why_no_job(pod(limits), is_tenant).message
