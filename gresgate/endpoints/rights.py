"""Asks the API server what a user may see."""

import asyncio
from collections.abc import Collection

import msgspec

from gresgate.cluster.snapshot import Snapshot
from gresgate.config import Settings
from gresgate.core.objects.records import UserInfo
from gresgate.core.report.slurm_state import Rights
from gresgate.core.slurm.people import people_in
from gresgate.kube.client import Json, Kube

_KEPT_SECONDS = 10  # the page asks every two


class Authorizer:
    def __init__(self, kube: Kube, snapshot: Snapshot, settings: Settings) -> None:
        self._kube = kube
        self._snapshot = snapshot
        self._settings = settings
        self._recent: dict[bytes, bool] = {}

    async def may_get(self, user: UserInfo, path: str) -> bool:
        return await self._allows(user, {"nonResourceAttributes": {"verb": "get", "path": path}})

    async def rights_of(self, user: UserInfo) -> Rights:
        """Whoever may read gresgate's Secrets has its Slurm token, and so could see every job anyway."""
        sees_all_pods = await self._may(user, "list", "pods") or await self.may_get(user, "/debug/pods")
        sees_all_jobs = await self._may(user, "get", "secrets", self._settings.namespace)
        return Rights(
            None if sees_all_pods else await self._namespaces_of(user),
            None if sees_all_jobs else self._slurm_users(user),
        )

    async def _namespaces_of(self, user: UserInfo) -> Collection[str]:
        snapshot, slurm = self._snapshot, self._settings.slurm
        with_gpus = (pod for node in snapshot.other_gpu_pods_on for pod in snapshot.other_gpu_pods_on[node])
        names = list({pod.ref.namespace for pod in (*snapshot.pods, *with_gpus)}.union(slurm.tenants if slurm else ()))
        allowed = await asyncio.gather(*(self._may(user, "list", "pods", name) for name in names))
        return {name for name, is_allowed in zip(names, allowed, strict=True) if is_allowed}

    def _slurm_users(self, user: UserInfo) -> Collection[str]:
        slurm = self._settings.slurm
        tenants = filter(None, (people_in(slurm, namespace) for namespace in slurm.tenants)) if slurm else ()
        return {people.user_of(user.username) for people in tenants} - {""}

    async def _may(self, user: UserInfo, verb: str, resource: str, namespace: str = "") -> bool:
        return await self._allows(
            user, {"resourceAttributes": {"verb": verb, "resource": resource, "namespace": namespace}}
        )

    async def _allows(self, user: UserInfo, attributes: Json) -> bool:
        spec = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra, **attributes}
        if (allowed := self._recent.get(key := msgspec.json.encode(spec))) is None:
            review = await self._kube.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec}, Json)
            if allowed := bool(review["status"].get("allowed")):  # a refusal is not kept, so a new role works at once
                self._recent[key] = allowed
                asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._recent.pop, key, None)
        return bool(allowed)
