"""What a replica sees, for those whom Kubernetes allows to `get` the path."""

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.pod import Pod
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import KubeError
from gresgate.web import reply


def debug_routes(kube: Kube, snapshot: Snapshot) -> APIRouter:
    async def guard(request: Request) -> None:
        try:
            await _authorize(kube, request)
        except KubeError as error:
            raise HTTPException(503, f"cannot check the token: {error}") from None
        if not snapshot.is_synced:
            raise HTTPException(503, "the caches have not synced yet")

    routes = APIRouter(prefix="/debug", dependencies=[Depends(guard)])

    @routes.get("/pods")
    async def pods() -> Response:
        return reply([_summary(pod) for pod in sorted(snapshot.pods, key=lambda pod: pod.rank)])

    @routes.get("/nodes")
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
