"""What a replica sees, for those whom Kubernetes allows to `get` the path."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.objects.pod import Pod
from gresgate.endpoints import page
from gresgate.endpoints.journal import Journal
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import KubeError
from gresgate.web import reply


def debug_routes(kube: Kube, snapshot: Snapshot, journal: Journal) -> APIRouter:
    async def guard(request: Request) -> None:
        try:
            await _authorize(kube, request)
        except KubeError as error:
            raise HTTPException(503, f"cannot check the token: {error}") from None
        if not snapshot.is_synced:
            raise HTTPException(503, "the caches have not synced yet")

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

    @routes.get("/view", dependencies=guarded)
    async def view(text: str = "", number: Annotated[int, Query(alias="page", ge=0)] = 0) -> Response:
        return reply(page.view(snapshot, journal, text, number))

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


async def _authorize(kube: Kube, request: Request) -> None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    identity: Json = {}
    if scheme.lower() == "bearer" and token.strip():
        review = await kube.create(
            "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token.strip()}}, Json
        )
        identity = review["status"]
    if not identity.get("authenticated"):
        raise HTTPException(401, "give a Kubernetes token as a bearer token", {"WWW-Authenticate": "Bearer"})
    user = identity["user"]
    spec = {
        "user": user["username"],
        **{key: user[key] for key in ("uid", "groups", "extra") if key in user},
        "nonResourceAttributes": {"verb": "get", "path": request.url.path},
    }
    access = await kube.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec}, Json)
    if not access["status"].get("allowed"):
        raise HTTPException(403, f"{user['username']} needs the ClusterRole gresgate-debug")
