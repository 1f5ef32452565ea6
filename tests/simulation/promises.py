"""The design's promises, checked against what is really so, and not against what gresgate believes."""

from collections import Counter, defaultdict
from itertools import combinations

import msgspec

from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.slurm.jobs import Tag
from tests.simulation.clock import now
from tests.simulation.manifests import is_gresgates, is_live, node_of, profile_of, uid

BORROWER = "borrower"  # the Slurm user of loans
BIND_IN_FLIGHT = 60  # a bind reads the job, and then its reply and its Binding may both stall


class Broken(Exception):
    pass


def is_loan(job):
    return job.user == BORROWER


def _annotation(pod, key):
    return msgspec.json.decode(pod["metadata"].get("annotations", {}).get(key, "{}"))


class Promises:
    def __init__(self, world):
        self._world = world
        self._asked = defaultdict(list)  # when each pod's binds were asked for
        self._ran = {}  # when a run of a job was last seen on a node
        self._runs = {}  # the job, and its restart count, under which each pod was bound
        self._slice_pods = Counter()  # how many each namespace has had
        self._allotted = set()  # the pods that have had an allocation
        world.api.observers.append(self.on_change)

    def hold(self, number, condition, what):
        if not condition:
            self._world.fail(Broken(f"promise {number}: {what}"))

    def on_change(self, plural, old, new, actor):
        if plural == "gpunodes":
            self._check_ledger(old and msgspec.convert(old, GpuNode), new and msgspec.convert(new, GpuNode))
        if plural == "pods" and actor == "gresgate":
            self.hold(7, is_gresgates(old), "a stranger's pod was changed")
            if new is None or new["metadata"].get("deletionTimestamp") != old["metadata"].get("deletionTimestamp"):
                self._check_deletion(old)
            elif new["spec"].get("nodeName") and not old["spec"].get("nodeName"):
                self._check_binding(new)
            elif is_live(old):
                self.hold(
                    2,
                    old["metadata"]["labels"].get(names.JOB) == new["metadata"]["labels"].get(names.JOB),
                    "a bound pod's job was changed",
                )
        if plural == "pods" and not old and new["spec"].get("resourceClaims"):
            self._slice_pods[new["metadata"]["namespace"]] += 1
        if plural == "nodepoolclaims" and not old:
            self._check_purchase(new["spec"]["gpuPool"])
        if plural == "gpunodes" or (plural == "pods" and new and node_of(new)):
            self._check_bound_pods_have_slices()

    def on_bind_request(self, pod):
        self._asked[pod.key].append(now())

    def on_start(self, machine, pod):
        instances = machine.containers[uid(pod)].instances
        self.hold(1, len(instances) == bool(profile_of(pod)), "a container started without its slice")
        everyone = [instance for container in machine.containers.values() for instance in container.instances]
        self.hold(1, not any(a.overlaps(b) for a, b in combinations(everyone, 2)), "two containers share a slice")

    def on_tick(self):
        self.note_running_jobs()
        for machine in self._world.machines.values():
            real = [id(instance) for gpu in machine.hardware.gpus for instance in gpu.instances]
            used = (instance for container in machine.containers.values() for instance in container.instances)
            self.hold(1, all(id(instance) in real for instance in used), "a running container lost its slice")

    def note_running_jobs(self):
        for job in self._world.slurm.jobs.values():
            if job.state == "RUNNING":
                self._ran |= {(job.comment, job.id, job.restarts, node): (now(), job) for node in job.nodes}

    def on_cancel(self, job):
        self.note_running_jobs()
        tag = Tag.read(job.comment)
        self.hold(7, tag and tag.installation == self._world.settings.installation, "a stranger's job was cancelled")
        for pod in self._world.api.all("pods"):
            under_it = self._runs.get(uid(pod), [None])[0] is job
            self.hold(2, not (under_it and is_live(pod)), f"job {job.id} was cancelled under a pod")

    def on_pool_deletion(self, name):
        self.hold(7, name != "gg-theirs", "a stranger's pool was deleted")
        for pod in filter(is_live, self._world.api.all("pods")):
            self.hold(3, not pod["spec"]["nodeName"].startswith(name), f"pool {name} was deleted under a pod")

    def _check_ledger(self, old, new):
        allocations = new.spec.allocations if new else ()
        self.hold(1, not any(a.overlaps(b) for a, b in combinations(allocations, 2)), "two allocations overlap")
        # A bind that is tried again renews its allocation, while a slow agent may report the pod that came before.
        before = {(allocation.pod, allocation.place) for allocation in (old.spec.allocations if old else ())}
        for added in (allocation for allocation in allocations if (allocation.pod, allocation.place) not in before):
            self._allotted.add(added.pod)
            others = (piece for piece in new.status.slices if piece.pod_uid != added.pod.uid)
            self.hold(1, not any(map(added.overlaps, others)), "a slice was allotted over one that still exists")

    def _check_bound_pods_have_slices(self):
        for pod in filter(is_live, self._world.api.all("pods")):
            if pod["spec"].get("resourceClaims"):
                record = self._world.api.find("gpunodes", pod["spec"]["nodeName"]) or {"spec": {}}
                owners = [allocation["pod"]["uid"] for allocation in record["spec"].get("allocations", ())]
                self.hold(1, uid(pod) in owners, f"pod {pod['metadata']['name']} is bound and has no allocation")

    def _check_purchase(self, gpu_pool):
        api = self._world.api
        if (spec := api.find("gpupools", gpu_pool)["spec"]).get("mig") == "Dynamic":
            nodes = sum(claim["spec"]["gpuPool"] == gpu_pool for claim in api.all("nodepoolclaims"))
            pods = sum(self._slice_pods[namespace] for namespace in spec["provision"]["namespaces"])
            # To a leader whose watch on pods lags, a pod that has had its slice and ended may still seem to wait.
            if self._world.weather.pods_have_lagged:
                pods += sum(pod.namespace in spec["provision"]["namespaces"] for pod in self._allotted)
            self.hold(7, nodes <= pods, f"GpuPool {gpu_pool} buys more nodes than its namespaces have had pods")

    def _check_binding(self, pod):
        for claim in self._world.api.all("nodepoolclaims"):
            if node_of(pod).startswith(claim["metadata"]["name"]):
                listed = self._world.api.find("gpupools", claim["spec"]["gpuPool"])["spec"]["provision"]["namespaces"]
                self.hold(7, pod["metadata"]["namespace"] in listed, "a pod took a node that was bought for others")
        if names.NEEDS_JOB not in pod["metadata"]["annotations"]:
            return
        self.note_running_jobs()
        run, owner = _annotation(pod, names.RUN), _annotation(pod, names.TICKET).get("owner")
        asked = min(at for at in self._asked[uid(pod)] if at > now() - 3 * BIND_IN_FLIGHT)
        for (comment, *identity), (last, job) in self._ran.items():
            its_own = identity == [run["job"], run["restarts"], pod["spec"]["nodeName"]] and f'"{owner}"' in comment
            if its_own and last >= asked and pod["metadata"]["labels"].get(names.JOB) == str(job.id):
                self._runs[uid(pod)] = job, run["restarts"]
                return
        self.hold(2, False, f"pod {pod['metadata']['name']} was bound while its job was not running there")

    def _check_deletion(self, pod):
        self.hold(2, is_live(pod), "an unbound or finished pod was deleted")
        reason = next(c["reason"] for c in pod["status"]["conditions"] if c["type"] == "DisruptionTarget")
        self.hold(3, self._may_be_deleted(pod, reason), f"a healthy pod was deleted: {reason}")

    def _may_be_deleted(self, pod, reason):
        return reason == "GangTimedOut" or not self.job_runs(pod)

    def job_runs(self, pod):
        return uid(pod) not in self._runs or self._still_runs(*self._runs[uid(pod)])

    def _still_runs(self, job, restarts):
        is_known = self._world.slurm.jobs.get(job.id) is job
        return is_known and (job.state, job.restarts) == ("RUNNING", restarts) and not job.preempted

    def check_at_rest(self):
        """Once faults have stopped, and things have had time to settle."""
        api = self._world.api
        for pod in api.all("pods"):
            name, conditions = pod["metadata"]["name"], pod["status"].get("conditions", ())
            if is_live(pod):
                self.hold(2, self.job_runs(pod), f"pod {name} outlives its job")
                self.hold(5, pod["status"]["phase"] == "Running", f"pod {name} is bound and does not start")
            elif not pod["spec"].get("nodeName"):
                self.hold(
                    6, any(c["status"] == "False" and c["message"] for c in conditions), f"pod {name} has no reason"
                )
        named = {
            pod["metadata"]["labels"].get(names.JOB) for pod in api.all("pods") if pod["status"]["phase"] != "Succeeded"
        }
        for job in self._our_jobs():
            self.hold(4, str(job.id) in named or is_loan(job), f"job {job.id} has no pod: {job.comment}")

    def check_nothing_is_left(self):
        world = self._world
        self.hold(4, not self._our_jobs(), "a job is left")
        self.hold(
            4,
            not any(record["spec"].get("allocations") for record in world.api.all("gpunodes")),
            "an allocation is left",
        )
        self.hold(
            4, not any(gpu.instances for m in world.machines.values() for gpu in m.hardware.gpus), "a slice is left"
        )
        self.hold(
            4, not world.api.all("nodepoolclaims") and world.cloud.pools.keys() <= {"gg-theirs"}, "a pool is left"
        )

    def _our_jobs(self):
        return [job for job in self._world.slurm.jobs.values() if not job.over and self.is_ours(job)]

    def is_ours(self, job):
        return f'"gresgate":"{self._world.settings.installation}"' in job.comment
