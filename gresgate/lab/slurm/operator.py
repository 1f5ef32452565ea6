"""What a person does to the lab's Slurm behind gresgate's back, through slurmrestd so that it works on either kind."""

import re
from typing import Any

import httpx

from gresgate.kube.client import Json
from gresgate.lab.errors import LabError
from gresgate.lab.plan import Plan
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.inventory import TRIVIAL_SCRIPT, token
from gresgate.slurm.hosts import as_listed


class Operator:
    def __init__(self, plan: Plan) -> None:
        self._seen: dict[int, dict[str, list[int]]] = {}  # the GPUs that each job had when it was last seen running
        headers = {"X-SLURM-USER-TOKEN": token(plan)}
        base = f"{plan.slurm_url}/slurm/v0.0.42/"
        self._http = httpx.Client(
            base_url=base,
            headers=headers,
            timeout=30,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def sbatch(self, gres: str, user: str = "", **fields: Any) -> int:
        job = {
            "script": "#!/bin/sh\nexec sleep 3600\n",
            "current_working_directory": "/",
            "standard_output": "/dev/null",
            "environment": ["PATH=/usr/bin:/bin"],
            "tres_per_node": f"gres/{gres}" if gres else "",
        }
        reply = self._call("POST", "job/submit", {"job": job | fields}, user)
        return int(reply["job_id"])

    def sbatch_gpus(self, count: int, node: str = "", **fields: Any) -> int:
        return self.sbatch(f"gpu:{count}", **(fields | {"required_nodes": [node]} if node else fields))

    def run_trivial_job(self, node: str) -> None:
        """Runs a job that does nothing on the node, and waits until its Epilog has run."""
        job_id = self.sbatch("", required_nodes=[node], script=TRIVIAL_SCRIPT)
        wait_for(lambda: self.state(job_id) == "COMPLETED", f"a job to run on {node}")

    def gpus(self, job_id: int) -> dict[str, list[int]]:
        """Returns the indices of a running job's GPUs on each node.

        Tests hold gresgate's reading against this one, so it shares no parser with it.
        """
        job = self.job(job_id)
        details = zip(as_listed(job["nodes"]), job["gres_detail"] or (), strict=False)
        gpus = {node: indices for node, detail in details if (indices := _gpu_indices(detail))}
        if gpus:
            self._seen[job_id] = gpus
        return gpus

    def gpu_holders(self, node: str) -> dict[int, int]:
        """Returns the job that holds each GPU of the node, by index.

        Slurm no longer says which GPUs a COMPLETING job has, so one counts only if this operator has seen it run.
        """
        holders: dict[int, int] = {}
        for job_id, states in self.states().items():
            if not {"RUNNING", "SUSPENDED", "COMPLETING"}.isdisjoint(states):
                gpus = self.gpus(job_id) or self._seen.get(job_id, {})
                holders |= dict.fromkeys(gpus.get(node, ()), job_id)
        return holders

    def scancel(self, job_id: int, user: str = "") -> None:
        self._call("DELETE", f"job/{job_id}", user=user)

    def job(self, job_id: int) -> Json:
        return dict(self._call("GET", f"job/{job_id}")["jobs"][0])

    def state(self, job_id: int) -> str:
        return "+".join(self.job(job_id)["job_state"])

    def live_jobs(self) -> list[int]:
        """Lists the jobs that hold resources or wait for them."""
        live = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}
        return [job_id for job_id, states in self.states().items() if not live.isdisjoint(states)]

    def node(self, name: str) -> Json:
        return dict(self._call("GET", f"node/{name}")["nodes"][0])

    def set_drain(self, name: str, reason: str) -> None:
        self._call("POST", f"node/{name}", {"state": ["DRAIN"], "reason": reason} if reason else {"state": ["UNDRAIN"]})

    def states(self) -> dict[int, list[str]]:
        return {int(job["job_id"]): job["state"] for job in self._call("GET", "jobs/state/")["jobs"]}

    def _call(self, method: str, path: str, body: Json | None = None, user: str = "") -> Json:
        try:
            reply = self._http.request(
                method, path, json=body, headers={"X-SLURM-USER-NAME": user} if user else {}
            ).json()
        except (httpx.HTTPError, ValueError) as error:
            raise LabError(f"slurmrestd: {method} {path}: {error}") from None
        if reply.get("errors"):
            raise LabError(f"Slurm: {method} {path}: {reply['errors']}")
        return dict(reply)


def _gpu_indices(detail: str) -> list[int]:
    spans = (span.split("-") for found in re.findall(r"gpu[^(]*\(IDX:([\d,-]+)\)", detail) for span in found.split(","))
    return [index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)]
