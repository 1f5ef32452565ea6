"""An API server in memory, and the production client's way to it. A contract suite holds it to the real one."""

import asyncio
import itertools
import re
from collections import defaultdict
from functools import cache

import jsonpatch
import msgspec

from gresgate.cluster.events import timestamp
from gresgate.kube.client import Event, Kube, Patch
from gresgate.kube.errors import Conflict, Expired, KubeError, NotFound, Throttled
from tests.simulation.clock import now
from tests.simulation.network import Link, Weather

LONGEST_STALL = 25
_PATH = re.compile(r"/apis?/(?:[\w.-]+/)?v1\w*/(?:namespaces/([^/]+)/)?(\w+)(?:/([^/]+))?(?:/(\w+))?")
_field_terms = cache(re.compile(r"(\w+)\.(\w+)(!?=)([^,]*)").findall)
_MERGE_KEYS = {"conditions": "type", "schedulingGates": "name"}


def _merged(old, patch, strategic):
    if not isinstance(patch, dict):
        return patch
    new = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        if value is None:
            new.pop(key, None)
        elif strategic and key in _MERGE_KEYS:
            by_name = {item[_MERGE_KEYS[key]]: item for item in (*new.get(key, ()), *value)}
            new[key] = [item for item in by_name.values() if "$patch" not in item]
        else:
            new[key] = _merged(new.get(key), value, strategic)
    return new


