"""The pyslurm backend's worker processes. They need no pyslurm until they are called."""

import subprocess
import sys

import pytest

SERVICE = """
import os, signal
from gresgate.slurm.library import _new_workers
workers = _new_workers()
print(workers.submit(os.getpid).result(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.long
def test_workers_end_with_a_service_that_is_killed():
    """They share its output, so that ends only when the last of them has."""
    done = subprocess.run([sys.executable, "-c", SERVICE], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip().isdigit()) == (-9, True)
