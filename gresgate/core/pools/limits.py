"""Decides whether a GpuPool may have more nodes."""

from collections.abc import Collection, Iterable

from gresgate.core.pools.claim import ClaimSpec
from gresgate.core.pools.provision import Provision
from gresgate.core.reasons import Reason, Verdict

_LONGEST_LABEL = 63


def why_not_more(
    wanted: ClaimSpec, provision: Provision, others: Iterable[ClaimSpec], providers: Collection[str]
) -> Verdict | None:
    """Says why the GpuPool may not have these nodes, or returns None.

    A NodePoolClaim counts from when it is stored until its pool has gone.
    """
    subject = f"GpuPool {wanted.gpu_pool}"
    if provision.paused:
        return Verdict(Reason.POOL_PAUSED, f"{subject} is paused, and creates no nodes")
    if problem := why_unusable(wanted.gpu_pool, provision, providers):
        return Verdict(Reason.POOL_NOT_ALLOWED, f"{subject} cannot create nodes: {problem}")
    siblings = [spec for spec in others if spec.gpu_pool == wanted.gpu_pool]
    neighbours = [spec for spec in siblings if spec.namespace == wanted.namespace]
    caps = ((provision.max_nodes, siblings, ""), (provision.max_nodes_per_namespace, neighbours, " a namespace"))
    for cap, counted, scope in caps:
        if cap is not None and wanted.nodes + sum(spec.nodes for spec in counted) > cap:
            message = f"{subject} allows {cap} node(s){scope}, and the pod needs {wanted.nodes}"
            return Verdict(
                Reason.POOL_AT_LIMIT, message if wanted.nodes > cap else f"{message} while others are in use"
            )
    return None


def why_unusable(name: str, provision: Provision, providers: Collection[str]) -> str:
    if provision.provider not in (*providers, "None"):
        return f"provider {provision.provider} is not set up in the chart value pools"
    if len(name) > _LONGEST_LABEL:
        return f"its name is stored in a label, and must have at most {_LONGEST_LABEL} characters"
    if any(machine.gpus and not machine.type for machine in provision.machines):
        return "a machine with GPUs needs a type"
    if any(not machine.gpus and not machine.accelerator for machine in provision.machines):
        return "a machine needs either gpus or a TPU accelerator"
    return ""
