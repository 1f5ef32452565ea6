"""Each folder holds what one format version stored, with every field in use. A sample is never edited."""

import json
from pathlib import Path

import msgspec
import pytest
import yaml

from gresgate.agent.holdings import Holdings
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.pools.shapes import has_drifted
from gresgate.core.pools.workloads import pool_name
from gresgate.core.slurm.jobs import Job, Tag
from gresgate.kube import paths
from gresgate.lab.plan import Shape
from tests.support.labs import running_lab

KINDS = {
    "GpuNode": (GpuNode, paths.GPU_NODES),
    "GpuPool": (GpuPool, paths.GPU_POOLS),
    "NodePoolClaim": (NodePoolClaim, paths.POOL_CLAIMS),
}


@pytest.fixture(params=range(1, names.FORMAT + 1))
def samples(request):
    return Path(__file__).parent / str(request.param)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with running_lab(tmp_path_factory, Shape(0, 0, slurm="none")) as lab:
        lab.stop("gresgate")
        yield lab.api


def resources(samples):
    return {resource["kind"]: resource for resource in yaml.safe_load_all((samples / "resources.yaml").read_text())}


def as_json(record):
    return json.loads(msgspec.json.encode(record))


def pod_in(samples):
    manifest = yaml.safe_load((samples / "pod.yaml").read_text())
    return manifest, Pod.of(msgspec.convert(manifest, PodManifest))


@pytest.mark.parametrize("kind", KINDS)
def test_a_resource_passes_todays_schema_and_is_read_whole(samples, api, kind):
    stored, (record, collection) = resources(samples)[kind], KINDS[kind]
    path = paths.named(collection, api.create(collection, stored, fieldValidation="Strict")["metadata"]["name"])
    read = as_json(msgspec.convert(api.patch(f"{path}/status", {"status": stored["status"]}), record))
    api.delete(path)
    assert (read["spec"], read["status"]) == (stored["spec"], stored["status"])


def test_a_pods_labels_and_annotations_are_read_whole(samples):
    manifest, pod = pod_in(samples)
    notes = manifest["metadata"]["annotations"]
    for name, record in {names.TICKET: pod.ticket, names.RUN: pod.run, names.SETBACK: pod.setback}.items():
        assert as_json(record) == json.loads(notes[name])
    assert (pod.job, pod.brake, pod.granted_node, pod.pool) == (4711, "held", "gpu-7", "gg-train-f6cc4e5f34f6")
    assert (pod.needs_job, pod.needs_pool, pod.gated) == (True, True, True)
    assert (pod.claim, pod.shown) == ("gresgate-mig-7f3a9c1e5b2d4068a1c3", ("SlurmPending", "Job 4711 waits"))


def test_a_placeholder_is_still_known_as_its_pods(samples):
    comment = (samples / "job-comment.json").read_text()
    assert as_json(tag := Tag.read(comment)) == json.loads(comment)
    assert Job(4711, ("RUNNING",), tag=tag).belongs_to(pod_in(samples)[1], "prod")


def test_a_cloud_pool_keeps_its_name_and_has_not_drifted(samples):
    claim = msgspec.convert(resources(samples)["NodePoolClaim"], NodePoolClaim)
    owner = claim.spec.owner
    assert pool_name("prod", owner.name, owner.uid, owner.name) == claim.key
    assert not has_drifted(claim.status.hash, claim.spec.shapes)


def test_the_agents_file_is_read_whole(samples):
    path = samples / "holdings.json"
    assert as_json(list(Holdings(path))) == json.loads(path.read_text())["holdings"]
