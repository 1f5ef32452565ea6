"""The commands by which an admin holds gresgate back, or takes it away."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from gresgate.cli.connection import Context, Home, Kubeconfig, SlurmTokenFile, SlurmUrl, slurm_overrides, with_cluster
from gresgate.cli.running import Format, Output, emit
from gresgate.core import names

if TYPE_CHECKING:
    from gresgate.commands.uninstall import Uninstall
    from gresgate.kube.client import Kube

_DESTROY_SLICES = "nvidia-smi mig -dci && nvidia-smi mig -dgi"


def pause(
    duration: Annotated[
        str | None, typer.Option("--for", help="Like 90, 2h or 1d.", show_default="until resumed")
    ] = None,
    namespace: Home = names.NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Stop gresgate from deleting pods and cloud pools, as for a maintenance window."""
    from gresgate.commands.switches import SwitchClient

    end = with_cluster(kubeconfig, context, lambda kube: SwitchClient(kube, namespace).pause(duration))
    typer.echo(f"Deletions are paused until {end}. Meanwhile a pod may outlive its Slurm job.")


def resume(namespace: Home = names.NAMESPACE, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """End a pause, or call an uninstall off."""
    from gresgate.commands.switches import SwitchClient

    with_cluster(kubeconfig, context, lambda kube: SwitchClient(kube, namespace).resume())
    typer.echo("Deletions go on.")


def uninstall(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")] = False,
    end_pods: Annotated[bool, typer.Option("--end-pods", help="Delete the pods that depend on gresgate.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before that.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait.")] = 1800,
    namespace: Home = names.NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TEXT,
    slurm_url: SlurmUrl = None,
    slurm_token_file: SlurmTokenFile = None,
) -> None:
    """Give back all that gresgate holds, before or after its chart is removed. Run it again to resume."""
    from gresgate.commands.uninstall import STEPS, LateUninstall, Unfinished

    async def work(kube: "Kube") -> None:
        async with _removal(kube, namespace, slurm_overrides(slurm_url, slurm_token_file)) as removal:
            pods = [str(pod.ref) for pod in await removal.plan()]
            listed = "\n  ".join(["These pods must end:", *pods]) if pods else "No pod depends on gresgate."
            steps = "".join(f"\nWould: {step}" for step in STEPS) if dry_run else ""
            emit(output, {"pods": pods, "steps": STEPS}, listed + steps)
            if dry_run:
                return
            _say(f"This is the cluster at {kube.server}.")
            # Only a person is asked, for the chart's hook and scripts written for the first release give no answer.
            if pods and end_pods and not yes and sys.stdin.isatty():
                typer.confirm(f"End these {len(pods)} pod(s)?", abort=True, err=True)
            await removal.run(end_pods, timeout)
        if not isinstance(removal, LateUninstall):
            _say(f"Nothing is left. Now remove the chart: helm uninstall gresgate -n {namespace}")
            return
        if nodes := ", ".join(removal.still_carved):
            _say(f"Only slices are left, for no agent runs. Reboot {nodes}, or there run: {_DESTROY_SLICES}")
        if nodes := ", ".join(removal.still_fenced):
            _say(f"Fences are left, for no agent runs, so Slurm will drain {nodes}. Reboot each, and then resume it.")
        if not (removal.still_carved or removal.still_fenced):
            _say("Nothing is left.")

    with_cluster(kubeconfig, context, work, Unfinished)


@asynccontextmanager
async def _removal(kube: "Kube", namespace: str, overrides: dict[str, str]) -> AsyncIterator["Uninstall"]:
    from gresgate.commands.installed import installed_settings
    from gresgate.commands.switches import SwitchClient, not_installed
    from gresgate.commands.uninstall import LateUninstall, Uninstall

    if await SwitchClient(kube, namespace).is_installed():
        yield Uninstall(kube, namespace, _say)
        return
    from gresgate import service

    with TemporaryDirectory() as scratch:
        if (settings := await installed_settings(kube, namespace, overrides, Path(scratch))) is None:
            raise await not_installed(kube, namespace)
        yield LateUninstall(kube, namespace, _say, lambda: service.reconcile(kube, settings))


def _say(line: str) -> None:
    typer.echo(line, err=True)
