"""What a person does to the lab's Slurm behind gresgate's back, through slurmrestd so that it works on either kind."""

from typing import Any

import httpx

from gresgate.kube.client import Json
from gresgate.lab.errors import LabError
from gresgate.lab.plan import Plan
from gresgate.lab.slurm.inventory import token


class Operator:
    def __init__(self, plan: Plan) -> None:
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

    def scancel(self, job_id: int) -> None:
        self._call("DELETE", f"job/{job_id}")

    def job(self, job_id: int) -> Json:
        return dict(self._call("GET", f"job/{job_id}")["jobs"][0])

    def state(self, job_id: int) -> str:
        return "+".join(self.job(job_id)["job_state"])

    def live_jobs(self) -> list[int]:
        """Lists the jobs that hold resources or wait for them."""
        live = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}
        return [int(job["job_id"]) for job in self._call("GET", "jobs/state/")["jobs"] if live & set(job["state"])]

    def node(self, name: str) -> Json:
        return dict(self._call("GET", f"node/{name}")["nodes"][0])

    def set_drain(self, name: str, reason: str) -> None:
        self._call("POST", f"node/{name}", {"state": ["DRAIN"], "reason": reason} if reason else {"state": ["UNDRAIN"]})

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
