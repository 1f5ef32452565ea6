"""Checks of the nodes whose whole GPUs the agent hands out, as far as their GpuNodes tell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gresgate.commands.doctor.findings import Finding, Result
from gresgate.commands.doctor.slurm_setup import MANUAL
from gresgate.commands.terminal import some
from gresgate.config import Settings
from gresgate.core.mig.gpu_node import Gpu, GpuNode, GpuState
from gresgate.core.mig.gpu_order import gpu_map
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.slurm.loans import has_fence


def sharing(settings: Settings, pools: Sequence[GpuPool], records: Sequence[GpuNode]) -> Iterator[Finding]:
    shared = [record for record in records if record.spec.whole_gpus]
    reported = [record for record in shared if record.status.gpus]  # the check `agents` names the others
    in_slurm = [record for record in reported if record.spec.in_slurm]
    yield from _pools(pools)
    yield from _namespaces(settings, shared)
    if reported:
        yield from _modes(reported)
    if in_slurm:
        yield from _order(in_slurm)
        yield from _fence(in_slurm)


def _pools(pools: Iterable[GpuPool]) -> Iterator[Finding]:
    for pool in pools:
        edit = f"With `kubectl edit gpupool {pool.key}`"
        if pool.spec.whole_gpus == "Agent" and pool.spec.mig == "Dynamic":
            message = f"GpuPool {pool.key} has wholeGpus: Agent, but mig: Dynamic leaves it no whole GPU"
            yield Finding("pools", "failure", message, f"{edit}, set mig: OnDemand, or take wholeGpus out.")
        elif pool.spec.agent_has_whole_gpus and pool.spec.provision:
            message = f"GpuPool {pool.key} creates no nodes, for its whole GPUs come from the agent"
            yield Finding("pools", "failure", message, f"{edit}, move provision to a GpuPool of its own.")


def _namespaces(settings: Settings, shared: Sequence[GpuNode]) -> Iterator[Finding]:
    tenants = settings.slurm.tenants if settings.slurm else {}
    served = {record.spec.in_slurm for record in shared}
    for in_slurm, namespaces, setting in (
        (True, [name for name, tenant in tenants.items() if tenant.whole_gpus == "Agent"], "their wholeGpus: Agent"),
        (False, [name for name in settings.whole_gpu_namespaces if name not in tenants], "wholeGpuNamespaces"),
    ):
        where = "in Slurm" if in_slurm else "outside Slurm"
        if namespaces and in_slurm in served:
            yield Finding("whole-gpus", "ok", f"The agent serves {some(namespaces)} on nodes {where}")
        elif namespaces:
            message = f"The agent hands out whole GPUs on no node {where}, so {some(namespaces)} get none"
            fix = f"Select such a node with a GpuPool that has wholeGpus: Agent or mig: OnDemand, or drop {setting}."
            yield Finding("whole-gpus", "failure", message, fix)


def _modes(records: Sequence[GpuNode]) -> list[Finding]:
    gpus_with: defaultdict[tuple[Result, str, str], list[str]] = defaultdict(list)
    for record in records:
        for gpu in record.status.gpus:
            if gpu.state is GpuState.READY and (fault := _mode_fault(record, gpu)):
                gpus_with[fault].append(f"GPU {gpu.index} of {record.key}")
    findings = [
        Finding("gpu-mode", result, f"{some(gpus)}: {what}", fix) for (result, what, fix), gpus in gpus_with.items()
    ]
    return findings or [Finding("gpu-mode", "ok", f"No GPU of {len(records)} shared node(s) is stuck in its MIG mode")]


def _mode_fault(record: GpuNode, gpu: Gpu) -> tuple[Result, str, str] | None:
    spec, cause = record.spec, f" ({gpu.fixed})" if gpu.fixed else ""
    if gpu.whole and gpu.fixed and spec.on_demand:
        fix = "It still serves whole. To carve a GPU that needs a reset, put its node in a pool with mig: Dynamic."
        return "warning", f"MIG cannot be turned on{cause}", fix
    in_use = any(held.gpu == gpu.uuid for held in spec.loans) or any(held.gpu == gpu.uuid for held in spec.allocations)
    if gpu.whole or in_use:
        return None
    fix = (
        "On the node, stop what holds the GPU open and destroy any slices that are not gresgate's. "
        "If it needs a reset: nvidia-smi -i GPU -mig 0 && nvidia-smi -i GPU --gpu-reset"
    )
    if spec.in_slurm:
        return "failure", f"MIG is on with no loan{cause}, so a Slurm job would get a GPU that it cannot use", fix
    return None if spec.on_demand else ("warning", f"MIG is on{cause}, so no pod can have it whole", fix)


def _order(records: Sequence[GpuNode]) -> list[Finding]:
    nodes_with = defaultdict(list)
    for record in records:
        if doubt := gpu_map(record).doubt:
            nodes_with[doubt].append(record.key)
    findings = [
        Finding("gpu-order", "failure", f"No pod can have a GPU of {some(nodes)}", f"{doubt[0].upper()}{doubt[1:]}.")
        for doubt, nodes in nodes_with.items()
    ]
    return findings or [Finding("gpu-order", "ok", f"Each of Slurm's indices names one GPU, on {len(records)} node(s)")]


def _fence(records: Sequence[GpuNode]) -> Iterator[Finding]:
    """Looks for the agent's proof that gresgate's Epilog runs, which only the end of a job can give."""
    check, proven, external = "slurm-fence", [], []
    lacking: list[str] = []
    untried: list[str] = []
    for record in records:
        started = record.spec.slurm.slurmd_start_time if record.spec.slurm else 0
        if has_fence(record):
            proven.append(record.key)
        elif started:
            (lacking if record.spec.epilog_tried_since == started else untried).append(record.key)
        elif record.spec.on_demand:
            external.append(record.key)
    if lacking:
        message = f"A job has ended on {some(lacking)} and gresgate's Epilog did not run, so no GPU is lent there"
        fix = f"Install it as in {MANUAL}, and run `scontrol reconfigure`."
        yield Finding(check, "failure", message, fix)
    if untried:
        message = f"gresgate's Epilog has not run on {some(untried)} since slurmd started"
        fix = f"Run `srun -w NODE true` for each, and this again 10 s later. If it stays, install it as in {MANUAL}."
        yield Finding(check, "warning", message, fix)
    if external:
        message = f"No slurmd has registered on {some(external)}, so there is no fence and no GPU is lent"
        yield Finding(check, "warning", message, "Run slurmd there, or give the pool wholeGpus: Agent and mig: None.")
    if proven and not (lacking or untried or external):
        yield Finding(check, "ok", f"gresgate's Epilog has run on {len(proven)} node(s) since slurmd started")
