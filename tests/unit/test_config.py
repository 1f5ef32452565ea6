"""The configuration file and the token file, as people save them."""

import json
import re
from pathlib import Path

import pytest
import yaml

from gresgate.config import Settings, SlurmSettings, load_settings
from gresgate.core.errors import Invalid
from gresgate.core.slurm.tenants import Tenant
from gresgate.slurm.api import SlurmError
from gresgate.slurm.tokens import current_token
from tests.support.settings import fields_of

CLEAN = """\
installation: prod
slurm:
  url: https://slurm.example:6820/api
  tokenFile: /run/token
  tenants:
    physics:
      user: alice
      partitions: [gpu, "no"]
      timeLimit: "4:00:00"
"""
SAVED = {
    "bom": b"\xef\xbb\xbf" + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "json-with-tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
    "unquoted": CLEAN.replace('"', "").encode(),
    "document-marks": f"---\n{CLEAN}---\n".encode(),
    "trailing-slash": CLEAN.replace("/api", "/api/").encode(),
    "versioned-url": CLEAN.replace("/api", "/api/slurm/v0.0.42").encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, **environment):
        (tmp_path / "config").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(tmp_path / "config", environment)

    return load


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_it_is_saved_means_what_the_clean_one_does(load, form):
    settings = load(SAVED[form])
    assert settings == load()
    assert (settings.tenant("physics").time_limit, settings.tenant("physics").partitions) == (240, ("gpu", "no"))


def test_the_environment_overrides_the_file(load):
    settings = load(GRESGATE__SLURM__POLL_SECONDS="2", GRESGATE__MIG__PROFILES="[1g.5gb]", GRESGATE_LAB="ignored")
    assert (settings.slurm.poll_seconds, settings.mig.profiles) == (2, ("1g.5gb",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("tokenFile", "tokenfile"), "slurm: unknown key 'tokenfile'; did you mean 'tokenFile'"),
        (CLEAN.replace('"4:00:00"', "14400"), "timeLimit: 14400 may be an unquoted H:MM:SS"),
        (CLEAN.replace("https://", ""), "slurm.url: .*write it like https://"),
        (CLEAN.replace("https://", "https://bob:secret@"), "must not hold credentials; use tokenFile or keyFile$"),
        (CLEAN.replace("  tokenFile: /run/token\n", ""), "exactly one of tokenFile and keyFile"),
        (CLEAN + "installation: other\n", "'installation' is given twice"),
        (CLEAN + "extender: {host: 0.0.0.0}\n", "must listen on loopback"),
        (CLEAN + "mig: {profiles: [1g]}\n", "'1g' is not a MIG profile"),
        ("slurm: [", "line 1"),
        (CLEAN.replace("user: ", "user:\xa0"), "line 7 has a no-break space"),
        (CLEAN.replace("prod", ""), "installation: it is blank; give a name"),
        ("", "expected one mapping"),
        ("namespace: a", "installation: Field required"),
    ],
)
def test_a_mistake_is_named_with_its_fix(load, content, message):
    with pytest.raises(Invalid, match=message):
        load(content)


@pytest.mark.parametrize(
    "saved",
    [b"a.b.c", b"a.b.c\n", b"SLURM_JWT=a.b.c\r\n", b'export SLURM_JWT="a.b.c"', b"\xef\xbb\xbfa.b.c"],
)
def test_a_token_is_read_as_it_is_saved(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    assert current_token(SlurmSettings(url="http://slurm", token_file=tmp_path / "token")) == "a.b.c"


def test_what_is_no_token_is_neither_sent_nor_shown(tmp_path):
    (tmp_path / "token").write_text("secret\r\nX-SLURM-USER-NAME: root")
    with pytest.raises(SlurmError, match="does not hold a JWT") as refusal:
        current_token(SlurmSettings(url="http://slurm", token_file=tmp_path / "token"))
    assert "secret" not in str(refusal.value)


def test_what_check_prints_can_be_loaded_again(load):
    settings = load(CLEAN + "      defaultMemory: 8G\n")
    assert settings.tenant("physics").default_memory == 7630
    assert load(settings.model_dump_json(by_alias=True)) == settings == Settings(**settings.model_dump())


def test_a_program_may_give_none_for_a_list_that_is_left_out():
    assert Tenant(user="alice", partitions=None, qos={"high"}) == Tenant(user="alice", qos=["high"])


def shown_default(field):
    return "" if field.is_required() or field.default in (None, "") else json.dumps(field.default).strip('"')


def test_the_manual_lists_every_key_with_its_default():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    defaults = {key: shown_default(field) for key, field in fields_of(Settings)}
    assert dict(re.findall(r"^\| `([\w.]+)` \| `?(.*?)`? ?\|", manual, re.M)) == defaults
