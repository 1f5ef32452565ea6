"""The commands that look at a cluster."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gresgate.cli.connection import (
    Context,
    Home,
    Kubeconfig,
    SlurmTokenFile,
    SlurmUrl,
    kubeconfig_of,
    slurm_overrides,
    with_cluster,
)
from gresgate.cli.running import Format, Output, emit, reporting
from gresgate.core import names
from gresgate.core.errors import Invalid

if TYPE_CHECKING:
    from gresgate.commands.status import Status
    from gresgate.core.report.explanation import Explanation
    from gresgate.kube.client import Kube

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", show_default="the context's")]
Everywhere = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")]


def explain(
    pod: Annotated[str | None, typer.Argument(show_default="every pod that waits")] = None,
    file: Annotated[str | None, typer.Option("--filename", "-f", help="Manifests to try, or - for stdin.")] = None,
    namespace: Namespace = None,
    everywhere: Everywhere = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Say why a pod waits, and what to do. With -f, say what would happen, and exit with 1 on a refusal."""
    from gresgate.commands.explain import as_text, explain_pods, explain_template
    from gresgate.commands.manifests import templates_in
    from gresgate.kube.credentials import default_namespace

    with reporting():
        if pod and file:
            raise Invalid("give either a pod or -f")
        templates = templates_in(_contents(file), file) if file else None

    async def work(kube: "Kube") -> list["Explanation"]:
        here = namespace or default_namespace(kubeconfig_of(kubeconfig), context)
        if templates:
            return [await explain_template(kube, here, template) for template in templates]
        return await explain_pods(
            kube, None if everywhere else here, pod and pod.removeprefix("pod/").removeprefix("pods/")
        )

    explanations = with_cluster(kubeconfig, context, work)
    single = len(explanations) == 1 and (pod or file)
    emit(output, explanations[0] if single else {"items": explanations}, as_text(explanations))
    raise typer.Exit(int(any(explanation.reason == "Refused" for explanation in explanations)))


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Draw it again on each change.")] = False,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="Whose queue.", show_default="all")] = None,
    everywhere: Everywhere = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Show pools, nodes, each GPU's slots with their owners, and the queue."""
    from gresgate.commands.status import StatusReader, drawn
    from gresgate.kube.credentials import default_namespace

    def show(seen: "Status") -> None:
        if watch and output is Format.TEXT and sys.stdout.isatty():
            typer.echo("\x1b[2J\x1b[H", nl=False)
        elif watch and output is not Format.JSON:
            typer.echo("---")
        emit(output, seen, drawn(seen))

    async def work(kube: "Kube") -> None:
        reader, own = StatusReader(kube), default_namespace(kubeconfig_of(kubeconfig), context)
        await (reader.open(None, None) if everywhere else reader.open(namespace, own))
        if watch:
            await reader.watch(show)
        show(reader.status())

    with_cluster(kubeconfig, context, work)


def doctor(
    config: Annotated[
        Path | None, typer.Option(help="A configuration to check.", show_default="the installed one")
    ] = None,
    slurm_url: SlurmUrl = None,
    slurm_token_file: SlurmTokenFile = None,
    namespace: Home = names.NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TEXT,
    run_pods: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="Also run one real pod of this image through each path.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for each of those pods.")] = 120,
) -> None:
    """Check the cluster and Slurm, before or after installing. Exit with 1 if a check fails."""
    from gresgate.commands.doctor.examination import examine
    from gresgate.commands.doctor.findings import as_text
    from gresgate.commands.doctor.trial import Trial

    overrides, trial = slurm_overrides(slurm_url, slurm_token_file), Trial(run_pods, timeout) if run_pods else None
    findings = with_cluster(kubeconfig, context, lambda kube: examine(kube, namespace, config, overrides, trial))
    emit(output, {"findings": findings}, as_text(findings))
    raise typer.Exit(int(any(finding.result == "failure" for finding in findings)))


def _contents(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Invalid(f"{file}: {error.strerror}") from None
