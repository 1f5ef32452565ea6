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
from gresgate.core.reasons import Reason

if TYPE_CHECKING:
    from gresgate.core.report.explanation import Explanation
    from gresgate.core.report.status import Status
    from gresgate.kube.client import Kube

_MISTAKES = (Reason.REFUSED, Reason.MISSPELT, Reason.SLURM_REFUSED, Reason.NO_SLURM_NODE)

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", show_default="the context's")]
Everywhere = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")]


def explain(
    pod: Annotated[
        str | None,
        typer.Argument(metavar="[POD | KIND/NAME | node/NAME | SLURM_JOB_ID]", show_default="all that waits"),
    ] = None,
    file: Annotated[str | None, typer.Option("--filename", "-f", help="Manifests to try, or - for stdin.")] = None,
    namespace: Namespace = None,
    everywhere: Everywhere = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Say why a pod waits or was ended. With -f, say what would happen, and exit with 1 on a mistake."""
    from gresgate.commands.explain import Explainer
    from gresgate.commands.explain_text import as_text
    from gresgate.commands.forecast import explain_template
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
        return await Explainer(kube, None if everywhere else here, groups=output is Format.TEXT).explain(pod)

    explanations = with_cluster(kubeconfig, context, work)
    is_workload = "/" in (pod or "").removeprefix("pod/").removeprefix("pods/").removeprefix("node/")
    single = len(explanations) == 1 and (pod or file) and not is_workload
    emit(output, explanations[0] if single else {"items": explanations}, as_text(explanations))
    mistakes = (each.reason in _MISTAKES or each.warnings for each in explanations)
    raise typer.Exit(int(bool(file) and any(mistakes)))


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Draw it again on each change.")] = False,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only its pods.", show_default="all")
    ] = None,
    user: Annotated[str, typer.Option(help="Only what this Slurm user has or waits for.", show_default=False)] = "",
    node: Annotated[str, typer.Option(help="Only this node.", show_default=False)] = "",
    pool: Annotated[str, typer.Option(help="Only this GpuPool's nodes.", show_default=False)] = "",
    everywhere: Everywhere = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Show who has each GPU, and the pods and Slurm jobs that wait. A large cluster gets a summary."""
    from gresgate.commands.status import StatusReader, check_names
    from gresgate.commands.status_drawing import drawn
    from gresgate.core.report.status import Query
    from gresgate.kube.credentials import default_namespace

    def show(seen: "Status") -> None:
        if watch and output is Format.TEXT and sys.stdout.isatty():
            typer.echo("\x1b[2J\x1b[H", nl=False)
        elif watch and output is not Format.JSON:
            typer.echo("---")
        emit(output, seen, drawn(seen))

    async def work(kube: "Kube") -> None:
        # As in the first release, JSON and YAML list every node whatever the namespace.
        query = Query("" if everywhere else namespace or "", user, node, pool, every_node=output is not Format.TEXT)
        summarized = output is Format.TEXT and query == Query()
        await check_names(kube, query)
        reader = StatusReader(kube, None if everywhere else default_namespace(kubeconfig_of(kubeconfig), context))
        if watch:
            await reader.watch(query, summarized, show)
        seen = await reader.read(query, summarized)
        if node and not (seen.nodes or seen.hidden or query.looks_at_holders or pool):
            raise Invalid(f"there is no node {node!r} with GPUs")
        show(seen)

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
