"""The live page, and the part of the cluster that one view shows. A view does not grow with the cluster."""

import hashlib
import heapq
import re
from base64 import b64encode
from collections.abc import Iterable
from importlib.resources import files
from operator import attrgetter

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.pod import Pod
from gresgate.core.report.overview import loan_rows, node_row, pod_row, pool_claim_row, pool_row
from gresgate.endpoints.journal import Journal

NODES_A_PAGE, ROWS = 24, 50

HTML = files(__package__).joinpath("page.html").read_text()


def _allowed(tag: str) -> str:
    (inline,) = re.findall(f"<{tag}>(.*)</{tag}>", HTML, re.DOTALL)
    return f"'sha256-{b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; script-src {_allowed('script')}; style-src {_allowed('style')}; "
    "connect-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "Cache-Control": "no-store",
}


def view(snapshot: Snapshot, journal: Journal, text: str, page: int) -> dict[str, object]:
    """Returns the data of one view. `text` keeps the nodes, pods and pools whose names contain it."""

    def shows(record: GpuNode) -> bool:
        named = text in record.key or any(text in str(allocation.pod) for allocation in record.spec.allocations)
        return named and bool(record.spec.carve or record.spec.whole_gpus or record.status.gpus)

    def first(pods: Iterable[Pod]) -> dict[str, object]:
        found = [pod for pod in pods if not text or text in str(pod.ref)]
        return {"total": len(found), "rows": [pod_row(p) for p in heapq.nsmallest(ROWS, found, attrgetter("rank"))]}

    records = sorted(filter(shows, snapshot.gpu_nodes), key=attrgetter("key"))
    pages = max(1, -(-len(records) // NODES_A_PAGE))
    page = min(page, pages - 1)
    shown = records[page * NODES_A_PAGE :][:NODES_A_PAGE]
    loans = [row for record in records if record.spec.loans for row in loan_rows(record)]
    pool_claims = [claim for claim in snapshot.pool_claims if text in claim.key]
    with_jobs = (pod for job in snapshot.pods_of_job for pod in snapshot.pods_of_job[job] if not pod.finished)
    decisions = [decision._asdict() for decision in journal.decisions if text in decision.subject]
    return {
        "now": snapshot.now(),
        "paused": snapshot.switches.is_paused(snapshot.now()),
        "page": page,
        "pages": pages,
        "nodes": {"total": len(records), "rows": [node_row(r, snapshot.nodes.get(r.key)) for r in shown]},
        "loans": {"total": len(loans), "rows": loans[:ROWS]},
        "waiting": first(snapshot.waiting),
        "jobs": first(with_jobs),
        "pools": {"total": len(list(snapshot.pools)), "rows": [pool_row(pool) for pool in snapshot.pools]},
        "claims": {"total": len(pool_claims), "rows": [pool_claim_row(claim) for claim in pool_claims[:ROWS]]},
        "decisions": {"total": len(decisions), "rows": decisions[:ROWS]},
    }
