"""Checks of Slurm, through slurmrestd and, for what that does not tell, through scontrol."""

import asyncio
import re
import shutil
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence

import jwt

from gresgate.config import SlurmSettings
from gresgate.console.doctor.findings import Finding, some
from gresgate.core import names
from gresgate.core.node import Node
from gresgate.core.slurm_nodes import NodeMap
from gresgate.slurm.api import SlurmError
from gresgate.slurm.rest import RestSlurm
from gresgate.slurm.tokens import current_token

_TOKEN_WARNING_SECONDS = 7 * 86400
_NEW_TOKEN = "Make a new one as SlurmUser with `scontrol token lifespan=...`, or give slurm.keyFile."


async def slurm(settings: SlurmSettings, nodes: Sequence[Node], carved: Collection[str]) -> AsyncIterator[Finding]:
    if settings.backend == "rest":
        async for finding in _over_rest(settings, nodes, carved):
            yield finding
    else:
        yield Finding("slurm", "skipped", "Only slurmrestd can be checked", "Try `sinfo` where gresgate runs.")
    for finding in tuning(await _configuration(settings.timeout_seconds), settings):
        yield finding


def tuning(configuration: Mapping[str, str], settings: SlurmSettings) -> Iterator[Finding]:
    kill_wait, assumed = re.match(r"\d+", configuration.get("KillWait", "")), settings.kill_wait_seconds
    if kill_wait is None:
        fix = f"Run this where scontrol works, or see that KillWait is at least {assumed} and batch_sched_delay=0."
        yield Finding("slurm-tuning", "skipped", "slurmrestd does not tell KillWait or the scheduling delay", fix)
        return
    if int(kill_wait[0]) < assumed:
        message = (
            f"KillWait is {kill_wait[0]} s and gresgate assumes {assumed} s, so a successor may overlap with a pod"
        )
        yield Finding("slurm-kill-wait", "failure", message, f"Set slurm.killWaitSeconds to {kill_wait[0]}.")
    else:
        yield Finding("slurm-kill-wait", "ok", f"{kill_wait[0]} s")
    if "batch_sched_delay=0" in configuration.get("SchedulerParameters", "").split(","):
        yield Finding("slurm-delay", "ok", "Jobs are scheduled as they arrive")
    else:
        fix = "Add batch_sched_delay=0 to SchedulerParameters."
        yield Finding("slurm-delay", "warning", "Each job waits for up to 3 s before it is scheduled", fix)


async def _over_rest(settings: SlurmSettings, nodes: Sequence[Node], carved: Collection[str]) -> AsyncIterator[Finding]:
    try:
        yield _token(settings)
    except SlurmError as error:
        yield Finding("slurm-token", "skipped", str(error), "Give a token here with --slurm-token-file.")
        return
    async with RestSlurm(settings) as api:
        try:
            mapped, partitions = NodeMap(await api.nodes(), nodes), await api.partitions()
        except SlurmError as error:
            fix = _NEW_TOKEN if "token" in str(error) else "See that slurmctld and slurmrestd run, and check slurm.url."
            yield Finding("slurm", "failure", str(error), fix)
            return
        yield Finding("slurm", "ok", f"{settings.url} answers, with API v0.0.{api.version}")
    if unknown := {name for tenant in settings.tenants.values() for name in tenant.partitions or ()} - set(partitions):
        fix = f"In slurm.tenants, choose from {', '.join(partitions)}."
        yield Finding("slurm-partitions", "failure", f"Slurm has no partition {some(unknown)}", fix)
    else:
        yield Finding("slurm-partitions", "ok", some(partitions))
    for finding in _nodes(mapped, carved, settings.mig_gres):
        yield finding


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


def _nodes(mapped: NodeMap, carved: Collection[str], mig_gres: str) -> Iterator[Finding]:
    fix = f"Give each node its name in Slurm with the label {names.SLURM_NAME_LABELS[0]}."
    if twice := mapped.in_slurm - mapped.slurm_names.keys():
        yield Finding("slurm-node-names", "failure", f"{some(twice)} answer to the same name", fix)
    elif not mapped.nodes:
        yield Finding("slurm-node-names", "failure", "No node of Slurm's is a node of Kubernetes", fix)
    else:
        yield Finding("slurm-node-names", "ok", f"{len(mapped.nodes)} of Slurm's {len(mapped.slurm_nodes)} match")

    def units(name: str, kind: str) -> int:
        return sum(gres.units for gres in mapped.slurm_nodes[name].gres if gres.name == kind)

    if lacking := [name for name, node in mapped.nodes.items() if node.name in carved and not units(name, mig_gres)]:
        fix = f"Declare a count-only GRES {mig_gres}, with one unit a compute slice."
        yield Finding("slurm-gres", "failure", f"The carved node(s) {some(lacking)} lack the GRES {mig_gres}", fix)
    if differing := [name for name, node in mapped.nodes.items() if node.whole_gpus not in (0, units(name, "gpu"))]:
        fix = "Make Gres=gpu:N in slurm.conf agree with what the device plugin advertises."
        yield Finding("slurm-gres", "warning", f"The two count the GPUs of {some(differing)} differently", fix)
    if not (lacking or differing):
        yield Finding("slurm-gres", "ok", "Slurm and Kubernetes agree")
    if external := [name for name in mapped.nodes if mapped.slurm_nodes[name].external]:
        message = f"{some(external)} run no slurmd, so a successor can overlap with a pod that is stopping"
        yield Finding("slurm-external", "warning", message, "Give their partitions a GraceTime, or run slurmd there.")


async def _configuration(seconds: float) -> dict[str, str]:
    if (scontrol := shutil.which("scontrol")) is None:
        return {}
    process = await asyncio.create_subprocess_exec(scontrol, "show", "config", stdout=PIPE, stderr=DEVNULL)
    try:
        output, _ = await asyncio.wait_for(process.communicate(), seconds)
    except TimeoutError:
        process.kill()
        await process.wait()
        return {}
    return dict(re.findall(r"^(\w+) *= (.*)$", output.decode(errors="replace"), re.MULTILINE))
