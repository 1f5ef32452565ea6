"""Brings a lab up. If that fails or is interrupted, nothing is left running."""

import secrets
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from gresgate.core import names
from gresgate.core.errors import Invalid, suggestion
from gresgate.kube import paths
from gresgate.lab import control_plane, install
from gresgate.lab.api import ApiError, pods_path, write_private
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab
from gresgate.lab.plan import NAMESPACE, Plan, Shape
from gresgate.lab.played.models import MODELS
from gresgate.lab.ports import allot_ports
from gresgate.lab.processes import wait_for
from gresgate.lab.site import cgroups, guide, images, node
from gresgate.lab.slurm import real
from gresgate.lab.slurm.inventory import token
from gresgate.lab.slurm.programs import slurm_root, why_no_real_slurm
from gresgate.lab.tools import tool

_MARK = ".gresgate-lab"
_MOST_REAL_GPUS = 8  # that the stand-in NVML holds


def up(home: Path, shape: Shape, say: Callable[[str], object] = lambda _: None) -> Lab:
    lab = Lab(lay_out(home, shape))
    try:
        archives = _build_images(say) if shape.site else []
        say("Starting etcd and the API server")
        control_plane.start_api_server(lab.plan, lab.processes)
        if shape.slurm == "real":
            say("Starting slurmctld, slurmd and slurmrestd")
            lab.real_slurm.launch()
        control_plane.start_controllers(lab.plan, lab.processes, lab.api)
        _write_environment(lab)
        install.create_namespaces(shape, lab.api)
        if shape.slurm == "real" and lab.real_slurm.accounting:
            lab.real_slurm.accounting.let_people_run_pods()
            install.let_people_in(lab.api)
        if shape.site:
            _install_site(lab, archives, say)
        else:
            _install_processes(lab, say)
        lab.processes.launch("player", [sys.executable, "-m", "gresgate.lab.player", lab.plan.home])
        say("Waiting for the nodes")
        _wait_until_ready(lab)
        lab.processes.launch("restarter", [sys.executable, "-m", "gresgate.lab.restarter", lab.plan.home])
    except BaseException:
        lab.down()
        raise
    return lab


@contextmanager
def temporary(shape: Shape) -> Iterator[Lab]:
    """Runs a lab for a benchmark, without the restarts that would falsify it.

    If anything fails, its folder is kept for the logs.
    """
    home = Path(tempfile.mkdtemp(prefix="gresgate-lab-"))
    lab = up(home, shape)
    try:
        lab.processes.stop("restarter")
        yield lab
    finally:
        lab.down()
    shutil.rmtree(home)


def _build_images(say: Callable[[str], object]) -> list[Path]:
    say("Building the images, which takes minutes the first time")
    return [images.busybox_image(), images.scheduler_image(), images.gresgate_image()]


def _install_site(lab: Lab, archives: list[Path], say: Callable[[str], object]) -> None:
    say(f"Booting {lab.plan.shape.real_node}, with a real kubelet and containerd")
    if not cgroups.own_cgroups():
        say("Its containers run without their limits, for this machine has no writable cgroup v1")
    node.set_up(lab.plan, lab.processes, lab.api, archives)
    say("Installing gresgate with helm, by the install guide")
    guide.install(lab.plan)


def _install_processes(lab: Lab, say: Callable[[str], object]) -> None:
    say("Installing gresgate from the chart")
    install.install(lab.plan, lab.api)
    for number in range(lab.plan.shape.replicas):
        install.start_replica(lab.plan, lab.processes, lab.api, number)


def _check(shape: Shape) -> None:
    if shape.gpu_model not in MODELS:
        raise Invalid(f"no GPU model {shape.gpu_model!r}; {suggestion(shape.gpu_model, MODELS)}")
    if shape.slurm != "real" and (shape.site or shape.accounting):
        raise Invalid(f"{'--site' if shape.site else '--accounting'} needs real Slurm")
    if shape.site and not (shape.slurm_mig_nodes or shape.shared_nodes):
        raise Invalid(
            "--site needs --shared-nodes or --slurm-mig-nodes of at least 1, for one of those is its real node"
        )
    if shape.site and shape.cloud:
        raise Invalid("--site does not go with --cloud, whose stand-in its pods cannot reach")
    if shape.site and shape.gpus > _MOST_REAL_GPUS:
        raise Invalid(f"--site takes at most --gpus {_MOST_REAL_GPUS}")
    if shape.site and (why := node.why_no_real_node()):
        raise LabError(f"a real kubelet cannot run here: {why}")
    if shape.slurm == "real" and (why := why_no_real_slurm()):
        raise LabError(f"real Slurm cannot run here: {why}. Use --slurm sim")


