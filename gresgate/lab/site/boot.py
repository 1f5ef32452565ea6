"""The process that is the real node's power: it boots the node, and when it is killed all on the node dies."""

import asyncio
import json
import os
import sys
from pathlib import Path

from gresgate.lab.nvml.stand_in import NvmlStandIn
from gresgate.lab.plan import Plan
from gresgate.lab.played import host
from gresgate.lab.site import cgroups
from gresgate.lab.site.network import NODE_ADDRESS, private_network
from gresgate.lab.tools import container_runtime

_LABELS = {"nvidia.com/gpu.present": "true"}
_NAMESPACES = ("--mount", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc")


async def boot(plan: Plan) -> int:
    root, node = plan.real_node_root, plan.shape.node(plan.shape.real_node)
    _load_driver(plan)
    environment = {
        "PATH": f"{root}/bin:{container_runtime()}/programs:{os.environ['PATH']}",
        "KUBECONFIG": str(plan.home / f"control-plane/system:node:{node.name}"),
        "HIERARCHIES": " ".join(cgroups.enter(plan)),
        "NODE_NAME": node.name,
        "NODE_ADDRESS": NODE_ADDRESS,
        "NODE_LABELS": ",".join(f"{key}={value}" for key, value in (node.labels | _LABELS).items()),
    }
    command = ("setpriv", "--pdeathsig=KILL", "unshare", *_NAMESPACES, "--fork", "--kill-child")
    async with private_network(plan):
        script = Path(__file__).with_name("node.sh")
        return await (await asyncio.create_subprocess_exec(*command, "sh", script, root, env=environment)).wait()


def _load_driver(plan: Plan) -> None:
    """Leaves the GPUs with no slices, and writes the CDI spec of a container toolkit, with files that exist."""
    root = plan.real_node_root
    if (root / "nvml").exists():
        NvmlStandIn(root / "nvml").reboot()
    else:
        NvmlStandIn.install(root / "nvml", root / "proc", plan.shape.gpu_model, plan.shape.gpus)
    if plan.shape.shared_nodes:  # in the order of the bus, for the lab's pool sets no gpuOrder
        NvmlStandIn(root / "nvml").set_minors(range(plan.shape.gpus))
    host.boot(root)
    (root / "run").mkdir(exist_ok=True)
    (library := root / "libcuda.so.1").touch()
    mount = {"hostPath": str(library), "containerPath": "/usr/lib/libcuda.so.1", "options": ["ro", "bind"]}
    edits = {"deviceNodes": [{"path": "/dev/nvidiactl", "hostPath": "/dev/null"}], "mounts": [mount]}
    toolkit = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "containerEdits": edits}
    (root / "etc/cdi/nvidia.json").write_text(json.dumps(toolkit))


if __name__ == "__main__":
    sys.exit(asyncio.run(boot(Plan.load(Path(sys.argv[1])))))
