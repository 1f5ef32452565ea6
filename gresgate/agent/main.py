"""Puts an agent together."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

from gresgate.agent.carver import Carver
from gresgate.agent.endpoints import listening
from gresgate.agent.host import Host
from gresgate.agent.loop import Agent
from gresgate.agent.plugin import serving
from gresgate.agent.whole_gpus import why_mig_must_wait
from gresgate.kube.client import Kube
from gresgate.nvml.api import Hardware


async def run_agent(
    node: str,
    kubeconfig: Path | None,
    hardware: Hardware,
    host: Host,
    kubelet_dir: Path,
    metrics_at: tuple[str, int] | None = None,
) -> None:
    async with Kube(kubeconfig) as kube:
        agent = Agent(kube, node, Carver(hardware, host, partial(why_mig_must_wait, kubelet_dir)))
        async with serving(agent, kubelet_dir), listening(agent, *metrics_at) if metrics_at else nullcontext():
            await agent.run()
