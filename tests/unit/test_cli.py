import subprocess
import sys

import pytest

SLOW_TO_IMPORT = {"aiohttp", "cryptography", "fastapi", "grpc", "httpx", "kubernetes", "pydantic", "rich"}


@pytest.mark.parametrize("command", ["", "explain", "lab up", "bench schedule"])
def test_help_imports_no_slow_library(command):
    words = [sys.executable, "-X", "importtime", "-m", "gresgate", *command.split(), "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported & SLOW_TO_IMPORT == set()
