"""The options that kubectl's users know, and the cluster that they name."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from gresgate.cli.running import reporting, run
from gresgate.kube.errors import KubeError

if TYPE_CHECKING:
    from gresgate.kube.client import Kube

_T = TypeVar("_T")

Kubeconfig = Annotated[Path | None, typer.Option(show_default="$KUBECONFIG, or ~/.kube/config")]
Context = Annotated[str | None, typer.Option(help="A context of the kubeconfig.", show_default="the current one")]
Home = Annotated[str, typer.Option("--namespace", "-n", help="Where gresgate is installed.")]
SlurmUrl = Annotated[
    str | None,
    typer.Option(
        envvar="GRESGATE_SLURM_URL", help="slurmrestd, as it is reached from here.", show_default="the installed one"
    ),
]
SlurmTokenFile = Annotated[
    Path | None, typer.Option(help="From `scontrol token`.", show_default="the one in the chart's Secret")
]


def slurm_overrides(url: str | None, token_file: Path | None) -> dict[str, str]:
    given = {"GRESGATE__SLURM__URL": url, "GRESGATE__SLURM__TOKEN_FILE": token_file}
    return {variable: str(value) for variable, value in given.items() if value}


def kubeconfig_of(given: Path | None) -> Path | None:
    """Returns the kubeconfig to use. None stands for the service account, in a pod that has no kubeconfig."""
    if named := given or os.environ.get("KUBECONFIG"):
        return Path(named)
    usual = Path.home() / ".kube/config"
    return None if "KUBERNETES_SERVICE_HOST" in os.environ and not usual.exists() else usual


def with_cluster(
    kubeconfig: Path | None, context: str | None, work: Callable[["Kube"], Awaitable[_T]], *expected: type[Exception]
) -> _T:
    from asyncio import CancelledError

    from gresgate.kube.client import Kube

    async def main() -> _T:
        async with Kube(kubeconfig_of(kubeconfig), context) as kube:
            return await work(kube)

    with reporting(KubeError, *expected):
        try:
            return run(main())
        except CancelledError:
            raise typer.Exit(130) from None
