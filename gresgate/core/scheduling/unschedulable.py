"""Deals with admitted pods that kube-scheduler refuses, so that they hold no room and no job for long."""

from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.plan import Plan
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.queue import Queue
from gresgate.core.scheduling.refusal import REFUSAL_PREFIX, Refusal, nodes_passed, nodes_tainted, saw_every_node
from gresgate.core.scheduling.search import Search

_CATCH_UP_SECONDS = 5  # kube-scheduler's caches may lag ours, and it tries again within this
_REMEMBERED_SECONDS = 600  # twice the longest that kube-scheduler leaves a pod untried
_LONGEST_REMEMBERED_SECONDS = 6 * 3600


def review_unschedulable(plan: Plan, cluster: Inventory, queue: Queue, policy: Policy, now: float) -> None:
    """Requeues such a pod if the filter has come to refuse its node too, and otherwise learns from the refusal.

    A pod with an allocation has got past kube-scheduler, whatever its condition still says.
    """
    for signature, refusal in cluster.refusals.items():
        if now >= refusal.expires or any(pod_uid in cluster.allotted_on for pod_uid in refusal.pods):
            plan.refusals[signature] = None
        else:
            plan.wake_at(refusal.expires)
    for pod_uid, since in queue.unschedulable_since.items():
        first_look = since + min(_CATCH_UP_SECONDS, policy.unschedulable_seconds)
        if now < first_look:
            plan.wake_at(first_look)
            continue
        pod, node = cluster.topology.placed[pod_uid].pod, cluster.assumed[pod_uid].node
        due = first_look if pod.needs_job else since + policy.unschedulable_seconds
        if pod_uid in cluster.allotted_on or Search(pod, cluster).obstacle(node):
            plan.requeue.append(pod)
        elif now < due:
            plan.wake_at(due)
        elif not pod.needs_job or _refuses_the_grant(pod, cluster):
            plan.requeue.append(pod)
            known = plan.refusals.get(pod.signature, cluster.refusals.get(pod.signature))
            plan.refusals[pod.signature] = _learn(pod, node, cluster, known, now)
    if plan.requeue or plan.refusals:
        plan.wake_at(now)


def _refuses_the_grant(pod: Pod, cluster: Inventory) -> bool:
    """Says whether kube-scheduler certainly refuses the granted node. A job that is given back must queue again."""
    message = pod.unschedulable
    is_about_this_grant = REFUSAL_PREFIX not in message or f"job runs on {pod.granted_node}" in message
    may_be_preempting = any(other.kill_time for other in cluster.nodes[pod.granted_node].pods.values())
    return is_about_this_grant and saw_every_node(message) and not may_be_preempting and not _is_stale(pod, cluster)


def _is_stale(pod: Pod, cluster: Inventory) -> bool:
    """Says whether kube-scheduler blames a cordon or a taint that has been lifted since."""
    blamed = nodes_tainted(pod.unschedulable)
    return blamed > 0 and blamed > sum(bool(pod.rules.untolerated(info.node)) for info in cluster.nodes.values())


def _seconds_remembered(pod: Pod, now: float) -> float:
    """Backs off with the pod's age, since a node may be bought for it each time that a refusal is forgotten.

    No node is bought for a pod with a job, and without a new job it cannot show that the cause has gone.
    """
    age = 0 if pod.needs_job else now - pod.created
    return min(max(age, _REMEMBERED_SECONDS), _LONGEST_REMEMBERED_SECONDS)


def _learn(pod: Pod, node: str, cluster: Inventory, known: Refusal | None, now: float) -> Refusal:
    message, expires = pod.unschedulable, now + _seconds_remembered(pod, now)
    pods = frozenset([pod.key, *(known.pods if known else ())])
    if not nodes_passed(message) or (known and known.nodes is None):
        return Refusal(pods, None, message, expires)
    nodes = {node, *(known.nodes or () if known else ())}
    if saw_every_node(message) and not pod.needs_job and not (known and known.covers(node)):
        # The extender would have taken any node that has room, so none of them passed.
        nodes.update(fit.node for fit in Search(pod, cluster).fits(cluster.nodes))
    return Refusal(pods, frozenset(nodes), message, expires)
