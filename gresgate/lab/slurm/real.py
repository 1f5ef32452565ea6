"""Real munged, slurmctld, slurmd and slurmrestd, on loopback, from a private folder."""

import secrets
import shutil
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from gresgate.core.objects.gres import Gres
from gresgate.lab.api import write_private
from gresgate.lab.errors import LabError
from gresgate.lab.plan import KILL_WAIT_SECONDS, REST_USER, SLURM_USER, Plan, Shape
from gresgate.lab.ports import is_listening
from gresgate.lab.processes import Processes, output_of, wait_for
from gresgate.lab.slurm.accounting import Accounting
from gresgate.lab.slurm.epilog import write_epilog
from gresgate.lab.slurm.inventory import CPUS, MEBIBYTES, PARTITIONS, gres_of
from gresgate.lab.slurm.manual import excerpt
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.slurm.programs import slurm_root
from gresgate.lab.slurm.users import user_files, write_users

_CLIENT_PORTS = 8


def ports_for(shape: Shape) -> list[str]:
    daemons = (f"slurmd-{node.name}" for node in shape.slurm_members)
    clients = (f"srun-{n}" for n in range(_CLIENT_PORTS))
    return ["slurmctld", "slurmrestd", "slurmdbd", "slurmd", *clients, *daemons]


