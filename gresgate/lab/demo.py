"""A tour of gresgate. Each line is printed when what it says has been seen to happen."""

import shlex
import shutil
import tempfile
import time
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.text import Text

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.startup import up
from gresgate.lab.user import User, tpu_pod

_SLOTS, _SLOT_WIDTH = 8, 8
_COLOURS = {1: "green", 2: "cyan", 4: "yellow", 8: "magenta"}
_PODS = {"train": "3g.40gb", "serve": "2g.20gb", "chat": "1g.10gb", "embed": "1g.10gb"}
_BORROWERS = {"notebook": "3g.40gb", "serve": "2g.20gb", "chat": "1g.10gb"}
_SHARED_NODE = "shared-0"
_VALUES = {"slurm": {"loans": {"idleSeconds": 1}}}


def run_demo(slurm: Literal["real", "sim"], keep: bool = False) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    home = Path(tempfile.mkdtemp(prefix="gresgate-demo-"))
    lab, failed, kept = None, False, False
    try:
        lab = up(
            home,
            Shape(slurm=slurm, cloud=True, shared_nodes=1, values=_VALUES),
            lambda step: console.print(step, style="dim"),
        )
        tour = _Tour(lab, console)
        tour.give()
        if keep:
            tour.leave_things_to_see()
            kept = True
    except LabError as error:
        failed = True
        raise LabError(f"{error}\nThe logs are kept in {home}") from None
    finally:
        if lab and not kept:
            lab.down()
        if not (failed or kept):
            shutil.rmtree(home)
    if not kept:
        console.print("\nEvery step passed, and the lab is gone. To explore one: gresgate demo --keep", style="bold")


