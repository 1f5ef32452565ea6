"""A lab that is up, and what can be done to it."""

import shutil
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import httpx
from prometheus_client.parser import text_string_to_metric_families

from gresgate.core import names
from gresgate.core.errors import Invalid, suggestion
from gresgate.kube import paths
from gresgate.lab.api import Api, pod_path
from gresgate.lab.errors import LabError
from gresgate.lab.plan import NAMESPACE, Plan
from gresgate.lab.ports import is_listening
from gresgate.lab.processes import Processes, wait_for
from gresgate.lab.replicas import PodReplicas, ProcessReplicas
from gresgate.lab.site.node import power_off
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.slurm.real import RealSlurm, end_job_processes
from gresgate.lab.tools import tool

PARTS = ("gresgate", "slurmctld", "slurmrestd", "slurmdbd", "agent")


class Lab:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.processes = Processes(plan.home)
        self.replicas = [] if plan.shape.site else [f"gresgate-{number}" for number in range(plan.shape.replicas)]

    @classmethod
    def at(cls, home: Path) -> "Lab":
        return cls(Plan.load(home))

    @cached_property
    def api(self) -> Api:
        return Api(self.plan.kubeconfig)

    @cached_property
    def real_slurm(self) -> RealSlurm:
        return RealSlurm(self.plan, self.processes)

    def down(self) -> None:
        """Ends everything, and keeps the logs."""
        self.processes.stop("restarter")
        if self.plan.shape.site:
            power_off(self.plan, self.processes)
        for name in self.processes.names():
            self.processes.stop(name)
        if self.plan.shape.slurm == "real":
            end_job_processes(self.plan)
        for folder in (self.plan.runtime, self.plan.home / "control-plane", self.plan.home / "processes"):
            shutil.rmtree(folder, ignore_errors=True)
        (self.plan.home / "lab.json").unlink(missing_ok=True)

    def stop(self, part: str, node: str | None = None) -> None:
        if self._part(part, node) == "agent":
            for name in self._played_agents(node):
                self.order(name, "stop_agent")
        elif part == "gresgate":
            self._gresgate.stop()
        elif self.plan.shape.slurm == "real":
            self.real_slurm.stop(part)
        else:
            self.order("slurm", "stop", daemon=part)

    def start(self, part: str, wipe: bool = False, node: str | None = None) -> None:
        if self._part(part, node) != "slurmctld" and wipe:
            raise Invalid("only slurmctld has state to wipe")
        if part == "agent":
            for name in self._played_agents(node):
                self.order(name, "start_agent")
        elif part == "gresgate":
            self._gresgate.start()
            self.wait_for_replicas()
        elif self.plan.shape.slurm == "real":
            self.real_slurm.start(part, wipe)
        else:
            self.order("slurm", "start", daemon=part, wipe=wipe)

    def reboot(self, node: str) -> None:
        self.power_off(node)
        self.power_on(node)

    def power_off(self, node: str, noticed: bool = True) -> None:
        """Crashes a node. A shared node's slurmd and jobs go first, or an Epilog would outlive its fence."""
        if self._has_fence(self._node(node)):
            self._switch_slurmd("power_off", node)
        self.order(node, "crash", noticed=noticed)

    def power_on(self, node: str) -> None:
        if self._has_fence(self._node(node)):
            self._switch_slurmd("power_on", node)
        self.order(node, "boot")

    def prove_fences(self, *nodes: str) -> None:
        """Runs a job on each node, as the install steps do, and waits until its agent has seen the Epilog run."""

        def is_proven(node: str) -> bool:
            record = self.api.get(paths.named(paths.GPU_NODES, node))
            return bool(record["status"].get("epilogRanSince"))

        for node in nodes:
            Operator(self.plan).run_trivial_job(node)
        for node in nodes:
            wait_for(partial(is_proven, node), f"the agent of {node} to see that the Epilog has run", 90)

    def fail_pod(self, namespace: str, name: str) -> None:
        pod = self.api.find(pod_path(namespace, name))
        if pod is None or pod["status"].get("phase") != "Running":
            raise Invalid(f"no pod {name!r} runs in namespace {namespace!r}")
        self.order(pod["spec"]["nodeName"], "kill_containers", pod_uid=pod["metadata"]["uid"])

    def fail_gpu(self, node: str, index: int) -> None:
        if not 0 <= index < self.plan.shape.gpus:
            raise Invalid(f"the lab's nodes have GPUs 0 to {self.plan.shape.gpus - 1}, and no GPU {index}")
        if not self.api.find(paths.named(paths.GPU_NODES, self._node(node))):
            raise Invalid(f"{node} is not carved, so nothing in the lab looks at its GPUs")
        self.order(node, "break_gpu", gpu=index)

    def fail_node(self, node: str) -> None:
        """Makes the node fall silent, and leaves it to Kubernetes to notice."""
        self.power_off(node, noticed=False)

    def repair(self, node: str) -> None:
        self.order(self._node(node), "mend_gpus")
        self.reboot(node)

    def gpus(self, node: str) -> list[dict[str, Any]]:
        return list(self.order(self._node(node), "slices"))

    def devices(self, node: str) -> list[dict[str, Any]]:
        """Says, by Slurm's index, which GPUs have MIG on and whose containers have them. It never asks gresgate."""
        return list(self.order(self._with_agent(node), "devices"))

    def cloud_pools(self) -> list[dict[str, Any]]:
        if not self.plan.shape.cloud:
            raise Invalid("this lab has no cloud; start one with --cloud gke")
        return list(self.order("cloud", "pools"))

    def page_address(self) -> str:
        subject = {"kind": "ServiceAccount", "namespace": "default", "name": "visitor"}
        binding = {"roleRef": {"kind": "ClusterRole", "name": "gresgate-debug"}, "subjects": [subject]}
        accounts = paths.namespaced("v1", "default", "serviceaccounts")
        for path, body in ((accounts, {}), ("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)):
            if not self.api.find(paths.named(path, "visitor")):
                self.api.create(path, {"metadata": {"name": "visitor"}, **body})
        port = self.plan.ports["webhook-0"]
        if self.plan.shape.site and not self.processes.find("page"):
            forward = ("port-forward", "--address=127.0.0.1", "service/gresgate", f"{port}:webhook")
            place = (f"--kubeconfig={self.plan.kubeconfig}", f"--namespace={NAMESPACE}")
            self.processes.launch("page", [tool("kubectl"), *place, *forward], {"HOME": str(self.plan.workplace)})
            self.processes.wait_for("page", lambda: is_listening(port))
        return f"https://127.0.0.1:{port}/debug/#token={self.api.token_for('default', 'visitor')}"

    def order(self, part: str, action: str, /, **arguments: object) -> Any:
        """Calls a public method of a node's Machine, the cloud or the simulated Slurm."""
        transport = httpx.HTTPTransport(uds=str(self.plan.control_socket), verify=False)
        try:
            with httpx.Client(transport=transport, timeout=60, trust_env=False) as player:
                return player.post(f"http://player/{part}/{action}", json=arguments).raise_for_status().json()
        except httpx.HTTPError as error:
            raise LabError(
                f"the lab's nodes do not answer ({error}); see {self.processes.logs / 'player.log'}"
            ) from None

    def ask_replica(self, number: int, path: str) -> httpx.Response | None:
        return self._gresgate.ask(number, path)

    def metric(self, name: str, **labels: str) -> float:
        """Returns the sum of the first replica's matching samples."""
        if (reply := self.ask_replica(0, "/metrics")) is None:
            raise LabError(f"gresgate does not answer; see {self.processes.logs}")
        samples = (sample for family in text_string_to_metric_families(reply.text) for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_for_replicas(self) -> None:
        self._gresgate.wait_until_ready()

    @cached_property
    def _gresgate(self) -> PodReplicas | ProcessReplicas:
        if self.plan.shape.site:
            return PodReplicas(self.api, self.plan.shape.replicas)
        return ProcessReplicas(self.plan, self.processes, self.replicas)

    def _node(self, name: str) -> str:
        known = [node.name for node in self.plan.shape.nodes]
        if name.startswith(names.POOL_PREFIX) and self.api.find(paths.named(paths.NODES, name)):
            return name
        if name not in known:
            raise Invalid(f"the lab has no node {name!r}; {suggestion(name, known)}")
        return name

    def _with_agent(self, node: str) -> str:
        if any(planned.name == node and not planned.has_agent for planned in self.plan.shape.nodes):
            raise Invalid(f"{node} has no agent, and its device plugin is only played; try a node of --shared-nodes")
        return self._node(node)

    def _played_agents(self, node: str | None) -> list[str]:
        shape = self.plan.shape
        nodes = [self._with_agent(node)] if node else [planned.name for planned in shape.nodes if planned.has_agent]
        if shape.site and shape.real_node in nodes:
            raise Invalid(
                f"the agent of {shape.real_node} is a pod of the DaemonSet; use kubectl, or name another node"
            )
        return nodes

    def _has_fence(self, node: str) -> bool:
        shape = self.plan.shape
        return not shape.slurm_external and any(n.name == node and n.gpus == "shared" for n in shape.nodes)

    def _switch_slurmd(self, action: Literal["power_off", "power_on"], node: str) -> None:
        if self.plan.shape.slurm == "real":
            getattr(self.real_slurm, action)(node)
        else:
            self.order("slurm", action, node=node)

    def _part(self, name: str, node: str | None) -> str:
        if name not in PARTS:
            raise Invalid(f"the lab cannot stop or start {name!r}; {suggestion(name, PARTS)}")
        if node and name != "agent":
            raise Invalid(f"only an agent belongs to a node; leave {node} out")
        if name == "slurmdbd" and not self.plan.shape.accounting:
            raise Invalid("this lab has no slurmdbd; start one with --accounting")
        return name
