"""Checks that Slurm and Kubernetes have the same nodes, with the same GPUs."""

from collections.abc import Iterator

from gresgate.commands.doctor.findings import Finding
from gresgate.commands.doctor.slurm_setup import Setup
from gresgate.commands.terminal import some
from gresgate.core import names


def common_nodes(setup: Setup) -> Iterator[Finding]:
    mapped = setup.nodes
    fix = f"Give each node its name in Slurm with the label {names.SLURM_NAME_LABELS[0]}."
    if twice := mapped.in_slurm - mapped.slurm_names.keys():
        yield Finding("slurm-node-names", "failure", f"{some(twice)} answer to the same name", fix)
    elif not mapped.nodes:
        yield Finding("slurm-node-names", "failure", "No node of Slurm's is a node of Kubernetes", fix)
    else:
        yield Finding("slurm-node-names", "ok", f"{len(mapped.nodes)} of Slurm's {len(mapped.slurm_nodes)} match")
    yield from _gres(setup)
    if external := [name for name in mapped.nodes if mapped.slurm_nodes[name].external]:
        message = f"{some(external)} run no slurmd, so a successor can overlap with a pod that is stopping"
        yield Finding("slurm-external", "warning", message, "Give their partitions a GraceTime, or run slurmd there.")


def _gres(setup: Setup) -> Iterator[Finding]:
    nodes, mig = setup.nodes.nodes, setup.settings.mig_gres
    sliced = [name for name, record in setup.records.items() if record.spec.carve or name in setup.lending]
    whole = {name: node.whole_gpus for name, node in nodes.items() if node.whole_gpus}
    whole |= {name: len(record.status.gpus) for name, record in setup.shared.items() if record.status.gpus}
    if lacking := [name for name in sliced if not setup.units(name, mig)]:
        fix = (
            f"With N compute slices on the node, add {mig}:N to Gres= on its line in slurm.conf, and "
            f"`NodeName={min(lacking)} Name={mig} Count=N Flags=CountOnly` to gres.conf."
        )
        yield Finding(
            "slurm-gres", "failure", f"The node(s) {some(lacking)} serve slices, and lack the GRES {mig}", fix
        )
    if differing := [name for name, gpus in whole.items() if gpus != setup.units(name, "gpu")]:
        first = min(differing)
        fix = f"Kubernetes finds {whole[first]} on {first}, so slurm.conf needs Gres=gpu:{whole[first]}."
        yield Finding("slurm-gres", "warning", f"The two count the GPUs of {some(differing)} differently", fix)
    if not (sliced or whole):
        message = "No node of Slurm's is carved or has GPUs in Kubernetes yet"
        yield Finding("slurm-gres", "skipped", message, "Run this again once a device plugin or a GpuPool serves one.")
    elif not (lacking or differing):
        message = f"The two count the GPUs of {len(whole)} node(s) alike, and {len(sliced)} with slices have {mig}"
        yield Finding("slurm-gres", "ok", message)