def lay_out(home: Path, shape: Shape) -> Plan:
    _check(shape)
    home = _claim_folder(home)
    tool("etcd")
    if shape.slurm == "real":
        slurm_root(shape.slurm_suite, shape.accounting)
    ports = allot_ports([*control_plane.PORTS, *install.ports_for(shape), *real.ports_for(shape)])
    runtime = Path(tempfile.mkdtemp(prefix="gresgate-", dir="/tmp"))
    runtime.chmod(0o755)
    (runtime / "private").mkdir(0o700)
    plan = Plan(shape, str(home), str(runtime), ports)
    plan.save()
    write_private(plan.slurm_key, secrets.token_bytes(32))
    write_private(plan.slurm_token, f"SLURM_JWT={token(plan)}\n")
    return plan


def _claim_folder(home: Path) -> Path:
    """Takes a folder that is empty or was a lab's before, and no other, for a lab overwrites and removes files."""
    home = home.absolute()
    if (home / "lab.json").exists():
        if any(map((old := Lab.at(home)).processes.find, old.processes.names())):
            raise Invalid(f"a lab is up in {home}; end it with `gresgate lab down --dir {shlex.quote(str(home))}`")
        old.down()
    try:
        home.mkdir(parents=True, exist_ok=True)
        taken = [
            name
            for name in ("env", "kubeconfig", "logs", "processes", "control-plane", "gresgate.yaml", "site")
            if (home / name).exists()
        ]
        if taken and not (home / _MARK).exists():
            raise Invalid(f"{home} holds a {taken[0]} that is not a lab's; choose another folder")
        (home / _MARK).touch()
    except OSError as error:
        raise Invalid(f"cannot use {home}: {error.strerror}") from None
    for name in ("logs", "site"):
        shutil.rmtree(home / name, ignore_errors=True)
    return home


def _wait_until_ready(lab: Lab) -> None:
    api, shape = lab.api, lab.plan.shape
    lab.wait_for_replicas()
    install.create_pools(shape, api)
    lab.processes.wait_for("player", lab.plan.control_socket.exists, seconds=90 + len(shape.nodes))
    if shape.slurm == "real":
        lab.real_slurm.wait_until_ready()

    def agents_have_reported() -> bool:
        records = api.items(paths.GPU_NODES)
        reported = sum("inSlurm" in record["spec"] and "gpus" in record.get("status", {}) for record in records)
        return reported == sum(planned.has_agent for planned in shape.nodes)

    lab.processes.wait_for("player", agents_have_reported)
    if shape.slurm != "none":
        lab.processes.wait_for("player", lambda: slurms_nodes_are_labelled(lab), seconds=90 + len(shape.nodes))
    if not shape.slurm_external:
        lab.prove_fences(*(planned.name for planned in shape.nodes if planned.gpus == "shared"))
    lease = paths.named(paths.namespaced("coordination.k8s.io/v1", NAMESPACE, "leases"), "gresgate-scheduler")
    lab.processes.wait_for("node" if shape.site else "scheduler-0", lambda: api.find(lease))
    for namespace in ("default", *shape.namespaces):
        account = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
        lab.processes.wait_for("controller-manager", partial(api.find, account))
    wait_for(lambda: admits_slices(lab), "the API server to call the webhook")
    wait_for(lambda: not _admits(lab, "default", {}), "the admission policies to take effect")


def slurms_nodes_are_labelled(lab: Lab) -> bool:
    labelled = {item["metadata"]["name"] for item in lab.api.items(paths.NODES, labelSelector=names.SLURM_LABEL)}
    return labelled >= {planned.name for planned in lab.plan.shape.slurm_members}


def admits_slices(lab: Lab) -> bool:
    return _admits(lab, "mig", {names.MIG_PREFIX + "1g.10gb": 1})


def _admits(lab: Lab, namespace: str, limits: dict[str, int]) -> bool:
    container = {"name": "main", "image": "probe", "resources": {"limits": limits}}
    pod = {"metadata": {"name": "probe"}, "spec": {"schedulerName": names.SCHEDULER, "containers": [container]}}
    try:
        created = lab.api.create(pods_path(namespace), pod, dryRun="All")
    except ApiError:
        return False
    return not limits or "schedulingGates" in created["spec"]


def _write_environment(lab: Lab) -> None:
    plan, slurm = lab.plan, lab.real_slurm if lab.plan.shape.slurm == "real" else None
    programs = plan.runtime / "bin"  # the tools' own folder would put its openssl and the like on the path too
    programs.mkdir()
    for name in ("kubectl", "helm"):
        (programs / name).symlink_to(tool(name))
    for name in ("gresgate", "kubectl-gresgate", "kubectl_complete-gresgate"):
        if (script := Path(sysconfig.get_path("scripts"), name)).exists():
            (programs / name).symlink_to(script)
    variables = {"KUBECONFIG": plan.kubeconfig, "GRESGATE_LAB": plan.home, **(slurm.environment if slurm else {})}
    if plan.shape.site:  # the installed address leads to slurmrestd only inside the node
        variables["GRESGATE_SLURM_URL"] = plan.slurm_url
    path = f"{programs}:{slurm.programs}" if slurm else str(programs)
    lines = [f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items()]
    (plan.home / "env").write_text("".join(lines) + f'export PATH={shlex.quote(path)}:"$PATH"\n')
