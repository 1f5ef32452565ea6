"""The demo and the lab's commands, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from gresgate.lab.processes import wait_for

pytestmark = pytest.mark.long

GRESGATE = [sys.executable, "-m", "gresgate"]


def gresgate(*words, **environment):
    command = [*GRESGATE, *map(str, words)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_the_demo_passes_and_leaves_nothing(tmp_path):
    done = gresgate("demo", TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Every step passed" in done.stdout
    assert list(tmp_path.glob("gresgate-demo-*")) == []


def test_ctrl_c_ends_the_demo_and_all_that_it_started(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*GRESGATE, "demo", "--slurm=sim"], env=environment, stdout=subprocess.PIPE) as demo:
        next(line for line in demo.stdout if line.startswith(b"1. "))
        started = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        demo.communicate(timeout=60)
    assert demo.returncode != 0
    assert len(started) > 5
    assert [process for process in started if process.is_running()] == []
    assert list(tmp_path.glob("gresgate-demo-*")) == []


def test_a_lab_is_driven_through_its_env_file(tmp_path):
    home = tmp_path / "a lab's folder"

    def shell(script):
        command = ["sh", "-ec", f'. "$1/env"; {script}', "sh", home, sys.executable]
        return subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | {"HOME": str(home)})

    up = gresgate("lab", "up", "--dir", home, "--slurm", "sim", "--gpu-model", "a30")
    try:
        assert up.returncode == 0, up.stderr
        assert "a lab is up" in gresgate("lab", "up", "--dir", home).stderr
        limits = {"name": "p", "image": "x", "resources": {"limits": {"nvidia.com/mig-2g.12gb": 1}}}
        shell(f"kubectl -n mig run p --image=x --overrides='{json.dumps({'spec': {'containers': [limits]}})}'")
        shell("kubectl -n mig wait --for=condition=Ready pod/p")
        shell('"$2" -m gresgate lab reboot mig-0')
        (piece,) = wait_for(lambda: json.loads(shell('"$2" -m gresgate lab gpus mig-0 -o json').stdout), "the slice")
        assert (piece["gpu"], piece["profile"], piece["size"]) == (0, "2g.12gb", 2)
        assert "did you mean 'mig-0'" in gresgate("lab", "gpus", "mig0", "--dir", home).stderr
    finally:
        gresgate("lab", "down", "--dir", home)
    assert gresgate("lab", "gpus", "mig-0", "--dir", home).returncode == 2
