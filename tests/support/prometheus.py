"""A real Prometheus on loopback, which scrapes a lab's replicas."""

import subprocess
from contextlib import contextmanager

import yaml

from gresgate.lab.ports import is_listening
from gresgate.lab.processes import wait_for
from gresgate.lab.tools import conda_packages


@contextmanager
def prometheus_of(lab, port):
    folder = lab.plan.home / "prometheus"
    folder.mkdir()
    targets = [f"127.0.0.1:{lab.plan.ports[f'status-{number}']}" for number in range(lab.plan.shape.replicas)]
    scrape = {"job_name": "gresgate", "scrape_interval": "250ms", "static_configs": [{"targets": targets}]}
    (folder / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
    program = conda_packages("prometheus", "prometheus") / "bin/prometheus"
    command = [program, "--config.file=config.yaml", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: is_listening(port), "Prometheus")
            yield
        finally:
            server.terminate()
