"""Health, readiness and metrics."""

from collections.abc import Awaitable, Callable, Mapping

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gresgate.cluster.snapshot import Snapshot
from gresgate.runtime.supervisor import Supervisor


def health_routes(
    snapshot: Snapshot,
    supervisor: Supervisor,
    checks: Mapping[str, Callable[[], bool]],
    before_scrape: Callable[[], Awaitable[None]] | None = None,
) -> APIRouter:
    """Serves /healthz, /readyz and /metrics.

    Slurm is not among the checks: its outage must not take the webhook out of its Service.
    """
    routes = APIRouter()

    def silences() -> list[str]:
        return [f"the silent watch on {cache.path}" for cache in snapshot.caches if cache.is_silent]

    @routes.get("/healthz")
    async def healthz() -> Response:
        troubles = [*(f"restarted after {kind}" for kind in supervisor.recent_deaths), *silences()]
        return PlainTextResponse("\n".join(troubles or ["ok"]) + "\n", 500 if supervisor.is_hopeless else 200)

    @routes.get("/readyz")
    async def readyz() -> Response:
        if missing := [name for name, passes in checks.items() if not passes()] + silences():
            return PlainTextResponse(f"waiting for: {', '.join(missing)}\n", 503)
        return PlainTextResponse("ok\n")

    @routes.get("/metrics")
    async def prometheus() -> Response:
        if before_scrape and snapshot.is_synced:
            await before_scrape()
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    return routes
