"""Reads a period's use of GPUs from the stores that a site has: Slurm's accounting, and Prometheus for the rest."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import httpx
import msgspec

from gresgate.config import Settings, SlurmSettings
from gresgate.core.errors import RemoteError
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.node import Node
from gresgate.core.report.usage import Measure, Site, Span, Whose, spans_of_jobs, spans_of_samples
from gresgate.core.slurm.nodes import NodeMap
from gresgate.core.slurm.people import people_in
from gresgate.slurm.api import NoAccounting, Slurm, Surveying

_WINDOW_SECONDS = 6 * 3600  # of one read of the accounting, which bounds the size of a reply
_MOST_STEPS, _LEAST_STEP_SECONDS = 2000, 5
_TIMEOUT_SECONDS = 60


class PrometheusError(RemoteError):
    """Prometheus gave no answer."""


class Usage(NamedTuple):
    spans: list[Span]
    missing: list[str]  # what is not counted, and why


async def read_usage(
    settings: Settings, slurm: Slurm | None, nodes: Iterable[Node], records: Iterable[GpuNode], start: int, end: int
) -> Usage:
    usage = Usage([], [])
    if settings.slurm and isinstance(slurm, Surveying):
        site = _site(settings.slurm, NodeMap(await slurm.nodes(), nodes), records)
        try:
            for first in range(start, end, _WINDOW_SECONDS):
                last = min(first + _WINDOW_SECONDS, end)
                usage.spans.extend(spans_of_jobs(await slurm.survey.accounted(first, last), site, first, last))
        except NoAccounting:
            usage.missing.append("Slurm's jobs are not counted, for slurmrestd serves no accounting")
    elif settings.slurm:
        usage.missing.append("Slurm's jobs are not counted, for only the backend rest reads the accounting")
    if settings.prometheus_url:
        usage.spans.extend(await _from_prometheus(settings.prometheus_url, start, end))
    else:
        usage.missing.append("Pods without a Slurm job are not counted, for prometheusUrl is not set")
    return usage


def _site(slurm: SlurmSettings, nodes: NodeMap, records: Iterable[GpuNode]) -> Site:
    pools = {nodes.slurm_names.get(record.key): record.spec.pool for record in records}

    def runs_as(namespace: str, user: str) -> bool:
        people = people_in(slurm, namespace)
        return user == slurm.tenants[namespace].user or bool(people and people.includes(user))

    tenants_of = cache(lambda user: [namespace for namespace in slurm.tenants if runs_as(namespace, user)])
    return Site(slurm.mig_gres, tenants_of, lambda node: pools.get(node, ""))


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


class _Result(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct):
    data: _Result


async def _from_prometheus(url: str, start: int, end: int) -> list[Span]:
    """Takes the mean over the scrapes of all replicas, so that neither their number nor a restart changes a sum."""
    step = max(_LEAST_STEP_SECONDS, math.ceil((end - start) / _MOST_STEPS))
    scrapes = f"sum(count_over_time(gresgate_usage_is_current[{step}s]))"
    spans: list[Span] = []
    async with httpx.AsyncClient(base_url=url, timeout=_TIMEOUT_SECONDS) as http:

        async def query(expression: str) -> list[_Series]:
            period = {"query": expression, "start": start + step, "end": end + step - 1, "step": step}
            try:
                reply = (await http.post("api/v1/query_range", data=period)).raise_for_status()
                return msgspec.json.decode(reply.content, type=_Reply).data.result
            except Exception as error:  # for a reset while connecting, httpx raises none of its own errors
                cause = str(error).partition("\n")[0] or type(error).__name__
                raise PrometheusError(f"Prometheus does not answer: {cause}") from None

        observed = [int(at) for series in await query(scrapes) for at, _ in series.values]
        samples = f'sum_over_time(gresgate_usage{{job_in_slurm="false"}}[{step}s])'
        total = f"sum by (measure, pod_namespace, pool, profile) ({samples})"
        for series in await query(f"{total} / scalar({scrapes})"):
            labels, means = series.metric, {int(at): float(value) for at, value in series.values}
            whose = Whose(labels["pod_namespace"], pool=labels.get("pool", ""), profile=labels["profile"])
            spans += spans_of_samples(whose, msgspec.convert(labels["measure"], Measure), means, observed, step)
    return spans
