"""Checks gres.conf for the nodes whose whole GPUs the agent hands out: AutoDetect, and the order of File=."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gresgate.commands.doctor.findings import Finding
from gresgate.commands.doctor.slurm_setup import Setup
from gresgate.commands.terminal import some
from gresgate.core.mig.gpu_node import GpuNode, GpuOrder
from gresgate.core.mig.gpu_order import gpu_map
from gresgate.slurm.api import SlurmError
from gresgate.slurm.gres_conf import DeclaredGpus, declared_gpus, read_lines

AUTO_DETECT, FILE_ORDER = "slurm-autodetect", "slurm-file-order"
_WHERE = "Run this where SLURM_CONF names the cluster's slurm.conf, with the nodes' gres.conf beside it"


def gres_conf(setup: Setup, cluster: str) -> Iterator[Finding]:
    if not (records := setup.shared_with_slurmd):
        return
    lending = [name for name, record in records.items() if record.spec.on_demand]
    try:
        path = _find(setup.configuration, cluster)
        lines = list(read_lines(path))
        declared = {name: declared_gpus(lines, name, setup.gpu_types(name)) for name in records}
    except SlurmError as error:
        unseen = f"gres.conf cannot be seen from here: {error}"
        if lending:
            by_hand = f"see that it gives {some(lending)} AutoDetect=off and File="
            yield Finding(AUTO_DETECT, "skipped", unseen, f"{_WHERE}, or {by_hand}.")
        yield Finding(FILE_ORDER, "skipped", unseen, f"{_WHERE}, or compare the order of File= with gpuOrder.")
        return
    if lending:
        yield _auto_detect(path, {name: declared[name] for name in lending})
    yield from _file_order(path, declared, records)


def _find(configuration: Mapping[str, str], cluster: str) -> Path:
    """Returns the gres.conf beside this cluster's slurm.conf. The one on this machine may be another cluster's."""
    for candidate in filter(None, (os.environ.get("SLURM_CONF"), configuration.get("SLURM_CONF"))):
        with suppress(SlurmError):
            if any(line.get("clustername", "?").lower() == cluster.lower() for line in read_lines(Path(candidate))):
                return Path(candidate).with_name("gres.conf")
    raise SlurmError("Slurm does not serve it, and no slurm.conf of this cluster was found on this machine")


def _auto_detect(path: Path, declared: Mapping[str, DeclaredGpus]) -> Finding:
    if detecting := [name for name, gpus in declared.items() if gpus.auto_detect != "off"]:
        message = f"{path} has AutoDetect on for {some(detecting)}, so a slurmd that starts during a loan counts slices"
        fix = f"List the GPUs: `NodeName={min(detecting)} AutoDetect=off Name=gpu File=/dev/nvidia[0-N]`."
        return Finding(AUTO_DETECT, "failure", message, fix)
    if unlisted := [name for name, gpus in declared.items() if not gpus.files]:
        fix = "If the nodes have a gres.conf of their own, see that it has AutoDetect=off and File=. Else add those."
        return Finding(AUTO_DETECT, "warning", f"{path} has no File= for the GPUs of {some(unlisted)}", fix)
    return Finding(AUTO_DETECT, "ok", f"{path} has AutoDetect off and File= for {len(declared)} lending node(s)")


def _file_order(path: Path, declared: Mapping[str, DeclaredGpus], records: Mapping[str, GpuNode]) -> Iterator[Finding]:
    """Compares the GPUs that gres.conf puts at each index with those that gresgate takes to be there."""
    wrong: dict[str, list[str]] = {}
    unknown = []
    for name, record in records.items():
        slurms, ours = _uuids(declared[name], record), gpu_map(record).uuids
        if not (slurms and ours):
            unknown.append(name)
        elif slurms != ours:
            wrong.setdefault(_fix(slurms, record), []).append(name)
    for fix, nodes in wrong.items():
        message = f"{path} numbers the GPUs of {some(nodes)} otherwise than gresgate, so a GPU can be given out twice"
        yield Finding(FILE_ORDER, "failure", message, fix)
    if unknown:
        message = f"{path} and the agent's report do not tell the order of the GPUs of {some(unknown)}"
        yield Finding(FILE_ORDER, "skipped", message, "Mend gpu-order first, and list each GPU as File=/dev/nvidiaN.")
    elif not wrong:
        yield Finding(FILE_ORDER, "ok", f"{path} numbers the GPUs of {len(records)} node(s) as gresgate does")


def _uuids(declared: DeclaredGpus, record: GpuNode) -> tuple[str, ...]:
    """Returns the node's GPUs by Slurm's index, or none if gres.conf does not tell. NVML lists them in PCI order."""
    if declared.auto_detect != "off":
        return _in_order(record, "PCI") if declared.auto_detect == "nvml" else ()
    by_minor = {str(gpu.minor): gpu.uuid for gpu in record.status.gpus}
    minors = [re.search(r"/nvidia(\d+)$", file) for file in declared.files]
    return tuple(by_minor.get(minor[1], "") for minor in minors if minor) if all(minors) else ()


def _in_order(record: GpuNode, order: GpuOrder) -> tuple[str, ...]:
    gpus = sorted(record.status.gpus, key=lambda gpu: gpu.bus_id if order == "PCI" else gpu.minor or 0)
    return tuple(gpu.uuid for gpu in gpus)


def _fix(slurms: tuple[str, ...], record: GpuNode) -> str:
    orders: tuple[GpuOrder, ...] = ("DeviceFile", "PCI")
    for order in orders:
        if slurms == _in_order(record, order):
            return f"Set gpuOrder: {order} in GpuPool {record.spec.pool}."
    return f"List each GPU's File= in ascending order, and set gpuOrder: DeviceFile in GpuPool {record.spec.pool}."