class RealSlurm:
    def __init__(self, plan: Plan, processes: Processes) -> None:
        self._plan = plan
        self._processes = processes
        self._root = slurm_root(plan.shape.slurm_suite, plan.shape.accounting)
        self.programs = self._root / "programs"
        self.folder = plan.runtime / "slurm"
        self.environment = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self.accounting: Accounting | None = None
        if plan.shape.accounting:
            self.environment |= user_files(self.folder)
            self.accounting = Accounting(plan, processes, self._root, self.environment)

    def command(self, name: str, *arguments: object) -> str:
        return output_of(self.programs / name, *arguments, environment=self.environment)

    def launch(self) -> None:
        folder, launch = self.folder, self._processes.launch
        self._write_files()
        munge = {"socket": "munge.sock", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        options = (f"--{option}={folder / name}" for option, name in munge.items())
        launch("munged", [self.programs / "munged", "-F", "--origin=127.0.0.1", *options], user=SLURM_USER)
        self._processes.wait_for("munged", (folder / "munge.sock").exists)
        if self.accounting:
            self.accounting.launch()
        launch("slurmctld", [self.programs / "slurmctld", "-D"], self.environment, SLURM_USER)
        self._wait_for_port("slurmctld")
        for node in () if self._plan.shape.slurm_external else self._plan.shape.slurm_members:
            self._launch_slurmd(node.name)
        address = f"127.0.0.1:{self._plan.ports['slurmrestd']}"
        plugins = "slurmctld,slurmdbd" if self.accounting else "slurmctld"
        rest = [self.programs / "slurmrestd", "-a", "rest_auth/jwt", "-s", plugins, address]
        launch("slurmrestd", rest, self.environment | {"SLURM_JWT": "daemon"}, REST_USER)
        if self.accounting:
            self._processes.wait_for("slurmctld", self._answers)
            self.accounting.add_associations()

    def wait_until_ready(self) -> None:
        self._wait_for_port("slurmrestd")
        self._processes.wait_for("slurmctld", self._nodes_are_up)

    def start(self, daemon: str, wipe: bool = False) -> None:
        if wipe:
            self._processes.stop(daemon)
            for path in (self.folder / "state").iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._processes.start(daemon)
        self._wait_for_port(daemon)

    def stop(self, daemon: str) -> None:
        """Stops a daemon. slurmctld is given time to save its state, which `start --wipe` is there to lose."""
        self._processes.stop(daemon, signal.SIGTERM if daemon == "slurmctld" else signal.SIGKILL)

    def reconfigure(self) -> None:
        self.command("scontrol", "reconfigure")

    def power_off(self, node: str) -> None:
        """Kills the node's slurmd, jobs and Epilogs. The lab's slurmctld takes no notice until the node is back."""
        name = f"slurmd-{node}"
        slurmd = self._processes.find(name)
        epilogs = slurmd.children(recursive=True) if slurmd else []
        self._processes.stop(name)
        _kill(epilogs)
        end_job_processes(self._plan, node)

    def power_on(self, node: str) -> None:
        """Starts the node's slurmd as after a boot, which requeues its jobs, and waits until slurmctld knows."""
        before = self._slurmd_start_time(node)
        wait_for(lambda: time.time() > before + 1, "the next second")  # so that the start time moves
        # By itself, slurmctld would spare jobs that began in the last 20 s. No real boot is that quick.
        reason = self.command("sinfo", "-hN", "-n", node, "-o", "%E").splitlines()[0]  # which slurmctld would keep
        reason = "Not responding" if reason == "none" else reason
        self.command("scontrol", "update", f"NodeName={node}", "State=DOWN", f"Reason={reason}")
        self._launch_slurmd(node, "-b")
        self._processes.wait_for(f"slurmd-{node}", lambda: self._slurmd_start_time(node) > before)

    def _slurmd_start_time(self, node: str) -> int:
        return int(Operator(self._plan).node(node)["slurmd_start_time"]["number"])

    def _launch_slurmd(self, node: str, *options: str) -> None:
        command = [self.programs / "slurmd", "-D", "-N", node, "-d", self.programs / "slurmstepd", *options]
        self._processes.launch(f"slurmd-{node}", command, self.environment)

    def _wait_for_port(self, daemon: str) -> None:
        self._processes.wait_for(daemon, lambda: is_listening(self._plan.ports[daemon]))

    def _answers(self) -> bool:
        with suppress(LabError):
            return bool(self.command("sinfo"))
        return False

    def _nodes_are_up(self) -> bool:
        with suppress(LabError):
            return set(self.command("sinfo", "-h", "-N", "-o%t").split()) <= {"idle"}
        return False

    def _write_files(self) -> None:
        folder, shape = self.folder, self._plan.shape
        for name in ("state", "devices", *(f"spool/{node.name}" for node in shape.slurm_members)):
            (folder / name).mkdir(parents=True)
        (folder / "slurm.conf").write_text(self._configuration() + self._nodes())
        (folder / "gres.conf").write_text(self._gres())
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (folder / "plugstack.conf").touch()
        if self.accounting:
            write_users(folder)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        write_private(folder / "jwt.key", self._plan.slurm_key.read_bytes())
        write_private(folder / "munge.key", secrets.token_bytes(128))
        for path in (folder, folder / "state", folder / "jwt.key", folder / "munge.key"):
            shutil.chown(path, SLURM_USER)

    def _configuration(self) -> str:
        template = Path(__file__).with_name("slurm.conf").read_text()
        ports = self._plan.ports
        clients = f"{ports['srun-0']}-{ports[f'srun-{_CLIENT_PORTS - 1}']}"
        names = {"folder": self.folder, "root": self._root, "user": SLURM_USER, "kill_wait": KILL_WAIT_SECONDS}
        own = template.format(**names, ports=ports, clients=clients, backfill=self._plan.shape.backfill_seconds)
        epilog = f"Epilog={write_epilog(self._plan)}\n" if self._plan.shape.shared_nodes else ""
        return own + epilog + excerpt("slurm.conf") + (self.accounting.configuration() if self.accounting else "")

    def _nodes(self) -> str:
        shape, lines = self._plan.shape, []
        for node in shape.slurm_members:
            reach = "State=EXTERNAL" if shape.slurm_external else f"Port={self._plan.ports[f'slurmd-{node.name}']}"
            size = f"CPUs={CPUS} Sockets=1 CoresPerSocket={CPUS} ThreadsPerCore=1 RealMemory={MEBIBYTES}"
            gres = ",".join(map(str, gres_of(node, shape)))
            lines.append(f"NodeName={node.name} NodeAddr=127.0.0.1 {size} Gres={gres} {reach}\n")
        return "".join(lines) + "".join(f"PartitionName={name} Nodes=ALL {rest}\n" for name, rest in PARTITIONS.items())

    def _gres(self) -> str:
        shape = self._plan.shape
        return "".join(
            self._gres_line(node.name, gres) for node in shape.slurm_members for gres in gres_of(node, shape)
        )

    def _gres_line(self, node: str, gres: Gres) -> str:
        if gres.name == "mig":
            return f"NodeName={node} Name=mig Count={gres.units} Flags=CountOnly\n"
        for index in range(gres.units):
            (self.folder / f"devices/nvidia{index}").touch()
        files = self.folder / f"devices/nvidia[0-{gres.units - 1}]"
        return f"NodeName={node} AutoDetect=off Name=gpu Type={gres.type} File={files}\n"


def end_job_processes(plan: Plan, node: str = "") -> None:
    """Ends the slurmstepd processes of this lab or of one node, which detach from slurmd, and all beneath them.

    They are known by the spool folder, which is theirs alone.
    """
    spool = plan.runtime / "slurm/spool" / node
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "slurmstepd" and any(
                str(link.laddr).startswith(f"{spool}/") for link in process.net_connections("unix")
            ):
                _kill((process, *process.children(recursive=True)))


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
