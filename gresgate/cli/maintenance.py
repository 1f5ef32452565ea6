"""The commands by which an admin holds gresgate back, or takes it away."""

from typing import TYPE_CHECKING, Annotated

import typer

from gresgate.cli.connection import Context, Home, Kubeconfig, with_cluster
from gresgate.cli.running import Format, Output, emit
from gresgate.core import names

if TYPE_CHECKING:
    from gresgate.kube.client import Kube


def pause(
    duration: Annotated[
        str | None, typer.Option("--for", help="Like 90, 2h or 1d.", show_default="until resumed")
    ] = None,
    namespace: Home = names.NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Stop gresgate from deleting pods and cloud pools, as for a maintenance window."""
    from gresgate.console.switches import Panel

    end = with_cluster(kubeconfig, context, lambda kube: Panel(kube, namespace).pause(duration))
    typer.echo(f"Deletions are paused until {end}. Meanwhile a pod may outlive its Slurm job.")


def resume(namespace: Home = names.NAMESPACE, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """End a pause, or call an uninstall off."""
    from gresgate.console.switches import Panel

    with_cluster(kubeconfig, context, lambda kube: Panel(kube, namespace).resume())
    typer.echo("Deletions go on.")


def uninstall(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")] = False,
    end_pods: Annotated[bool, typer.Option("--end-pods", help="Delete the pods that depend on gresgate.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait.")] = 1800,
    namespace: Home = names.NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Give back all that gresgate holds, so that its chart can be removed. Run it again to resume."""
    from gresgate.console.uninstall import STEPS, Unfinished, Uninstall

    async def work(kube: "Kube") -> None:
        removal = Uninstall(kube, namespace, lambda step: typer.echo(step, err=True))
        pods = [str(pod.ref) for pod in await removal.plan()]
        listed = "\n  ".join(["These pods must end:", *pods]) if pods else "No pod depends on gresgate."
        steps = "".join(f"\nWould: {step}" for step in STEPS) if dry_run else ""
        emit(output, {"pods": pods, "steps": STEPS}, listed + steps)
        if not dry_run:
            await removal.run(end_pods, timeout)
            typer.echo(f"Nothing is left. Now remove the chart: helm uninstall gresgate -n {namespace}", err=True)

    with_cluster(kubeconfig, context, work, Unfinished)
