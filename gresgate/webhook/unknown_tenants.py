"""Refuses a tenant's pod that a replica has let through without a job, because it has not heard of the tenant yet.

The match conditions do the deciding. They are in the same object as those that send the tenant's pods to `/mutate`, so
both change at once, whereas the API server takes up to a second to load a changed admission policy.
"""

from fastapi import APIRouter, Request, Response

from gresgate.core.objects.records import Record
from gresgate.web import posted_to, read_body, reply

_TRY_AGAIN = "this namespace is a Slurm tenant, but gresgate has given the pod no job; try again in a few seconds"


class _Request(Record, frozen=True):
    uid: str


class AdmissionReview(Record, frozen=True):
    request: _Request


def unknown_tenant_routes() -> APIRouter:
    routes = APIRouter()

    @posted_to(routes, "/mutate/unknown-tenant")
    async def refuse(request: Request) -> Response:
        asked = (await read_body(request, AdmissionReview)).request
        response = {"uid": asked.uid, "allowed": False, "status": {"code": 400, "message": _TRY_AGAIN}}
        return reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    return routes
