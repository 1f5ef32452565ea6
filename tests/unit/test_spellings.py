"""The ways in which people write counts, sizes, profiles, times, GRES and hosts."""

import msgspec
import pytest

from gresgate.core import durations
from gresgate.core.errors import Invalid
from gresgate.core.mig.geometry import offered
from gresgate.core.objects.demand import demand_of
from gresgate.core.objects.gres import Gres, parse_gres
from gresgate.core.objects.manifest import PodSpec
from gresgate.core.objects.node import Node
from gresgate.core.objects.profiles import same_profile
from gresgate.core.slurm.job_settings import read_settings
from gresgate.core.slurm.nodes import NodeMap, SlurmNode
from gresgate.lab.played.models import MODELS
from gresgate.slurm.api import SlurmError
from gresgate.slurm.hosts import expand
from tests.support.records import manifest


def demand(limits):
    return demand_of(msgspec.convert(manifest(limits)["spec"], PodSpec))


@pytest.mark.parametrize(("count", "slices"), [(1, 1), ("1", 1), ("1000m", 1), ("2", 2), (0, 0), ("0", 0)])
def test_counts_in_limits_alone(count, slices):
    assert demand({"1g.10gb": count}).profiles == ("1g.10gb",) * slices


@pytest.mark.parametrize("count", [0.5, "500m", "many", "1e9"])
def test_a_bad_count_is_refused_with_the_container_the_resource_and_the_value(count):
    with pytest.raises(Invalid, match=f"'main', resource nvidia.com/mig-1g.10gb: {count!r}"):
        demand({"1g.10gb": count})


@pytest.mark.parametrize(("cpu", "millicpus"), [("500m", 500), ("1.5", 1500), (1.5, 1500), (2, 2000)])
def test_cpus(cpu, millicpus):
    assert demand({"cpu": cpu}).millicpus == millicpus


@pytest.mark.parametrize(("memory", "mebibytes"), [("8G", 7630), ("16Gi", 16384), ("1e9", 954), (1048577, 2)])
def test_memory_rounds_up_to_slurms_binary_units(memory, mebibytes):
    assert demand({"memory": memory}).mebibytes == mebibytes


@pytest.mark.parametrize(
    ("asked", "found"),
    [("1g.10gb", "1g.10gb"), ("1g.10gb.me", "1g.10gb.me"), ("7g.79gb", "7g.80gb"), ("1g.11gb", None)],
)
def test_profiles(asked, found):
    profile = offered(MODELS["h100-80gb"].model, *demand({asked: 1}).profiles)
    assert (profile and profile.name) == found


@pytest.mark.parametrize(("one", "other"), [("3g.47gb", "3g.48gb"), ("4g.95gb", "4g.96gb"), ("3g.71gb", "3g.72gb")])
def test_profiles_of_different_gpus_do_not_stand_in_for_each_other(one, other):
    """A quota on one would not count the other."""
    assert not same_profile(one, other)


@pytest.mark.parametrize(
    ("profile", "fix"),
    [("1c.3g.40gb", "ask for 3g.40gb"), ("1g.10gb.shared", "ask for 1g.10gb"), ("1g10gb", "like 1g.10gb")],
)
def test_a_profile_that_cannot_be_carved_is_refused_by_name(profile, fix):
    with pytest.raises(Invalid, match=f"'{profile}'.*{fix}"):
        demand({profile: 1})


TIMES = {
    "4 hours": 240,
    "1 Day 12 hrs": 2160,
    "90 min": 90,
    "1h 30m": 90,
    "61 seconds": 2,
    "90": 90,
    "90:30": 91,
    "4:00:00": 240,
    "2-12": 3600,
    "2-12:30:00": 3630,
    "2-12:30": 3630,
    "1h30m": 90,
    "7d": 10080,
    "UNLIMITED": durations.UNLIMITED,
    " infinite\n": durations.UNLIMITED,
}


@pytest.mark.parametrize("text", TIMES)
def test_times(text):
    assert durations.minutes(text) == TIMES[text]


@pytest.mark.parametrize("text", ["", "soon", "-5", "1.5h", "1:2:3:4", "2 months", "10ms", "999999999d"])
def test_a_bad_time_is_refused_with_the_forms(text):
    with pytest.raises(Invalid, match="4:00:00"):
        durations.minutes(text)


GRES = {
    "gpu:8": [Gres("gpu", "", 8)],
    "gpu:h100:8(S:0-1)": [Gres("gpu", "h100", 8)],
    "gres/gpu=8": [Gres("gpu", "", 8)],
    "gpu:nvidia_h100_80gb_hbm3_1g.10gb:7": [Gres("gpu", "nvidia_h100_80gb_hbm3_1g.10gb", 7)],
    "gpu:a100:2(IDX:0,3), mig:14": [Gres("gpu", "a100", 2), Gres("mig", "", 14)],
    "gpu:h100": [Gres("gpu", "h100", 1)],
}


@pytest.mark.parametrize("text", GRES)
def test_gres(text):
    assert list(parse_gres(text)) == GRES[text]


@pytest.mark.parametrize(
    ("hosts", "count", "last"),
    [("gpu[001-200]", 200, "gpu200"), ("gpu[1-4,7],dgx01", 6, "gpu7"), ("r[1-2]n[01-16]", 32, "r2n16")],
)
def test_hosts(hosts, count, last):
    assert (len(expand(hosts)), expand(hosts)[-1]) == (count, last)


@pytest.mark.parametrize("hosts", ["gpu[1-", "n[1-999]x[1-999]"])
def test_a_bad_or_huge_host_list_is_no_answer(hosts):
    with pytest.raises(SlurmError):
        expand(hosts)


@pytest.mark.parametrize(
    ("in_slurm", "in_kubernetes", "mapped"),
    [
        ("gpu1", ["gpu1.example.org"], "gpu1.example.org"),
        ("gpu1.example.org", ["gpu1"], "gpu1"),
        ("GPU1", ["gpu1"], "gpu1"),
        ("gpu1.a.org", ["gpu1.b.org"], None),
        ("gpu1", ["gpu1.a.org", "gpu1.b.org"], None),
    ],
)
def test_full_and_short_names_match_unless_that_is_ambiguous(in_slurm, in_kubernetes, mapped):
    node = NodeMap({in_slurm: SlurmNode(in_slurm)}, map(Node, in_kubernetes)).nodes.get(in_slurm)
    assert (node and node.name) == mapped


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({"slurm.gresgate.io/partiton": "a"}, "did you mean 'partition'"),
        ({"slurm.gresgate.io/mem-per-node": "4096"}, "give a unit"),
        ({"slurm.gresgate.io/exclusive": "yes"}, 'neither "true" nor "false"'),
        ({"slurm.gresgate.io/job-name": "a\n#SBATCH --uid=0"}, "one line"),
        ({"slurm.gresgate.io/qos": "a", "slurmjob.slinky.slurm.net/qos": "b"}, "contradicts"),
        ({"slurmjob.slinky.slurm.net/user-id": "0"}, "cannot choose its Slurm user"),
    ],
)
def test_a_bad_annotation_is_refused_by_name(annotations, message):
    with pytest.raises(Invalid, match=f"annotation {list(annotations)[-1]}: .*{message}"):
        read_settings(annotations)


def test_the_pods_annotation_overrides_its_owners():
    owner = {"slurmjob.slinky.slurm.net/qos": "low", "slurm.gresgate.io/account": "physics"}
    settings = read_settings(owner, {"slurm.gresgate.io/qos": "high"})
    assert (settings.qos, settings.account) == ("high", "physics")
