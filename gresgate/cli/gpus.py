"""The commands that take a GPU or a node out of service."""

from typing import TYPE_CHECKING, Annotated

import typer

from gresgate.cli.connection import Context, Kubeconfig, with_cluster

if TYPE_CHECKING:
    from gresgate.kube.client import Kube

app = typer.Typer(help="Take one GPU out of service, while the rest of its node works on.", no_args_is_help=True)

Node = Annotated[str, typer.Argument(help="By its name in Kubernetes.", show_default=False)]
Gpu = Annotated[str, typer.Argument(help="Its index, as `gresgate status` shows it, or its UUID.", show_default=False)]
Why = Annotated[str, typer.Option("--reason", help="Shown in `gresgate status`.", show_default=False)]
Force = Annotated[bool, typer.Option("--force", help="Also evict the pods that no controller would make again.")]
Timeout = Annotated[float | None, typer.Option(min=1, help="Seconds to wait.", show_default="as long as it takes")]


@app.command()
def cordon(node: Node, gpu: Gpu, why: Why = "", kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Keep new pods and Slurm jobs off a GPU. What runs on it goes on."""
    from gresgate.commands.drain import cordon_gpu

    done = with_cluster(kubeconfig, context, lambda kube: cordon_gpu(kube, node, gpu, why))
    typer.echo(f"GPU {done.index} of node {node} is cordoned.")


@app.command("drain")
def drain_gpu(
    node: Node,
    gpu: Gpu,
    why: Why = "",
    force: Force = False,
    timeout: Timeout = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Cordon a GPU, evict its pods, and wait for the Slurm job that has it to end."""
    from gresgate.commands.drain import Drain, cordon_gpu
    from gresgate.commands.uninstall import Unfinished

    async def work(kube: "Kube") -> None:
        done = await cordon_gpu(kube, node, gpu, why)
        await Drain(kube, node, force, timeout, _say).of_gpu(done.gpu)
        typer.echo(f"GPU {done.index} of node {node} is drained.")

    with_cluster(kubeconfig, context, work, Unfinished)


@app.command()
def uncordon(node: Node, gpu: Gpu, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Put a GPU back into service."""
    from gresgate.commands.drain import uncordon_gpu

    with_cluster(kubeconfig, context, lambda kube: uncordon_gpu(kube, node, gpu))
    typer.echo(f"GPU {gpu} of node {node} is uncordoned.")


def drain(
    node: Node, force: Force = False, timeout: Timeout = None, kubeconfig: Kubeconfig = None, context: Context = None
) -> None:
    """Empty a node: cordon it, evict its pods, and wait for Slurm's jobs to end. `kubectl uncordon` undoes it."""
    from gresgate.commands.drain import Drain
    from gresgate.commands.uninstall import Unfinished

    with_cluster(kubeconfig, context, lambda kube: Drain(kube, node, force, timeout, _say).of_node(), Unfinished)
    typer.echo(f"Node {node} is drained.")


def _say(line: str) -> None:
    from gresgate.commands.terminal import printable

    typer.echo(printable(line), err=True)
