"""The command that adds up what was used."""

import time
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, cast

import typer

from gresgate.cli.connection import Context, Home, Kubeconfig, SlurmTokenFile, SlurmUrl, slurm_overrides, with_cluster
from gresgate.cli.running import Format, emit, reporting
from gresgate.core import durations, names
from gresgate.core.errors import Invalid, RemoteError, suggestion

if TYPE_CHECKING:
    from gresgate.cluster.usage import Usage
    from gresgate.core.report.usage import Key
    from gresgate.kube.client import Kube

_MOST_DAYS = 400


class UsageFormat(StrEnum):
    TEXT = "text"
    CSV = "csv"
    JSON = "json"
    YAML = "yaml"


def usage(
    by: Annotated[
        str, typer.Option(help="Some of namespace, user, account, pool and profile, with commas.")
    ] = "namespace",
    since: Annotated[
        str, typer.Option(help="A date or a time, in UTC unless it says otherwise, or an age like 7d.")
    ] = "30d",
    until: Annotated[str | None, typer.Option(help="The same.", show_default="now")] = None,
    output: Annotated[UsageFormat, typer.Option("--output", "-o", help="The format of the report.")] = UsageFormat.TEXT,
    prometheus_url: Annotated[
        str | None, typer.Option(help="Prometheus, as it is reached from here.", show_default="the installed one")
    ] = None,
    slurm_url: SlurmUrl = None,
    slurm_token_file: SlurmTokenFile = None,
    namespace: Home = names.NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Add up GPU-hours, slice-hours, waits and idle loans, from Slurm's accounting and from Prometheus."""
    from gresgate.commands.usage import Report, as_csv, as_text
    from gresgate.core.report.usage import rows_of

    with reporting():
        keys, (start, end) = _keys(by), _period(since, until, int(time.time()))
    overrides = slurm_overrides(slurm_url, slurm_token_file)
    overrides |= {"GRESGATE__PROMETHEUS_URL": prometheus_url} if prometheus_url else {}
    used = with_cluster(kubeconfig, context, lambda kube: _read(kube, namespace, overrides, start, end), RemoteError)
    report = Report(start, end, keys, rows_of(used.spans, keys, start, end), used.missing)
    if output is UsageFormat.CSV:
        typer.echo(as_csv(report), nl=False)
    else:
        emit(Format(output), report, as_text(report))
    for gap in used.missing:
        typer.echo(f"{gap}.", err=True)


async def _read(kube: "Kube", namespace: str, overrides: dict[str, str], start: int, end: int) -> "Usage":
    from gresgate.cluster.usage import read_usage
    from gresgate.commands.installed import installed_settings
    from gresgate.commands.switches import not_installed
    from gresgate.core.mig.gpu_node import GpuNode
    from gresgate.core.objects.node import Node, NodeManifest
    from gresgate.kube import paths
    from gresgate.service import slurm_backend

    with TemporaryDirectory() as scratch:
        if (settings := await installed_settings(kube, namespace, overrides, Path(scratch))) is None:
            raise await not_installed(kube, namespace)
        nodes, records = await kube.all(paths.NODES, NodeManifest), await kube.all(paths.GPU_NODES, GpuNode)
        async with slurm_backend(settings.slurm) as slurm:
            return await read_usage(settings, slurm, map(Node.of, nodes), records, start, end)


def _keys(by: str) -> list["Key"]:
    from gresgate.core.report.usage import KEYS

    words = list(dict.fromkeys(word.strip().lower() for word in by.split(",")))
    for word in words:
        if word not in KEYS:
            raise Invalid(f"--by {word!r}: {suggestion(word, KEYS)}")
    return cast(list["Key"], words)


def _period(since: str, until: str | None, now: int) -> tuple[int, int]:
    start, end = _moment("--since", since, now), min(_moment("--until", until, now), now) if until else now
    if not 0 < end - start <= _MOST_DAYS * 86400:
        raise Invalid(f"--since must come before --until and before now, by at most {_MOST_DAYS} days")
    return start, end


def _moment(option: str, text: str, now: int) -> int:
    try:
        if text.strip()[-1:].isalpha() and text.strip()[-1] != "Z":
            return now - 60 * durations.minutes(text)
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise Invalid(f"{option} {text!r} is none of 2026-11-01, 2026-11-01T08:00 and an age like 7d") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
