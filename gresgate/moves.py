"""Keeps modules and classes importable by the names that a release gave them. No other file knows the old names."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple


class Move(NamedTuple):
    to: str
    renamed: Mapping[str, str] = {}


# A package takes its modules along.
MOVES = {
    "cluster.job_board": Move("cluster.job_cache", {"JobBoard": "JobCache"}),
    "cluster.lease": Move("runtime.lease"),
    "cluster.listeners": Move("runtime.listeners"),
    "cluster.supervisor": Move("runtime.supervisor"),
    "cluster.turns": Move("runtime.turns"),
    "cluster.work": Move("runtime.work"),
    "console": Move("commands"),
    "console.switches": Move("commands.switches", {"Panel": "SwitchClient"}),
    "core.admission": Move("core.scheduling.cycle"),
    "core.advice": Move("core.report.advice"),
    "core.demand": Move("core.objects.demand"),
    "core.explanation": Move("core.report.explanation", {"standing_of": "verdict_of", "why_it_went": "why_deleted"}),
    "core.external_nodes": Move("core.slurm.external_nodes"),
    "core.gangs": Move("core.slurm.gangs"),
    "core.geometry": Move("core.mig.geometry"),
    "core.gpu_node": Move("core.mig.gpu_node"),
    "core.gpu_pool": Move("core.pools.gpu_pool"),
    "core.grants": Move("core.scheduling.grants", {"Obstacle": "UnusableGrant"}),
    "core.gres": Move("core.objects.gres"),
    "core.inventory": Move("core.scheduling.inventory"),
    "core.job_settings": Move("core.slurm.job_settings"),
    "core.job_spec": Move("core.slurm.job_spec", {"seat_for": "resources_for"}),
    "core.jobs": Move("core.slurm.jobs"),
    "core.manifest": Move("core.objects.manifest"),
    "core.node": Move("core.objects.node"),
    "core.offers": Move("core.scheduling.candidate_nodes", {"Offer": "CandidateNodes", "offer_for": "candidates_for"}),
    "core.orphans": Move("core.slurm.orphans"),
    "core.overview": Move("core.report.overview", {"ClaimRow": "PoolClaimRow", "claim_row": "pool_claim_row"}),
    "core.packing": Move("core.mig.packing"),
    "core.pod": Move("core.objects.pod", {"Ticket": "JobMembership", "Setback": "Retries"}),
    "core.pools.naming": Move("core.pools.workloads", {"Tenancy": "PoolWorkload", "tenancy_of": "workload_of"}),
    "core.pools.steering": Move("core.scheduling.dedicated_pools", {"Order": "WantedPool"}),
    "core.profiles": Move("core.objects.profiles"),
    "core.quantities": Move("core.objects.quantities"),
    "core.queue": Move("core.scheduling.queue", {"Line": "LikePods"}),
    "core.records": Move("core.objects.records"),
    "core.reservations": Move("core.scheduling.reservations"),
    "core.room": Move("core.scheduling.node_info", {"Room": "NodeInfo"}),
    "core.runtimes": Move("core.mig.runtimes"),
    "core.seats": Move("core.objects.node_resources", {"Seat": "NodeResources"}),
    "core.selectors": Move("core.objects.selectors"),
    "core.shortage": Move("core.report.shortage"),
    "core.slurm_nodes": Move("core.slurm.nodes", {"marks_of": "ownership_markers"}),
    "core.switches": Move("core.objects.switches", {"SwitchBoard": "SwitchesConfigMap"}),
    "core.tenants": Move("core.slurm.tenants"),
    "core.vacancies": Move("core.slurm.unused_nodes", {"vacancies": "unused_nodes"}),
    "lab.bench": Move("bench"),
    "reconcilers.farewell": Move("reconcilers.uninstall", {"Farewell": "UninstallReport"}),
    "reconcilers.jobs": Move("reconcilers.slurm"),
    "reconcilers.jobs.taints": Move("reconcilers.slurm.node_labels", {"Taints": "NodeLabels"}),
    "reconcilers.mig.claims": Move("reconcilers.gate.resource_claims", {"create_claim": "create_resource_claim"}),
    "reconcilers.nominations": Move("reconcilers.gate.nominations"),
    "status": Move("endpoints"),
}


def move_of(module: str) -> Move | None:
    top, _, name = module.partition(".")
    if top != "gresgate":
        return None
    if name in MOVES:
        return MOVES[name]
    package = next((old for old in MOVES if name.startswith(f"{old}.")), None)
    return Move(MOVES[package].to + name.removeprefix(package)) if package else None


class OldNames(MetaPathFinder, Loader):
    """Imports a module by its old name.

    It gives the very module that has moved, so that `is`, `isinstance` and patching all work across the names.
    """

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        move = move_of(name)
        return ModuleSpec(name, self, loader_state=move) if move and find_spec(f"gresgate.{move.to}") else None

    def exec_module(self, placeholder: ModuleType) -> None:
        assert placeholder.__spec__
        move: Move = placeholder.__spec__.loader_state
        module = sys.modules[placeholder.__name__] = import_module(f"gresgate.{move.to}")
        for old, new in move.renamed.items():
            setattr(module, old, getattr(module, new))
