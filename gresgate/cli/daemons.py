"""The two programs that run in a cluster."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from gresgate.cli.running import reporting, run_daemon


def serve(
    config: Annotated[Path | None, typer.Option(help="YAML or JSON. GRESGATE__SECTION__KEY overrides a key.")] = None,
    identity: Annotated[
        str, typer.Option(help="This replica's name in the leader lease.", show_default="the host name")
    ] = "",
    check: Annotated[
        bool, typer.Option("--check", help="Print the configuration as it is understood, and exit.")
    ] = False,
    config_map: Annotated[
        str, typer.Option(help="The ConfigMap that --config is mounted from. Edits of its tenants then apply at once.")
    ] = "",
    slurm_secret: Annotated[
        str, typer.Option(help="The Secret that the Slurm token is mounted from. A renewal then applies at once.")
    ] = "",
    last_good: Annotated[Path | None, typer.Option(help="The file to start from after a bad edit of --config.")] = None,
) -> None:
    """Run the webhook, the scheduler extender, the gate and the reconcilers."""
    from gresgate.config import load_settings_or

    with reporting():
        settings = load_settings_or(config, None if check else last_good, os.environ)
        if check:
            typer.echo(settings.model_dump_json(by_alias=True, indent=2))
            return
        from gresgate import service
        from gresgate.edits.origin import Origin

        origin = Origin(config, os.environ, config_map, slurm_secret)
        run_daemon(service.serve(settings, identity or socket.gethostname(), origin))


def agent(
    node: Annotated[str, typer.Option(envvar="NODE_NAME", help="The name of this node.")],
    kubeconfig: Annotated[Path | None, typer.Option(show_default="the pod's service account")] = None,
    kubelet_dir: Annotated[Path, typer.Option(help="The kubelet's root folder.")] = Path("/var/lib/kubelet"),
    root: Annotated[Path, typer.Option(help="Where the node's /proc, /run and /etc are.")] = Path("/"),
    containerd_config: Annotated[str, typer.Option(help="Read to see that CDI is on.")] = "/etc/containerd/config.toml",
    metrics_host: Annotated[str, typer.Option(help="Where /metrics and /healthz listen.")] = "127.0.0.1",
    metrics_port: Annotated[int, typer.Option(min=0, max=65535, help="0 means neither is served.")] = 0,
) -> None:
    """Carve this node's GPUs through NVML, and serve its kubelet as a DRA plugin."""
    from gresgate.agent.host import Host
    from gresgate.agent.main import run_agent
    from gresgate.nvml.api import DriverReplaced
    from gresgate.nvml.driver import Nvml

    host = Host(root, containerd_config)
    with reporting(DriverReplaced):
        metrics_at = (metrics_host, metrics_port) if metrics_port else None
        run_daemon(run_agent(node, kubeconfig, Nvml(host.proc), host, kubelet_dir, metrics_at))