def _copy(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def _patched(old, patch, how):
    if how == Patch.JSON:
        return jsonpatch.apply_patch(_copy(old), patch, in_place=True)
    return _merged(old, patch, how == Patch.STRATEGIC)


def _selects(namespace, query, item):
    if namespace and item["metadata"]["namespace"] != namespace:
        return False
    if "labelSelector" in query:
        label, _, value = query["labelSelector"].partition("=")
        return item["metadata"].get("labels", {}).get(label) == value
    for part, key, sign, value in _field_terms(query.get("fieldSelector", "")):
        if (item.get(part, {}).get(key) == value) != (sign == "="):
            return False
    return True


def _notify(watcher, old, latest, event):
    """To a watch, an object that it no longer selects has been deleted."""
    namespace, query, queue = watcher
    if _selects(namespace, query, latest):
        queue.put_nowait(event)
    elif old and _selects(namespace, query, old):
        queue.put_nowait(Event("DELETED", event.object))


class Api:
    """Stored objects are never changed in place. `observers` hear of each change, and of who made it."""

    def __init__(self):
        self.objects = defaultdict(dict)
        self.history = defaultdict(list)
        self.watchers = defaultdict(list)
        self.observers = []
        self.version = 1
        self._uids = itertools.count()

    def find(self, plural, name, namespace=None):
        return self.objects[plural].get((namespace, name))

    def all(self, plural):
        return list(self.objects[plural].values())

    def handle(self, method, path, body=None, query={}, how=Patch.STRATEGIC, actor="world"):  # noqa: B006
        namespace, plural, name, part = _PATH.fullmatch(path).groups()
        if name is None and method == "GET":
            items = [item for item in self.all(plural) if _selects(namespace, query, item)]
            return {"metadata": {"resourceVersion": str(self.version)}, "items": items}
        if name is None:
            return self._create(plural, namespace, body, actor)
        if (old := self.find(plural, name, namespace)) is None:
            raise NotFound(name)
        if method == "GET":
            return old
        if method == "DELETE":
            return self._delete(plural, old, body or {}, actor)
        if part == "binding":
            return self._bind(old, body, actor)
        if part == "eviction":
            return self._evict(old, body["deleteOptions"])
        if method == "PATCH":
            body = _patched(old, body, how)
        self._check(old, body["metadata"])
        if part != "status":
            return self._store(
                plural, old, {**body, "status": old.get("status", {})} if "status" in old else body, actor
            )
        metadata = body["metadata"] if plural == "pods" else old["metadata"]
        return self._store(plural, old, {**old, "metadata": metadata, "status": body["status"]}, actor)

    def _create(self, plural, namespace, body, actor):
        if self.find(plural, body["metadata"]["name"], namespace):
            raise Conflict("the name is taken")
        identity = {"uid": f"uid-{next(self._uids)}", "creationTimestamp": timestamp(now())}
        metadata = body["metadata"] | identity | ({"namespace": namespace} if namespace else {})
        return self._store(plural, None, body | {"metadata": metadata}, actor)

    def _bind(self, pod, binding, actor):
        self._check(pod, binding["metadata"])
        if pod["spec"].get("nodeName") or pod["spec"].get("schedulingGates") or "deletionTimestamp" in pod["metadata"]:
            raise Conflict("the pod cannot be bound")
        patch = {
            "metadata": {"annotations": binding["metadata"].get("annotations", {})},
            "spec": {"nodeName": binding["target"]["name"]},
            "status": {"conditions": [{"type": "PodScheduled", "status": "True"}]},
        }
        return self._store("pods", pod, _merged(pod, patch, True), actor)

    def _evict(self, pod, options):
        """The deletion's actor is `eviction`. A pod that is not running yet, or ends already, costs no budget."""
        self._check(pod, options["preconditions"])
        is_counted = pod.get("status", {}).get("phase") == "Running" and "deletionTimestamp" not in pod["metadata"]
        labels, namespace = pod["metadata"].get("labels", {}).items(), pod["metadata"]["namespace"]
        for budget in self.all("poddisruptionbudgets") if is_counted else ():
            if (
                budget["metadata"]["namespace"] == namespace
                and budget["spec"]["selector"]["matchLabels"].items() <= labels
            ):
                if not (allowed := budget.get("status", {}).get("disruptionsAllowed", 0)):
                    raise Throttled("Cannot evict pod as it would violate the pod's disruption budget.")
                if not options.get("dryRun"):
                    spent = budget | {"status": {"disruptionsAllowed": allowed - 1}}
                    self._store("poddisruptionbudgets", budget, spent, "eviction")
        return pod if options.get("dryRun") else self._delete("pods", pod, {}, "eviction")

    def _delete(self, plural, old, options, actor):
        self._check(old, options.get("preconditions", {}))
        grace = 30 if options.get("gracePeriodSeconds") is None else options["gracePeriodSeconds"]
        running = plural == "pods" and old["spec"].get("nodeName") and old.get("status", {}).get("phase") != "Succeeded"
        if not (running and grace):
            return self._store(plural, old, None, actor)
        if grace >= old["metadata"].get("deletionGracePeriodSeconds", grace + 1):
            return old
        ending = {"deletionTimestamp": timestamp(now() + grace), "deletionGracePeriodSeconds": grace}
        return self._store(plural, old, _merged(old, {"metadata": ending}, False), actor)

    @staticmethod
    def _check(old, expected):
        if any(expected.get(key) not in (None, "", old["metadata"][key]) for key in ("uid", "resourceVersion")):
            raise Conflict("the object has changed")

    def _store(self, plural, old, new, actor):
        if new == old:
            return old
        self.version += 1
        latest = dict(new or old)
        latest["metadata"] = latest["metadata"] | {"resourceVersion": str(self.version)}
        key = latest["metadata"].get("namespace"), latest["metadata"]["name"]
        if new:
            self.objects[plural][key] = latest
        else:
            del self.objects[plural][key]
        event = Event("MODIFIED" if new else "DELETED", msgspec.Raw(msgspec.json.encode(latest)))
        self.history[plural].append((self.version, old, latest, event))
        for watcher in self.watchers[plural]:
            _notify(watcher, old, latest, event)
        for observer in self.observers:
            observer(plural, old, new and latest, actor)
        return latest


class Client(Kube):
    def __init__(self, api, actor="gresgate", weather=None, after_write=lambda: None):
        self._api, self._actor, self._weather = api, actor, weather or Weather()
        self._link = Link(self._weather, KubeError("the reply was lost"), LONGEST_STALL, after_write)

    async def send(self, method, path, body=None, query=None, content_type="application/json"):
        body = _copy(body)

        def request():
            return self._api.handle(method, path, body, query or {}, content_type, self._actor)

        if any(field in str(body) for field in self._weather.slow_fields) and self._weather.happens(0.5):
            await asyncio.sleep(self._weather.rng.uniform(0, LONGEST_STALL))
        return msgspec.json.encode(await self._link.carry(request, method != "GET", path.endswith("/binding")))

    async def watch(self, path, query, version):
        namespace, plural, *_ = _PATH.fullmatch(path).groups()
        watcher, weather = (namespace, query, queue := asyncio.Queue()), self._weather
        for changed_at, *change in self._api.history[plural]:
            if changed_at > int(version):
                _notify(watcher, *change)
        self._api.watchers[plural].append(watcher)
        ending = asyncio.get_running_loop().call_later(60, queue.put_nowait, None)
        try:
            while event := await queue.get():
                if weather.happens(weather.lag):
                    weather.pods_have_lagged |= plural == "pods"
                    await asyncio.sleep(weather.rng.uniform(0, 12))
                    if weather.happens(0.3):
                        raise Expired("the events in between are lost")
                yield event
        finally:
            ending.cancel()
            self._api.watchers[plural].remove(watcher)
