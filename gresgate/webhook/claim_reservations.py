"""Checks the scheduler's reservation of another DRA driver's GPUs, which is the last step before a pod gets them."""

from collections.abc import Callable

import msgspec

from gresgate.core.errors import Invalid
from gresgate.core.objects.dra import GPU_DRIVERS
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Record
from gresgate.core.objects.selectors import Term
from gresgate.core.slurm.jobless import is_slurms
from gresgate.webhook.mutation import Json


class _Result(Record, frozen=True):
    driver: str


class _Results(Record, frozen=True):
    results: tuple[_Result, ...] = ()


class _NodeSelector(Record, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class _Allocation(Record, frozen=True):
    devices: _Results = _Results()
    node_selector: _NodeSelector = _NodeSelector()


class _Consumer(Record, frozen=True):
    name: str
    uid: str


class _ClaimStatus(Record, frozen=True):
    allocation: _Allocation = _Allocation()
    reserved_for: tuple[_Consumer, ...] = ()


def check_reservation(
    claim: Json, old: Json, node_named: Callable[[str], Node | None], pod_with: Callable[[str], Pod | None]
) -> None:
    """Refuses to reserve the GPUs of a Slurm node for a pod whose job does not hold as many.

    A claim can be replaced after the webhook has read it, so the scheduler's own write is checked too.
    """
    status, before = (msgspec.convert(each.get("status") or {}, _ClaimStatus) for each in (claim, old))
    gpus = sum(result.driver in GPU_DRIVERS for result in status.allocation.devices.results)
    terms = status.allocation.node_selector.node_selector_terms
    nodes = [name for term in terms for field in term.match_fields for name in field.values]
    if not (node := next((name for name in nodes if is_slurms(node_named(name))), None)):
        return
    for consumer in set(status.reserved_for) - set(before.reserved_for):
        pod = pod_with(consumer.uid)
        if gpus > (len(pod.demand.claimed) + pod.demand.gpus if pod and pod.granted_node == node else 0):
            raise Invalid(f"node {node} is Slurm's, and no job of pod {consumer.name} holds {gpus} GPU(s) there")
