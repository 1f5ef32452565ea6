"""Chooses which node a pod gets, of those that the scheduler offers."""

from collections.abc import Collection

from gresgate.core import names
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.core.scheduling.search import Search


class Unfit(Exception):
    """The pod cannot go there now. The message reaches the pod's events."""


def choose(pod: Pod, offered: Collection[str], inventory: Inventory) -> list[Placement]:
    """Returns the one best node. For a pod that needs a pool, it returns all that fit, and the scheduler chooses."""
    if not pod.ours:
        raise Unfit(f"the pod was not admitted; label its namespace {names.MANAGED}=true and create it again")
    if pod.needs_job:
        _check_grant(pod, offered, inventory)
        offered = [pod.granted_node]
    search = Search(pod, inventory)
    if fits := list(search.fits(offered) if pod.needs_pool else filter(None, [search.best_preferred(offered)])):
        return fits
    if (closest := search.closest) and (not pod.needs_slices or closest.rule.reason is Reason.NO_NODE_FITS):
        raise Unfit(f"node {closest.node} cannot take the pod: {closest.why}")
    raise Unfit(f"no room for {pod.demand.spell_slices()}")


def _check_grant(pod: Pod, offered: Collection[str], inventory: Inventory) -> None:
    if not pod.granted_node:
        raise Unfit("the pod's Slurm job is not running")
    if pod.granted_node not in offered:
        raise Unfit(f"the pod's Slurm job runs on {pod.granted_node}")
    node = inventory.nodes.get(pod.granted_node)
    if node and node.record.spec.whole_gpus and pod.claim and not pod.grant:
        raise Unfit("the GPUs and the time limit of the pod's Slurm job are not known yet")
    others = (other for other in (node.pods.values() if node else ()) if other.node and other.key != pod.key)
    if any(other.job_in_use == pod.job and other.ticket == pod.ticket for other in others):
        raise Unfit(f"another pod already has this node of Slurm job {pod.job}")
