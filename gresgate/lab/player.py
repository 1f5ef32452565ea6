"""The one process that plays every node, the cloud, and a simulated Slurm. It is controlled through a socket."""

import asyncio
import logging
import sys
from pathlib import Path

import uvloop
from aiohttp import web

from gresgate.cluster.cache import Cache
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.lab.api import Api
from gresgate.lab.plan import Plan, PlannedNode
from gresgate.lab.played.balancer import Balancer
from gresgate.lab.played.fleet import PlayedFleet
from gresgate.lab.played.machine import Machine
from gresgate.lab.played.pods import PlayedPod
from gresgate.lab.site.node import RealMachine
from gresgate.lab.slurm.sim_server import SimSlurm
from gresgate.runtime.work import Loop, run_all


async def play(plan: Plan) -> None:
    async with Kube(plan.kubeconfig) as kube:
        pods = Cache(kube, paths.PODS, dict, PlayedPod, {"fieldSelector": "spec.nodeName!="})
        parts: dict[str, object] = {}
        loops: list[Loop] = [pods]
        api = Api(plan.kubeconfig)

        def machine_for(node: PlannedNode) -> Machine:
            parts[node.name] = machine = Machine(plan, node, kube, pods)
            return machine

        if plan.shape.cloud:
            from gresgate.lab.cloud.server import GkeServer  # Google's client takes a second to import

            parts["cloud"] = cloud = GkeServer(plan.ports["cloud"], PlayedFleet(api, machine_for))
            loops.append(cloud)
        if plan.shape.slurm == "sim":
            parts["slurm"] = simulated = SimSlurm(plan)
            loops.append(simulated)
        if plan.shape.replicas > 1 and not plan.shape.site:
            loops.append(
                Balancer(plan.ports["balancer"], [plan.ports[f"webhook-{n}"] for n in range(plan.shape.replicas)])
            )
        running = asyncio.create_task(run_all(*loops))
        for node in plan.shape.nodes:
            if plan.shape.site and node.name == plan.shape.real_node:
                parts[node.name] = RealMachine(plan)
            else:
                await machine_for(node).join(api)
        orders = await _take_orders(parts, plan.control_socket)
        try:
            await running
        finally:
            await orders.cleanup()


async def _take_orders(parts: dict[str, object], socket: Path) -> web.AppRunner:
    async def obey(request: web.Request) -> web.Response:
        action = getattr(parts[request.match_info["part"]], request.match_info["action"])
        return web.json_response(await action(**await request.json()))

    application = web.Application()
    application.router.add_post("/{part}/{action:[a-z][a-z_]*}", obey)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.UnixSite(runner, socket).start()
    return runner


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s %(message)s")
    uvloop.run(play(Plan.load(Path(sys.argv[1]))))
