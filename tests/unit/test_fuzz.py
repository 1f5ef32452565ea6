"""Whatever a parser is given, it returns a value or names the problem."""

import asyncio
import json
import re
from contextlib import suppress

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gresgate.bench.share import sacct
from gresgate.bench.share.trace_file import read_trace
from gresgate.config import Settings, load_settings
from gresgate.core import durations, names
from gresgate.core.errors import Invalid
from gresgate.core.objects.gres import parse_gres
from gresgate.core.objects.profiles import parse_profile
from gresgate.core.objects.quantities import count
from gresgate.core.pools.tpus import tpu_slice
from gresgate.core.slurm.job_settings import READERS, read_settings
from gresgate.core.slurm.jobs import Tag
from gresgate.slurm import hosts
from gresgate.slurm.api import SlurmError
from gresgate.web import MAX_DEPTH, is_too_deep
from gresgate.webhook.mutation import json_patch
from gresgate.webhook.reviews import Asked, _answer
from gresgate.webhook.routes import _no_claims, _Webhook
from tests.support.records import manifest

PIECES = [
    "0",
    "1",
    "9" * 20,
    "٣",
    "²",
    "g",
    "gb",
    "gpu",
    "gres/",
    "Gi",
    "m",
    "e",
    "h",
    "d",
    "x",
    "me",
    *"-.:,=()[] \n\0",
]
TEXT = st.text() | st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT | st.text('[]{}"\\'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
SETTINGS = Settings(installation="a", slurm={"url": "http://s", "tokenFile": "t", "tenants": {"hpc": {"user": "u"}}})


def topology(text):
    return tpu_slice({names.TPU_ACCELERATOR: "tpu7x", names.TPU_TOPOLOGY: text}, 4)


@pytest.mark.parametrize("parse", [durations.minutes, parse_gres, parse_profile, count, topology, Tag.read])
@given(text=TEXT)
def test_a_parser_gives_a_value_or_says_what_is_wrong(parse, text):
    try:
        parse(text)
    except Invalid as error:
        assert re.fullmatch(".+", str(error)), "it must say something, on one line"


@given(text=TEXT)
def test_a_host_list_is_expanded_or_is_slurms_error(text):
    with suppress(SlurmError):
        nodes = hosts.expand(text)
        assert (bool(nodes), re.findall(r"[\[\],]", "".join(nodes))) == (bool(text), [])
        assert tuple(sorted(hosts.in_gang_order(text))) == nodes


CELLS = st.lists(
    TEXT | st.sampled_from(["1g.10gb", "sbatch", "nan", "inf", "-1", "1e400", "2026-01-01T00:00:00", "gres/gpu=1"]),
    max_size=10,
)


@pytest.mark.parametrize(
    ("header", "separator"), [("arrival seconds gpus profile source", ","), (" ".join(sacct.COLUMNS), "|")]
)
@given(rows=st.lists(CELLS, max_size=4), noise=st.binary(max_size=3))
def test_a_trace_is_read_or_refused_with_its_path(tmp_path_factory, header, separator, rows, noise):
    path, columns = tmp_path_factory.getbasetemp() / "fuzzed.csv", header.split()
    lines = [columns, *((row * len(columns))[: len(columns)] for row in rows)]
    path.write_bytes("\n".join(map(separator.join, lines)).encode(errors="replace") + noise)
    try:
        assert read_trace(path).requests
    except Invalid as error:
        assert str(error).startswith(str(path))


@given(name=st.sampled_from(sorted(READERS)), text=TEXT)
def test_a_job_setting_is_read_or_refused_by_name(name, text):
    try:
        read_settings({names.SETTINGS_PREFIX + name: text})
    except Invalid as error:
        assert name in str(error)


@given(value=JSON, depth=st.integers(0, 2 * MAX_DEPTH))
def test_depth_is_counted_exactly_whatever_strings_hold(value, depth):
    def depth_of(item):
        children = list(item.values()) if isinstance(item, dict) else item
        return 1 + max(map(depth_of, children), default=0) if isinstance(children, list) else 0

    for _ in range(depth):
        value = [value]
    assert is_too_deep(json.dumps(value).encode()) == (depth_of(value) > MAX_DEPTH)


@given(old=st.dictionaries(st.text("a/~"), JSON), new=st.dictionaries(st.text("a/~"), JSON))
def test_a_patch_turns_the_one_into_the_other(old, new):
    assert jsonpatch.apply_patch(old, list(json_patch(old, new))) == new


@given(path=st.lists(st.integers(0, 9), max_size=6), value=JSON)
def test_a_pod_with_any_part_replaced_is_admitted_or_refused_with_a_message(path, value):
    pod = manifest({"1g.10gb": 1}, nodeName="n", tolerations=[{"key": "a"}], affinity={"nodeAffinity": {}})
    parent, key = (holder := {"pod": pod}), "pod"
    for step in path:
        if isinstance(child := parent[key], dict | list) and child:
            parent, key = child, (sorted(child) if isinstance(child, dict) else range(len(child)))[step % len(child)]
    parent[key] = value
    asked, webhook = (
        Asked("1", namespace="hpc", object=holder["pod"]),
        _Webhook(SETTINGS, tuple, None, lambda _: None, None, _no_claims),
    )
    for decide in (webhook.admit, webhook.keep_off_slurm):
        answer = asyncio.run(_answer(asked, decide, "pod"))
        assert answer["allowed"] or answer["status"]["message"]


@given(key=st.sampled_from(["installation", "webhook", "slurm", "pools", "mig"]), value=JSON, tail=TEXT)
def test_a_configuration_is_loaded_or_refused_with_its_path(tmp_path_factory, key, value, tail):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text(f"{key}: {json.dumps(value)}\n{tail}", errors="replace")
    try:
        assert load_settings(path, {}).installation
    except Invalid as error:
        assert re.match(re.escape(str(path)), str(error))
