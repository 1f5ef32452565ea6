"""The commands of the lab and the demo."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gresgate.cli.running import Format, Output, emit, reporting
from gresgate.core.errors import Invalid
from gresgate.lab.errors import LabError

if TYPE_CHECKING:
    from gresgate.lab.lab import Lab

app = typer.Typer(help="A cluster on this machine, to try gresgate in.", no_args_is_help=True)
fail = typer.Typer(help="Break something, to rehearse what follows.", no_args_is_help=True)
app.add_typer(fail, name="fail")

_EXTRA = ("psutil", "rattler")


class SlurmKind(StrEnum):
    REAL = "real"
    SIM = "sim"


class CloudKind(StrEnum):
    GKE = "gke"


Folder = Annotated[Path, typer.Option("--dir", envvar="GRESGATE_LAB", help="The lab's folder.")]
Slurm = Annotated[SlurmKind | None, typer.Option(help="Real daemons need root.", show_default="real where it can run")]
Part = Annotated[str, typer.Argument(help="gresgate, slurmctld, slurmrestd, slurmdbd or agent")]
AgentsNode = Annotated[str | None, typer.Argument(help="The agent's node.", show_default="all of them")]


@contextmanager
def in_lab() -> Iterator[None]:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a shell's background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    with reporting(LabError):
        try:
            yield
        except ModuleNotFoundError as error:
            if error.name not in _EXTRA:
                raise
            raise Invalid("the lab needs its extra: pip install 'gresgate[lab]'") from None


@contextmanager
def _opened(folder: Path) -> Iterator["Lab"]:
    with in_lab():
        from gresgate.lab.lab import Lab

        yield Lab.at(folder)


def _slurm_to_use(asked: SlurmKind | None) -> Literal["real", "sim"]:
    from gresgate.lab.slurm.programs import why_no_real_slurm

    if asked is None and (why := why_no_real_slurm()):
        typer.echo(f"Slurm is simulated, for the real one cannot run here: {why}.", err=True)
        return "sim"
    return "sim" if asked is SlurmKind.SIM else "real"


@app.command()
def up(
    folder: Folder,
    mig_nodes: Annotated[int, typer.Option(min=0, max=5000, help="Carved nodes: mig-0...")] = 1,
    slurm_nodes: Annotated[int, typer.Option(min=0, max=2000, help="Slurm's nodes with whole GPUs: hpc-0...")] = 1,
    slurm_mig_nodes: Annotated[
        int | None,
        typer.Option(min=0, max=2000, help="Slurm's carved nodes: hpc-mig-0...", show_default="0, or 1 with --site"),
    ] = None,
    gpus: Annotated[int, typer.Option(min=1, max=16, help="GPUs a node.")] = 1,
    gpu_model: Annotated[str, typer.Option(help="h100-80gb, a100-40gb, a100-80gb, a30, h200, b200...")] = "h100-80gb",
    slurm: Slurm = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, max=9, help="Replicas of gresgate.", show_default="1, or 2 with --site")
    ] = None,
    cloud: Annotated[CloudKind | None, typer.Option(help="Add a stand-in cloud, and namespace tpu.")] = None,
    accounting: Annotated[bool, typer.Option("--accounting", help="Add slurmdbd on MariaDB, with limits.")] = False,
    site: Annotated[bool, typer.Option("--site", help="Run the image and the chart on a real kubelet.")] = False,
    shared_nodes: Annotated[
        int, typer.Option(min=0, max=2000, help="Slurm's nodes whose GPUs serve any use: shared-0...")
    ] = 0,
) -> None:
    """Start a lab in the background, and return when it is ready."""
    with in_lab():
        import shlex

        from gresgate.lab import startup
        from gresgate.lab.plan import Shape

        shape = Shape(
            mig_nodes,
            slurm_nodes,
            int(site and not shared_nodes) if slurm_mig_nodes is None else slurm_mig_nodes,
            gpus=gpus,
            gpu_model=gpu_model,
            slurm=_slurm_to_use(slurm),
            replicas=replicas or (2 if site else 1),
            cloud=cloud is not None,
            accounting=accounting,
            site=site,
            shared_nodes=shared_nodes,
        )
        lab = startup.up(folder, shape, lambda step: typer.echo(step, err=True))
        typer.echo(f"The lab is up. To use it:\n  . {shlex.quote(str(lab.plan.home / 'env'))}")


@app.command()
def image(archive: Annotated[Path, typer.Argument(dir_okay=False, help="The file to write.")]) -> None:
    """Build gresgate's image with buildah, with no daemon and no registry."""
    with in_lab():
        from gresgate.lab.site import images

        images.save(archive)
        typer.echo(f"{archive} holds {images.GRESGATE}.")


