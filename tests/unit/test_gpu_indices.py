"""Which GPUs a job holds, as read from slurmrestd's reply."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gresgate.core.objects.pod import PodRef
from gresgate.core.slurm.jobs import Phase, Tag
from gresgate.slurm.wire import JobInfo

TAG = Tag("test", PodRef("team", "pod", "uid"))


def read(details, nodes="n0", **fields):
    reply = {"job_id": 1, "job_state": ["RUNNING"], "comment": str(TAG), "nodes": nodes, "restart_cnt": 0}
    reply |= {"job_resources": {"nodes": {"list": nodes}}, "gres_detail": details} | fields
    job = msgspec.json.decode(json.dumps(reply), type=JobInfo).to_job()
    assert job.phase is Phase.RUNNING
    return job


@pytest.mark.parametrize(
    ("detail", "indices"),
    [
        ("gpu:1(IDX:7)", (7,)),
        ("gpu:h100:3(IDX:0-1,3)", (0, 1, 3)),
        ("gpu:2(IDX:0,2),mig(CNT:1)", (0, 2)),
        ("mig(CNT:1),gpu:nvidia_h100_1g.10gb:1(IDX:12)", (12,)),
        ("gpu:h100:1(IDX:5),gpu:a100:2(IDX:0-1)", (0, 1, 5)),
        ("gpu:1(IDX:1),gpumem(CNT:4),nic:1(IDX:0),shard:4(0/8,4/8)", (1,)),
    ],
)
def test_the_indices_of_every_type_of_gpu_are_read_and_no_others(detail, indices):
    assert read([detail]).gpus == {"n0": indices}


@pytest.mark.parametrize(
    "detail",
    [
        "",
        "mig(CNT:1)",
        "gpu(CNT:2)",
        "gpu:h100:2",
        "gpu:h100:2(IDX:N/A)",
        "gpu:2(IDX:)",
        "gpu:2(IDX:0)",
        "gpu:1(IDX:0-1)",
        "gpu:2(IDX:1,1)",
        "gpu:1(IDX:3-1,0)",
        "gpu:a:1(IDX:0),gpu:b:1(IDX:0)",
        "gpu:a:1(IDX:0),gpu:b(CNT:1)",
        "gpu:2(IDX:0,1",
        "gpu:1(IDX:\u0663)",
        "gpu:9999(IDX:0-99999999999)",
    ],
)
def test_an_entry_that_is_not_certain_gives_its_node_no_indices(detail):
    assert read([detail, "gpu:1(IDX:4)"], "n[0-1]").gpus == {"n1": (4,)}


@pytest.mark.parametrize("listed", ["x-[9-10],a-2", {"list": "x-[9-10],a-2"}], ids=["v40", "v41"])
def test_entries_follow_the_order_in_which_slurm_allocated_the_nodes(listed):
    job = read([f"gpu:1(IDX:{n})" for n in range(3)], "a-2,x-[9-10]", job_resources={"nodes": listed})
    assert (job.nodes, job.gpus) == (("a-2", "x-9", "x-10"), {"x-9": (0,), "x-10": (1,), "a-2": (2,)})


@pytest.mark.parametrize("details", [[], ["gpu:1(IDX:0)"], ["gpu:1(IDX:0)"] * 3, None, "gpu:1(IDX:0)", [1, 2]])
def test_entries_that_cannot_be_paired_with_the_nodes_give_no_indices(details):
    assert read(details, "n[0-1]").gpus == {}


@pytest.mark.parametrize("resources", [None, {}, {"nodes": []}, {"nodes": {"list": "n[0"}}])
def test_resources_of_an_unknown_form_give_no_indices(resources):
    assert read(["gpu:1(IDX:0)"], job_resources=resources).gpus == {}


@given(st.text("gpu:()IDX,-0123"))
def test_no_entry_makes_a_job_unreadable(detail):
    assert read([detail]).nodes == ("n0",)
