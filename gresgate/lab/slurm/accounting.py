"""Real slurmdbd on a MariaDB of its own, with the associations and limits of the manual."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from gresgate.lab.api import write_private
from gresgate.lab.plan import LOAN_USER, PEOPLE_QOS, SHARED_USER, SLURM_USER, TENANT_USER, Plan
from gresgate.lab.ports import is_listening
from gresgate.lab.processes import Processes, output_of
from gresgate.lab.slurm.inventory import gres_of
from gresgate.lab.slurm.manual import excerpt
from gresgate.lab.slurm.users import PEOPLE

TENANT_ACCOUNT, SHARED_ACCOUNT, PEOPLE_ACCOUNT = "hpc", "shared", "science"


class Accounting:
    def __init__(self, plan: Plan, processes: Processes, root: Path, environment: Mapping[str, str]) -> None:
        self._plan = plan
        self._processes = processes
        self._root = root
        self._environment = dict(environment)
        self._folder = plan.runtime / "slurm"
        self._database = self._folder / "database"

    def configuration(self) -> str:
        """Returns its lines of slurm.conf."""
        return excerpt("accounting.conf") + (
            "MCSPlugin=mcs/label\n"  # by which the pods of alice and bob share a node, and their sbatch jobs keep off
            "AccountingStorageHost=127.0.0.1\n"
            f"AccountingStoragePort={self._plan.ports['slurmdbd']}\n"
            f"AccountingStoragePass={self._folder}/munge.sock\n"
        )

    def launch(self) -> None:
        port, socket = self._plan.ports["slurmdbd"], self._launch_database()
        template = Path(__file__).with_name("slurmdbd.conf").read_text()
        settings = self._folder / "slurmdbd.conf"
        write_private(settings, template.format(folder=self._folder, root=self._root, user=SLURM_USER, port=port))
        shutil.chown(settings, SLURM_USER)
        environment = self._environment | {"MYSQL_UNIX_PORT": str(socket)}
        self._processes.launch("slurmdbd", [self._root / "programs/slurmdbd", "-D"], environment, SLURM_USER)
        self._processes.wait_for("slurmdbd", lambda: is_listening(port))

    def add_associations(self) -> None:
        """Adds the tenants' associations.

        It must follow slurmctld's start, which is when slurmdbd learns of the cluster and of gres/mig.
        """
        shape, gpus, slices = self._plan.shape, self._ample("gpu"), self._ample("mig")
        self.run(excerpt("reserve-slices.sh"))
        self.run(excerpt("add-tenant.sh"), user=TENANT_USER, account=TENANT_ACCOUNT, gpus=gpus, slices=slices)
        if shape.shared_nodes:
            self.run(excerpt("add-tenant.sh"), user=SHARED_USER, account=SHARED_ACCOUNT, gpus=gpus, slices=slices)
            self.run(excerpt("add-loan-user.sh"), user=LOAN_USER)
        self.run(
            'sacctmgr -i add account "$account"; sacctmgr -i add user "$users" Account="$account"',
            account=PEOPLE_ACCOUNT,
            users=",".join((*PEOPLE, SLURM_USER)),
        )

    def let_people_run_pods(self) -> None:
        """Gives alice and bob the QOS of their tenant, which lifts the limit that keeps sbatch jobs from slices."""
        self.run(excerpt("add-people.sh"), qos=PEOPLE_QOS, users=",".join(PEOPLE), slices=self._ample("mig"))

    def run(self, script: str, **variables: object) -> str:
        """Runs commands as Slurm's administrator would, in a shell."""
        environment = self._environment | {name: str(value) for name, value in variables.items()}
        environment["PATH"] = f"{self._root / 'programs'}:{os.environ.get('PATH', os.defpath)}"
        return output_of("sh", "-euc", script, environment=environment)

    def _ample(self, gres: str) -> int:
        """Returns a limit above what the lab has, so that it binds only once someone lowers it."""
        shape = self._plan.shape
        held = (item for node in shape.slurm_members for item in gres_of(node, shape))
        return 2 * sum(item.units for item in held if item.name == gres) + 8

    def _launch_database(self) -> Path:
        """Starts MariaDB, with no port and no passwords. Its socket is in a folder that only SlurmUser can enter."""
        shared, socket = self._root / "usr/share/mariadb", self._database / "mariadb.sock"
        self._database.mkdir(0o700)
        shutil.chown(self._database, SLURM_USER)
        server = [
            self._root / "programs/mariadbd",
            "--no-defaults",
            f"--user={SLURM_USER}",
            f"--basedir={self._root / 'usr'}",
            f"--datadir={self._database}",
            f"--tmpdir={self._database}",
            f"--socket={socket}",
            "--skip-networking",
            "--skip-grant-tables",
            "--innodb-log-file-size=16M",
            "--innodb-flush-log-at-trx-commit=0",  # the data goes with the lab
        ]
        system_tables = (shared / "mariadb_system_tables.sql").read_text()
        # slurmdbd can make its own database, but with MariaDB 11.8's client library it then fails its first query.
        databases = "CREATE DATABASE slurm_acct_db;\nCREATE DATABASE mysql;\nUSE mysql;\n"
        output_of(*server, "--bootstrap", stdin=databases + system_tables)
        self._processes.launch("mariadb", server)
        self._processes.wait_for("mariadb", socket.exists)
        return socket
