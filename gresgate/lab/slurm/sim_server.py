"""A stand-in for slurmrestd v0.0.42, with the faults that a real one cannot be made to show."""

import asyncio
import pwd
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jwt
from aiohttp import web

from gresgate.core.objects.gres import parse_gres
from gresgate.kube.client import Json
from gresgate.lab.plan import SLURM_USER, Plan
from gresgate.lab.slurm.epilog import write_epilog
from gresgate.lab.slurm.inventory import PARTITIONS, TRIVIAL_SCRIPT, gres_of
from gresgate.lab.slurm.sim_cluster import Poll, Rejected, SimCluster, SimJob, SimNode

_TICK_SECONDS = 0.05
_USER = "X-SLURM-USER-NAME"


class SimSlurm:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._cluster = SimCluster([SimNode(node.name, gres_of(node, plan.shape)) for node in plan.shape.slurm_members])
        self._fault = ""
        self._runner: web.AppRunner | None = None
        self._epilogs: dict[subprocess.Popen[bytes], str] = {}  # with their nodes
        if plan.shape.shared_nodes:
            program = write_epilog(plan)
            for node in self._cluster.nodes.values():
                node.epilog = partial(self._start_epilog, program, node.name)

    async def run(self) -> None:
        await self.start("slurmrestd")
        while True:
            if self._fault != "down":
                self._cluster.tick()
            await asyncio.sleep(_TICK_SECONDS)

    async def start(self, daemon: str, wipe: bool = False) -> None:
        if wipe:
            self._cluster.wipe()
        if daemon == "slurmctld":
            self._fault = ""
        elif self._runner is None:
            self._runner = web.AppRunner(self._application(), access_log=None, shutdown_timeout=0)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self._plan.ports["slurmrestd"]).start()

    async def stop(self, daemon: str) -> None:
        if daemon == "slurmctld":
            self._fault = "down"
        elif self._runner:
            await self._runner.cleanup()
            self._runner = None

    async def fail(self, fault: str) -> None:
        """Sets the fault: slow, error-in-200, empty, garbage, endless, lost-submit-reply, no-cancel, or "" for none."""
        self._fault = fault

    async def alter(self, job: int, **changes: Any) -> None:
        vars(self._cluster.job(job)).update(changes)

    async def purge(self, jobs: list[int]) -> None:
        for job in jobs:
            del self._cluster.jobs[job]

    async def reconfigure(self) -> None:
        self._cluster.reconfigure()

    async def power_off(self, node: str) -> None:
        self._cluster.power_off(node)
        for process in [process for process, name in self._epilogs.items() if name == node]:
            process.kill()
            process.wait()

    async def power_on(self, node: str) -> None:
        """Boots the node. Its jobs are requeued, as batch jobs are by default."""
        await asyncio.sleep(self._cluster.nodes[node].slurmd_start_time + 1 - time.time())  # so that the time moves
        self._cluster.power_on(node, requeue=True)

    def _start_epilog(self, program: Path, node: str, job_id: int) -> Poll:
        process = subprocess.Popen([program], env={"SLURM_JOB_ID": str(job_id), "SLURMD_NODENAME": node})
        self._epilogs = {other: name for other, name in self._epilogs.items() if other.returncode is None}
        self._epilogs[process] = node
        return process.poll

    def _application(self) -> web.Application:
        routes: dict[str, Callable[[web.Request, str], Awaitable[Json]]] = {
            "GET ping/": self._ping,
            "GET jobs/state/": self._states,
            "POST job/submit": self._submit,
            r"GET job/{id:\d+}": self._job,
            r"POST job/{id:\d+}": self._update,
            r"DELETE job/{id:\d+}": self._kill,
            "GET partitions/": self._partitions,
            "GET nodes/": self._nodes,
            "GET node/{name}": self._nodes,
            "POST node/{name}": self._update_node,
        }
        application = web.Application()
        for route, answer in routes.items():
            method, path = route.split()
            application.router.add_route(method, f"/slurm/v0.0.42/{path}", self._handler(answer))
        return application

    def _handler(self, answer: Callable[[web.Request, str], Awaitable[Json]]) -> Callable[[web.Request], Any]:
        async def handle(request: web.Request) -> web.StreamResponse:
            if answer == self._ping:
                return web.json_response(await answer(request, ""))
            if (user := self._user(request)) is None:
                return _failure(511, 1007, "Protocol authentication error")
            if (faulty := await self._faulty_reply(request)) is not None:
                return faulty
            try:
                result = await answer(request, user)
            except ConnectionError:
                return web.Response(status=400)  # the client died in the middle of its request
            except Rejected as error:
                return _failure(404 if error.number == 2017 else 500, error.number, str(error))
            if self._fault == "lost-submit-reply" and answer == self._submit:
                return web.Response(status=504, text="upstream timed out")
            return web.json_response(result | {"errors": []})

        return handle

    def _user(self, request: web.Request) -> str | None:
        try:
            claims = jwt.decode(
                request.headers.get("X-SLURM-USER-TOKEN", ""), self._plan.slurm_key.read_bytes(), ["HS256"]
            )
        except jwt.PyJWTError:
            return None
        user: str = request.headers.get(_USER, claims["sun"])
        return user if claims["sun"] in (user, SLURM_USER, "root") else None

    async def _faulty_reply(self, request: web.Request) -> web.StreamResponse | None:
        match self._fault:
            case "down":
                return _failure(502, 1800, "Unable to contact slurm controller (connect failure)")
            case "no-cancel" if request.method == "DELETE":
                return _failure(502, 1800, "Unable to contact slurm controller (connect failure)")
            case "error-in-200":
                return _failure(200, 5004, "Socket timed out on send/recv operation")
            case "empty":
                return web.json_response({"jobs": [], "nodes": [], "errors": []})
            case "garbage":
                return web.Response(status=404, text="<html>no such page</html>")
            case "slow":
                await asyncio.sleep(60)
            case "endless":
                stream = web.StreamResponse()
                await stream.prepare(request)
                with suppress(ConnectionError):
                    while True:
                        await stream.write(b" " * 2**20)
                return stream
        return None

    async def _ping(self, _request: web.Request, _user: str) -> Json:
        return {"pings": [{"pinged": "DOWN" if self._fault == "down" else "UP"}], "errors": []}

    async def _states(self, _request: web.Request, _user: str) -> Json:
        jobs = self._cluster.jobs.values()
        return {"jobs": [{"job_id": str(job.id), "state": self._cluster.states_of(job)} for job in jobs]}

    async def _submit(self, request: web.Request, user: str) -> Json:
        asked = (await request.json())["job"]
        job = SimJob(
            user=user,
            name=asked.get("name", ""),
            comment=asked.get("comment", ""),
            command=asked.get("argv", [""])[0],
            priority=0 if asked.get("hold") else 1,
            partition=asked.get("partition", "k8s"),
            node_count=asked.get("minimum_nodes", 1),
            cpus=asked.get("cpus_per_task", 1),
            mebibytes=asked.get("memory_per_node", {}).get("number", 0),
            gres=parse_gres(asked.get("tres_per_node", "")),
            shared=asked.get("shared", [""])[0],
            minutes=asked.get("time_limit", {}).get("number", 0),
            excluded=set(asked.get("excluded_nodes", ())),
            trivial=asked.get("script") == TRIVIAL_SCRIPT,
        )
        if required := set(asked.get("required_nodes", ())):
            self._cluster.check_names(required)
            job.excluded |= self._cluster.nodes.keys() - required
        return {"job_id": self._cluster.submit(job)}

    async def _job(self, request: web.Request, _user: str) -> Json:
        job = self._cluster.job(int(request.match_info["id"]))
        described = {
            "job_id": job.id,
            "name": job.name,
            "job_state": self._cluster.states_of(job),
            **_owner(job.user),
            "comment": job.comment,
            "command": job.command,
            "partition": job.partition,
            "priority": {"number": job.priority},
            "time_limit": {"number": job.minutes},
            "exit_code": {"return_code": {"number": job.exit_code}},
            "submit_time": {"number": int(job.submitted)},
            "preempt_time": {"number": int(job.preempted)},
            "nodes": ",".join(job.nodes),
            "job_resources": {"nodes": {"list": ",".join(job.nodes)}},
            "gres_detail": [_detail(job, indices) for indices in self._cluster.gpus_of(job).values()],
            "tres_per_node": ",".join(f"gres/{item}" for item in job.gres),
            "excluded_nodes": ",".join(sorted(job.excluded)),
            "restart_cnt": job.restarts,
            "state_reason": "Resources" if job.state == "PENDING" else "None",
            "start_time": {"number": int(job.started)},
            "end_time": {"number": self._cluster.end_time_of(job)},
        }
        return {"jobs": [described]}

    async def _update(self, request: web.Request, user: str) -> Json:
        asked, job = await request.json(), self._cluster.job(int(request.match_info["id"]))
        if "time_limit" in asked:
            self._cluster.set_time_limit(job, asked["time_limit"].get("number", 0), user in (SLURM_USER, "root"))
        excluded = set(asked.get("excluded_nodes", job.excluded))
        self._cluster.check_names(excluded)
        job.excluded, job.priority = excluded, asked.get("priority", {}).get("number", job.priority)
        return {}

    async def _kill(self, request: web.Request, user: str) -> Json:
        job = self._cluster.jobs.get(int(request.match_info["id"]))
        if job is None or job.over:
            error = (2021, "Job/step already completing or completed") if job else (2017, "Invalid job id specified")
            return {"status": [{"error": {"code": error[0], "message": error[1]}}]}
        if user not in (job.user, SLURM_USER, "root"):
            return {"status": [{"error": {"code": 2002, "message": "Access/permission denied"}}]}
        if request.query.get("signal") == "SIGUSR1":
            job.told_to_leave = True
        elif "signal" in request.query:
            self._cluster.signal(job, int(request.query["signal"]))
        else:
            self._cluster.end(job, "CANCELLED")
        return {"status": []}

    async def _partitions(self, _request: web.Request, _user: str) -> Json:
        alike = {"nodes": {"configured": ",".join(self._cluster.nodes)}, "partition": {"state": ["UP"]}}
        return {"partitions": [{"name": name, **alike} for name in PARTITIONS]}

    async def _nodes(self, request: web.Request, _user: str) -> Json:
        names = {request.match_info["name"]} if "name" in request.match_info else set(self._cluster.nodes)
        self._cluster.check_names(names)
        holders = self._cluster.holders()
        return {"nodes": [_describe(self._cluster.nodes[name], holders[name]) for name in sorted(names)]}

    async def _update_node(self, request: web.Request, _user: str) -> Json:
        asked, name = await request.json(), request.match_info["name"]
        self._cluster.check_names({name})
        self._cluster.nodes[name].reason = asked["reason"] if "DRAIN" in asked["state"] else ""
        return {}


def _owner(user: str) -> Json:
    try:
        return {"user_id": pwd.getpwnam(user).pw_uid, "user_name": user}
    except KeyError:
        return {"user_id": 99, "user_name": ""}


def _detail(job: SimJob, indices: tuple[int, ...]) -> str:
    others = (f"{item.name}(CNT:{item.units})" for item in job.gres if item.name != "gpu")
    return ",".join((f"gpu:{len(indices)}(IDX:{','.join(map(str, indices))})", *others))


def _describe(node: SimNode, holders: list[SimJob]) -> Json:
    used = sorted(index for job in holders for index in job.gpus.get(node.name, ()))
    states = ["MIXED" if holders else "IDLE", *(["DRAIN"] if node.reason else [])]
    return {
        "name": node.name,
        "state": states,
        "gres": ",".join(map(str, node.gres)),
        "gres_used": f"gpu:{len(used)}(IDX:{','.join(map(str, used)) or 'N/A'})",
        "reason": node.reason,
        "slurmd_start_time": {"number": node.slurmd_start_time},
    }


def _failure(status: int, number: int, text: str) -> web.Response:
    return web.json_response({"jobs": [], "errors": [{"error_number": number, "error": text}]}, status=status)
