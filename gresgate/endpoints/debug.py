"""What a replica sees, for those whom Kubernetes allows to `get` the path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi import Query as Parameter
from fastapi.responses import HTMLResponse

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.errors import RemoteError
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import UserInfo
from gresgate.core.report.status import Query
from gresgate.endpoints import page
from gresgate.endpoints.rights import Authorizer
from gresgate.endpoints.views import Views
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import KubeError
from gresgate.web import reply

_FOR_VIEWERS = ("/debug/", "/debug/view", "/debug/usage")
_MOST_DAYS = 92


def debug_routes(kube: Kube, snapshot: Snapshot, authorizer: Authorizer, views: Views) -> APIRouter:
    async def guard(request: Request) -> UserInfo:
        try:
            user = await _authenticate(kube, request)
            if not await authorizer.may_get(user, request.url.path):
                role = "gresgate-debug" + (" or gresgate-viewer" if request.url.path in _FOR_VIEWERS else "")
                raise HTTPException(403, f"{user.username} needs the ClusterRole {role}")
        except KubeError as error:
            raise HTTPException(503, f"cannot check the token: {error}") from None
        if not snapshot.is_synced:
            raise HTTPException(503, "the caches have not synced yet")
        return user

    routes, guarded = APIRouter(prefix="/debug"), [Depends(guard)]

    @routes.get("/")
    async def live_page(request: Request) -> Response:
        """Serves the page, which holds no data and asks for a token.

        A browser sends no token for a page, so a refusal has the same body.
        """
        try:
            await guard(request)
        except HTTPException as refusal:
            return HTMLResponse(page.HTML, refusal.status_code, {**page.HEADERS, **(refusal.headers or {})})
        return HTMLResponse(page.HTML, headers=page.HEADERS)

    @routes.get("/view")
    async def view(request: Request) -> Response:
        user = await guard(request)
        with _reporting():
            query = msgspec.convert({**request.query_params, "rows": page.NODES_A_PAGE}, Query, strict=False)
            return reply(await views.page(query, user))

    @routes.get("/usage")
    async def usage(request: Request, days: Annotated[int, Parameter(ge=1, le=_MOST_DAYS)] = 7) -> Response:
        user = await guard(request)
        with _reporting():
            return reply(await views.usage(days, user))

    @routes.get("/pods", dependencies=guarded)
    async def pods() -> Response:
        return reply([_summary(pod) for pod in sorted(snapshot.pods, key=lambda pod: pod.rank)])

    @routes.get("/nodes", dependencies=guarded)
    async def nodes() -> Response:
        return reply([{"name": node.key, "spec": node.spec, "status": node.status} for node in snapshot.gpu_nodes])

    return routes


def _summary(pod: Pod) -> Json:
    reason, message = pod.shown or ("", pod.unschedulable)
    placed = {"node": pod.node, "job": pod.job, "gated": pod.gated, "finished": pod.finished}
    return {"pod": pod.ref, "slices": pod.demand.profiles, **placed, "reason": reason, "message": message}


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise HTTPException(422, str(error)) from None
    except RemoteError as error:
        raise HTTPException(503, str(error)) from None


async def _authenticate(kube: Kube, request: Request) -> UserInfo:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    identity: Json = {}
    if scheme.lower() == "bearer" and token.strip():
        review = await kube.create(
            "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token.strip()}}, Json
        )
        identity = review["status"]
    if not identity.get("authenticated"):
        raise HTTPException(401, "give a Kubernetes token as a bearer token", {"WWW-Authenticate": "Bearer"})
    return msgspec.convert(identity["user"], UserInfo)
