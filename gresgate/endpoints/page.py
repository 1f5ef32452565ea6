"""The live page, and the part of the cluster that one view shows. A view does not grow with the cluster."""

import hashlib
import heapq
import re
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from operator import attrgetter

from gresgate.cluster.overview import Overview
from gresgate.cluster.snapshot import Snapshot
from gresgate.core.report.overview import pod_row
from gresgate.core.report.slurm_state import Rights
from gresgate.core.report.status import Query, Status, pages_of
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


def view(snapshot: Snapshot, journal: Journal, status: Status, query: Query, rights: Rights) -> dict[str, object]:
    """Returns the data of one view: the status, with the pods that have a job and the recent decisions."""

    def table(rows: Sequence[object], total: int | None = None) -> dict[str, object]:
        return {"total": len(rows) if total is None else total, "rows": rows[:ROWS]}

    with_jobs = [pod for job in snapshot.pods_of_job for pod in snapshot.pods_of_job[job] if not pod.finished]
    with_jobs = Overview.visible(with_jobs, query, rights)
    decisions = (
        d for d in journal.decisions if query.text in d.subject and rights.shows_namespace(d.subject.partition("/")[0])
    )
    totals = status.totals
    return {
        "now": snapshot.now(),
        "paused": snapshot.switches.is_paused(snapshot.now()),
        "notices": status.notices,
        "summary": status.summary,
        "page": query.page,
        "pages": pages_of(status, query),
        "nodes": table(status.nodes, totals.nodes),
        "loans": table(status.loans),
        "waiting": table(status.queue, totals.queue),
        "pendingJobs": table(status.pending_jobs, totals.pending_jobs),
        "jobs": table([pod_row(pod) for pod in heapq.nsmallest(ROWS, with_jobs, attrgetter("rank"))], len(with_jobs)),
        "pools": table(status.pools),
        "claims": table([row for row in status.cloud_pools if query.text in row.name]),
        "decisions": table([decision._asdict() for decision in decisions]),
    }
