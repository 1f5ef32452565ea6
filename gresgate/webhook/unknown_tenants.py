"""Refuses a tenant's pod that a replica has let through without a job, because it has not heard of the tenant yet.

The match conditions do the deciding. They are in the same object as those that send the tenant's pods to `/mutate`, so
both change at once, whereas the API server takes up to a second to load a changed admission policy.
"""

from fastapi import APIRouter, Request, Response

from gresgate.core.errors import Invalid
from gresgate.web import posted_to
from gresgate.webhook.mutation import Changed
from gresgate.webhook.reviews import Asked, review

_TRY_AGAIN = "this namespace is a Slurm tenant, but gresgate has given the pod no job; try again in a few seconds"


def unknown_tenant_routes() -> APIRouter:
    routes = APIRouter()

    @posted_to(routes, "/mutate/unknown-tenant")
    async def answer(request: Request) -> Response:
        return await review(request, _refuse)

    return routes


async def _refuse(_asked: Asked) -> Changed:
    raise Invalid(_TRY_AGAIN)
