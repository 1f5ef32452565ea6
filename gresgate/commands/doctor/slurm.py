"""Checks of Slurm, through slurmrestd and, for what that does not tell, through scontrol."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jwt

from gresgate.commands.doctor import slurm_loans, slurm_slices, slurm_tenants
from gresgate.commands.doctor.findings import Finding
from gresgate.commands.doctor.slurm_gres_conf import gres_conf
from gresgate.commands.doctor.slurm_nodes import common_nodes
from gresgate.commands.doctor.slurm_setup import MANUAL, Setup, configuration_from_scontrol
from gresgate.commands.doctor.slurm_tuning import accounting, epilog, tuning
from gresgate.config import SlurmSettings
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.node import Node
from gresgate.core.slurm.nodes import NodeMap
from gresgate.slurm.api import SlurmError
from gresgate.slurm.inspection import Cluster, read_associations, read_cluster, read_configuration, read_partitions
from gresgate.slurm.rest import RestSlurm
from gresgate.slurm.tokens import current_token
from gresgate.slurm.transport import NotServed, Transport
from gresgate.slurm.trial import try_job
from gresgate.slurm.wire import States

OLDEST_RELEASE = "23.11.5"  # the first with jobs/state
_TOKEN_WARNING_SECONDS = 7 * 86400
_NEW_TOKEN = f"Make a new one as SlurmUser with `scontrol token lifespan=2592000`, or give slurm.keyFile. See {MANUAL}."
_UPGRADE = f"gresgate needs Slurm {OLDEST_RELEASE} or later"


async def slurm(settings: SlurmSettings, nodes: Sequence[Node], records: Sequence[GpuNode]) -> AsyncIterator[Finding]:
    shared = [record for record in records if record.spec.slurm and record.spec.slurm.slurmd_start_time]
    for finding in slurm_loans.loan_settings(settings, [record.key for record in shared if record.spec.on_demand]):
        yield finding
    if settings.backend == "rest":
        async for finding in _through_slurmrestd(settings, nodes, records):
            yield finding
        return
    yield Finding("slurm", "skipped", "Only slurmrestd can be checked", "Try `sinfo` where gresgate runs.")
    configuration = await configuration_from_scontrol(settings.timeout_seconds)
    for finding in (*tuning(configuration, settings), *epilog(configuration, [record.key for record in shared])):
        yield finding


async def _through_slurmrestd(
    settings: SlurmSettings, nodes: Sequence[Node], records: Sequence[GpuNode]
) -> AsyncIterator[Finding]:
    try:
        token = _token(settings)
    except SlurmError as error:
        yield Finding("slurm-token", "skipped", str(error), "Give a token here with --slurm-token-file.")
        yield Finding(
            "slurm", "skipped", "Nothing of Slurm's can be checked without a token", "Mend slurm-token first."
        )
        return
    async with RestSlurm(settings) as api:
        cluster = Cluster()
        try:
            cluster = await read_cluster(api.transport)
            await api.transport.call("states", "GET", "jobs/state/", States)
            mapped = NodeMap(await api.nodes(), nodes)
        except SlurmError as error:
            if token.result != "ok":  # its expiry alone does not show that a token is good
                yield token
            yield _no_answer(error, cluster)
            yield Finding(
                "slurm-setup", "skipped", "Nodes, tenants and slurm.conf were not checked", "Mend slurm first."
            )
            return
        yield token
        served = f"Slurm {cluster.release} and " if cluster.release else ""
        yield Finding("slurm", "ok", f"{settings.url} answers, with {served}API v0.0.{api.version}")
        async for finding in _setup(api.transport, settings, cluster, mapped, records):
            yield finding


async def _setup(
    transport: Transport, settings: SlurmSettings, cluster: Cluster, mapped: NodeMap, records: Sequence[GpuNode]
) -> AsyncIterator[Finding]:
    configuration = await _configuration(transport, cluster, settings.timeout_seconds)
    named = {mapped.slurm_names[record.key]: record for record in records if record.key in mapped.slurm_names}
    setup = Setup(settings, mapped, {}, configuration, named)
    for finding in (
        *common_nodes(setup),
        *tuning(configuration, settings),
        *epilog(configuration, setup.shared_with_slurmd),
        *gres_conf(setup, cluster.name),
    ):
        yield finding
    if cluster.has_accounting:
        yield accounting(configuration, [gres for gres in ("gpu", settings.mig_gres) if setup.nodes_with(gres)])
    try:
        setup = replace(setup, partitions=await read_partitions(transport))
    except SlurmError as error:
        fix = "See that slurmdbd runs, which slurmrestd needs to list partitions." if cluster.has_accounting else ""
        yield Finding("slurm-partitions", "failure", str(error), fix or "See that slurmctld runs.")
        yield Finding(slurm_tenants.CHECK, "skipped", "No job was tried", "Mend slurm-partitions first.")
        return
    async for finding in slurm_tenants.tenants(setup, partial(try_job, transport)):
        yield finding
    if settings.loans and setup.lending:
        yield await slurm_loans.try_a_loan(setup, transport, cluster, settings.loans)
    if setup.nodes_with(settings.mig_gres):
        yield await _slices(transport, cluster, setup)


async def _slices(transport: Transport, cluster: Cluster, setup: Setup) -> Finding:
    try:
        associations = await read_associations(transport, cluster.name) if cluster.has_accounting else None
        return await slurm_slices.slices_are_for_pods(setup, partial(try_job, transport), associations)
    except NotServed:
        fix = "Start slurmrestd with `-s slurmctld,slurmdbd`."
        return Finding(slurm_slices.CHECK, "skipped", "slurmrestd does not tell who else uses Slurm", fix)
    except SlurmError as error:
        fix = "Use a token of SlurmUser, and see that slurmdbd.conf has the same AuthAlt lines as slurm.conf."
        return Finding(slurm_slices.CHECK, "skipped", str(error), fix)


async def _configuration(transport: Transport, cluster: Cluster, seconds: float) -> dict[str, str]:
    """Reads slurm.conf, or returns nothing if it cannot. The scontrol of this machine may be another cluster's."""
    with suppress(SlurmError):
        return await read_configuration(transport)
    local = await configuration_from_scontrol(seconds) if cluster.name else {}
    return local if local.get("ClusterName") == cluster.name else {}


def _no_answer(error: SlurmError, cluster: Cluster) -> Finding:
    if isinstance(error, NotServed) and cluster.release:
        message = f"Slurm {cluster.release} does not serve jobs/state, which gresgate polls"
        return Finding("slurm", "failure", message, f"Upgrade: {_UPGRADE}.")
    if "token" in str(error):
        return Finding("slurm", "failure", str(error), _NEW_TOKEN)
    fix = f"See that slurmctld and slurmrestd run, and check slurm.url. {_UPGRADE}."
    return Finding("slurm", "failure", str(error), fix)


def _token(settings: SlurmSettings) -> Finding:
    try:
        left = jwt.decode(current_token(settings), options={"verify_signature": False})["exp"] - time.time()
    except (jwt.PyJWTError, KeyError, TypeError):
        return Finding("slurm-token", "failure", "It is not a token with an expiry", _NEW_TOKEN)
    if settings.key_file:
        return Finding("slurm-token", "ok", "gresgate signs its own")
    if left < _TOKEN_WARNING_SECONDS:
        message = f"It expires in {left / 3600:.1f} hours" if left > 0 else "It has expired"
        return Finding("slurm-token", "warning" if left > 0 else "failure", message, _NEW_TOKEN)
    return Finding("slurm-token", "ok", f"Valid for {left // 86400:.0f} more days")
