"""Real munged, slurmctld, slurmd and slurmrestd, on loopback, from a private folder."""

import secrets
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from gresgate.lab.api import write_private
from gresgate.lab.errors import LabError
from gresgate.lab.plan import KILL_WAIT_SECONDS, REST_USER, SLURM_USER, Plan, Shape
from gresgate.lab.ports import is_listening
from gresgate.lab.processes import Processes, output_of
from gresgate.lab.slurm.accounting import Accounting
from gresgate.lab.slurm.inventory import CPUS, MEBIBYTES, PARTITIONS, gres_of
from gresgate.lab.slurm.manual import excerpt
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
            command = [self.programs / "slurmd", "-D", "-N", node.name, "-d", self.programs / "slurmstepd"]
            launch(f"slurmd-{node.name}", command, self.environment)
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
        return own + excerpt("slurm.conf") + (self.accounting.configuration() if self.accounting else "")

    def _nodes(self) -> str:
        shape, lines = self._plan.shape, []
        for node in shape.slurm_members:
            reach = "State=EXTERNAL" if shape.slurm_external else f"Port={self._plan.ports[f'slurmd-{node.name}']}"
            size = f"CPUs={CPUS} Sockets=1 CoresPerSocket={CPUS} ThreadsPerCore=1 RealMemory={MEBIBYTES}"
            lines.append(f"NodeName={node.name} NodeAddr=127.0.0.1 {size} Gres={gres_of(node, shape)} {reach}\n")
        return "".join(lines) + "".join(f"PartitionName={name} Nodes=ALL {rest}\n" for name, rest in PARTITIONS.items())

    def _gres(self) -> str:
        lines = []
        for node in self._plan.shape.slurm_members:
            gres = gres_of(node, self._plan.shape)
            if gres.name == "mig":
                lines.append(f"NodeName={node.name} Name=mig Count={gres.units} Flags=CountOnly\n")
                continue
            for index in range(gres.units):
                (self.folder / f"devices/nvidia{index}").touch()
            files = self.folder / f"devices/nvidia[0-{gres.units - 1}]"
            lines.append(f"NodeName={node.name} Name=gpu Type={gres.type} File={files}\n")
        return "".join(lines)


def end_job_processes(plan: Plan) -> None:
    """Ends this lab's slurmstepd processes, which detach from slurmd, and all beneath them.

    They are known by the spool folder, which is theirs alone.
    """
    spool = plan.runtime / "slurm/spool"
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "slurmstepd" and any(
                str(link.laddr).startswith(f"{spool}/") for link in process.net_connections("unix")
            ):
                for member in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