@app.command()
def down(folder: Folder) -> None:
    """End everything. The logs stay."""
    with _opened(folder) as lab:
        lab.down()


@app.command()
def reboot(node: str, folder: Folder) -> None:
    """Crash a node, and boot it with a new boot id and no slices."""
    with _opened(folder) as lab:
        lab.reboot(node)


@fail.command("pod")
def fail_pod(
    name: str, folder: Folder, namespace: Annotated[str, typer.Option("--namespace", "-n")] = "default"
) -> None:
    """Kill a pod's containers. Its restart policy decides what follows."""
    with _opened(folder) as lab:
        lab.fail_pod(namespace, name)


@fail.command("gpu")
def fail_gpu(node: str, index: int, folder: Folder) -> None:
    """Make a GPU of a carved node fall off the bus."""
    with _opened(folder) as lab:
        lab.fail_gpu(node, index)


@fail.command("node")
def fail_node(node: str, folder: Folder) -> None:
    """Cut a node's power, and tell nobody."""
    with _opened(folder) as lab:
        lab.fail_node(node)


@app.command()
def repair(node: str, folder: Folder) -> None:
    """Mend a node's GPUs, and boot it afresh."""
    with _opened(folder) as lab:
        lab.repair(node)


@app.command()
def stop(part: Part, folder: Folder, node: AgentsNode = None) -> None:
    """Kill a part of the lab."""
    with _opened(folder) as lab:
        lab.stop(part, node)


@app.command()
def start(
    part: Part,
    folder: Folder,
    wipe: Annotated[bool, typer.Option("--wipe", help="Lose slurmctld's state.")] = False,
    node: AgentsNode = None,
) -> None:
    """Start a part that was stopped."""
    with _opened(folder) as lab:
        lab.start(part, wipe, node)


@app.command()
def gpus(node: str, folder: Folder, output: Output = Format.TEXT) -> None:
    """Show the slices that a node's emulated GPUs hold."""
    with _opened(folder) as lab:
        slices = lab.gpus(node)
    rows = [f"{s['gpu']:<5}{s['profile']:<14}{s['start']:<7}{s['size']}" for s in slices]
    emit(output, slices, "\n".join(["GPU  PROFILE       START  SIZE", *rows]))


@app.command()
def devices(node: str, folder: Folder, output: Output = Format.TEXT) -> None:
    """Show, by Slurm's index, which of a node's GPUs have MIG on, and whose containers have them."""
    with _opened(folder) as lab:
        held = lab.devices(node)
    rows = [f"{gpu['index']:<5}{'on' if gpu['mig'] else 'off':<5}{', '.join(gpu['pods']) or '-'}" for gpu in held]
    emit(output, held, "\n".join(["GPU  MIG  PODS", *rows]))


@app.command()
def cloud(folder: Folder, output: Output = Format.TEXT) -> None:
    """Show the stand-in cloud's node pools."""
    with _opened(folder) as lab:
        pools = lab.cloud_pools()
    rows = [f"{p['name']:<42}{p['config']['machineType']:<20}{p['initialNodeCount']:<7}{p['status']}" for p in pools]
    heading = f"{'NAME':<42}{'MACHINE':<20}NODES  STATUS"
    emit(output, pools, "\n".join([heading, *rows]))


@app.command()
def page(folder: Folder) -> None:
    """Print the address of the live page, with a token that may read nothing else."""
    with _opened(folder) as lab:
        typer.echo(lab.page_address())


def demo(
    slurm: Slurm = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the lab up, with its live page.")] = False,
) -> None:
    """Start a lab, show what gresgate does in it, and clean up."""
    with in_lab():
        from gresgate.lab.demo import run_demo

        run_demo(_slurm_to_use(slurm), keep)