class _Tour:
    def __init__(self, lab: Lab, console: Console) -> None:
        self._lab = lab
        self._console = console
        self._mig, self._hpc = User(lab.api, "mig"), User(lab.api, "hpc")
        self._tpu, self._shared = User(lab.api, "tpu"), User(lab.api, "shared")
        self._slurm = Operator(lab.plan)
        self._began = time.monotonic()

    def give(self) -> None:
        real = self._lab.plan.shape.slurm == "real"
        slurm = f"real {self._lab.real_slurm.command('sinfo', '-V').strip()}" if real else "simulated Slurm"
        kubernetes = self._lab.api.get("/version")["gitVersion"]
        self._console.print(f"\nReal Kubernetes {kubernetes}, {slurm}, emulated H100s, a stand-in for GKE.")
        steps = {
            "One GPU goes from an sbatch job to slices": self._lend,
            "It goes back to sbatch whole, and then to a pod": self._give_back,
            "Slices are carved on demand, and packed": self._pack,
            "A pod that does not fit waits, says why, and starts when room frees": self._wait_for_room,
            "The node reboots, and its pods get their slices back": self._reboot,
            "A pod waits in Slurm's queue like any other job": self._queue,
            "A cancelled job takes its pod away": self._cancel,
            "A TPU workload gets a node pool": self._provision,
            "Its selectors change, and the pool is replaced": self._drift,
            "The workload is deleted, and its pool is collected": self._collect,
        }
        for number, (title, step) in enumerate(steps.items(), start=1):
            self._console.print(f"\n{number}. {title}", style="bold")
            self._began = time.monotonic()
            step()

    def leave_things_to_see(self) -> None:
        self._mig.create("large", {"7g.80gb": 1})
        for name in ("first", "second"):
            self._hpc.create(name, {"gpu": 1})
        self._shared.create("notebook", {"3g.40gb": 1})
        self._tpu.create_job("train", tpu_pod("2x4"), pods=2)
        self._console.print(
            "\nEvery step passed. The lab stays up, with some pods that run and some that wait.", style="bold"
        )
        self._console.print(f"The live page, under the lab's own certificate:\n  {self._lab.page_address()}")
        commands = ("gresgate status", "gresgate explain -n mig large", "gresgate doctor", "gresgate lab down")
        self._console.print(
            "\n  ".join(["In a shell:", f". {shlex.quote(str(self._lab.plan.home / 'env'))}", *commands])
        )

    def _lend(self) -> None:
        batch = self._slurm.sbatch_gpus(1, _SHARED_NODE)
        self._until_batch_job_runs(batch)
        for name, profile in _BORROWERS.items():
            self._shared.create(name, {profile: 1})
        self._say(f"{len(_BORROWERS)} pods ask for slices")
        self._say(f"pod notebook waits: {self._shared.until_waiting('notebook', Reason.LOAN_PENDING, 'PENDING')}")
        self._slurm.scancel(batch)
        self._say(f"batch job {batch} ends")
        for name in _BORROWERS:
            self._shared.until_ready(name)
        self._say("gresgate borrows the GPU and turns MIG on, and the pods run")
        self._draw(_SHARED_NODE)

    def _give_back(self) -> None:
        batch = self._slurm.sbatch_gpus(1, _SHARED_NODE)
        self._say(f"batch job {batch} wants the GPU, and is {self._slurm.state(batch)}")
        for name in _BORROWERS:
            self._shared.delete(name)
        self._say("the pods are deleted")
        self._until_batch_job_runs(batch)
        self._shared.create("train", {"gpu": 1})
        self._shared.until_waiting("train", Reason.SLURM_PENDING)
        self._slurm.scancel(batch)
        self._shared.until_ready("train")
        self._say(f"batch job {batch} ends, and pod train, which asked for nvidia.com/gpu, runs")
        self._draw_whole("train", ["shared/train"])
        self._shared.delete("train")

    def _until_batch_job_runs(self, job: int) -> None:
        wait_for(lambda: self._slurm.state(job) == "RUNNING", "the batch job to run")
        self._say(f"batch job {job} has the only GPU of {_SHARED_NODE}, with MIG off")
        self._draw_whole(f"batch job {job}", [])

    def _pack(self) -> None:
        for name, profile in _PODS.items():
            self._mig.create(name, {profile: 1})
            self._say(f"pod {name} asks for {profile}, and runs on {self._mig.until_ready(name)['spec']['nodeName']}")
        self._draw()

    def _wait_for_room(self) -> None:
        self._mig.create("tune", {"3g.40gb": 1})
        self._say(f"pod tune waits: {self._mig.until_waiting('tune', Reason.NO_SLICE_FREE)}")
        self._mig.delete("train")
        self._say("pod train is deleted")
        self._mig.until_ready("tune")
        self._say("pod tune runs")
        self._draw()

    def _reboot(self) -> None:
        uids = {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in self._mig.pods()}
        self._lab.order("mig-0", "crash")
        self._lab.order("mig-0", "boot", agent=False)
        wait_for(lambda: all(self._mig.condition(n, "Ready")["status"] == "False" for n in uids), "the pods to stop")
        self._say("mig-0 is up again with no slices, and its pods wait for the agent")
        self._draw()
        self._lab.order("mig-0", "start_agent")
        if any(self._mig.until_ready(name)["metadata"]["uid"] != uid for name, uid in uids.items()):
            raise LabError("a pod was replaced")
        self._say(f"the same {len(uids)} pods run again")
        self._draw()

    def _queue(self) -> None:
        batch = self._slurm.sbatch_gpus(1, "hpc-0")
        wait_for(lambda: self._slurm.state(batch) == "RUNNING", "the batch job to run")
        self._say(f"batch job {batch} takes the only GPU of hpc-0")
        self._hpc.create("simulate", {"gpu": 1})
        self._say(f"pod simulate waits: {self._hpc.until_waiting('simulate', Reason.SLURM_PENDING)}")
        self._slurm.scancel(batch)
        self._say(f"batch job {batch} ends")
        node, job = self._hpc.until_ready("simulate")["spec"]["nodeName"], self._hpc.job_of("simulate")
        self._say(f"job {job} is {self._slurm.state(job)}, and pod simulate runs on {node}")

    def _cancel(self) -> None:
        self._slurm.scancel(job := self._hpc.job_of("simulate"))
        self._say(f"job {job} is cancelled")
        self._hpc.until_gone("simulate")
        self._say(f"pod simulate is gone: {self._hpc.events('simulate').get(Reason.JOB_ENDED)}")

    def _provision(self) -> None:
        self._tpu.create_set("infer", tpu_pod("2x2"))
        self._say(f"pod infer-0 waits: {self._tpu.until_waiting('infer-0', Reason.POOL_PROVISIONING)}")
        self._say(f"pod infer-0 runs on {self._tpu.until_ready('infer-0')['spec']['nodeName']}")

    def _drift(self) -> None:
        spot = {"spec": {"template": {"spec": {"nodeSelector": {names.SPOT: "true"}}}}}
        self._lab.api.patch(self._tpu.path("apps/v1", "statefulsets", "infer"), spot)
        self._say("StatefulSet infer now asks for spot machines")
        self._say(f"pod infer-0 waits: {self._tpu.until_waiting('infer-0', Reason.POOL_DRIFTED, '->')}")
        node = self._tpu.until_ready("infer-0")["spec"]["nodeName"]
        if [pool["config"].get("spot") for pool in self._lab.cloud_pools()] != [True]:
            raise LabError("the cloud does not have exactly one pool, of spot machines")
        self._say(f"pod infer-0 runs on {node}, a spot machine")

    def _collect(self) -> None:
        self._lab.api.delete(self._tpu.path("apps/v1", "statefulsets", "infer"))
        self._say("StatefulSet infer is deleted")
        wait_for(lambda: not self._lab.cloud_pools(), "the pool to be deleted")
        events = self._lab.api.items("/api/v1/events", fieldSelector=f"reason={Reason.POOL_UNNEEDED}")
        self._say(f"the cloud has no pool left: {events[-1]['message']}")

    def _say(self, what: str) -> None:
        self._console.print(Text.assemble((f"  {time.monotonic() - self._began:5.2f} s  ", "dim"), what))

    def _draw_whole(self, holder: str, pods: list[str]) -> None:
        (gpu,) = self._lab.devices(_SHARED_NODE)
        if gpu["mig"] or gpu["pods"] != pods:
            raise LabError(f"{holder} should have the GPU whole and alone, but the node shows {gpu}")
        self._console.print(Text.assemble("   GPU 0   ", (f"[{holder:^{_SLOTS * _SLOT_WIDTH - 2}}]", _COLOURS[_SLOTS])))

    def _draw(self, node: str = "mig-0") -> None:
        """Draws the hardware's own slices, named from the ledger."""
        allocations = self._lab.api.get(paths.named(paths.GPU_NODES, node))["spec"].get("allocations", ())
        owners = {allocation["start"]: allocation["pod"]["name"] for allocation in allocations}
        slices = {piece["start"]: piece for piece in self._lab.gpus(node)}
        row, slot = Text("   GPU 0   "), 0
        while slot < _SLOTS:
            size = slices[slot]["size"] if slot in slices else 1
            label, style = (owners.get(slot, "?"), _COLOURS[size]) if slot in slices else ("free", "dim")
            row.append(f"[{label:^{size * _SLOT_WIDTH - 2}}]", style)
            slot += size
        self._console.print(row)
