"""Does all of the agent's work on the node itself. Passes block, and run one at a time."""

from collections.abc import Callable, Collection
from time import monotonic
from typing import NamedTuple

from gresgate.agent import report
from gresgate.agent.absences import Absences
from gresgate.agent.carving import Carving
from gresgate.agent.cdi import Specs, device_id
from gresgate.agent.epilog import EpilogProof
from gresgate.agent.fences import Fences
from gresgate.agent.holdings import Claim, Holdings, claim_of
from gresgate.agent.host import Host, driver_is_being_upgraded
from gresgate.agent.numbering import renumbering
from gresgate.agent.sharing import Terms
from gresgate.agent.switches import Switches
from gresgate.agent.toolkit import NoToolkitSpec, ToolkitSpec, toolkit_spec
from gresgate.core.mig.gpu_node import Fault, GpuNodeSpec, GpuNodeStatus
from gresgate.core.objects.node import Node
from gresgate.nvml.api import Card, Hardware, HardwareError, SwitchingHardware

Prepared = dict[str, str]  # the CDI device of each container


class Outcome(NamedTuple):
    status: GpuNodeStatus
    prepared: dict[Claim, Prepared]


class Carver:
    def __init__(
        self,
        hardware: Hardware,
        host: Host,
        why_mig_must_wait: Callable[[], str] = lambda: "",
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._hardware = hardware
        self._why_mig_must_wait = why_mig_must_wait
        self._absences = Absences()
        self._host = host
        self._holdings = Holdings(host.holdings)
        self._specs = Specs(host)
        self._switches = Switches(host, clock)
        self._cards: dict[str, Card] = {}  # as the last pass left them; none if it could not tell
        self._has_node_to_itself = False  # no rival has run since the kubelet last listed no pod with a rival's GPU
        self.boot_id = host.boot_id()
        self.fences = Fences(host.fences, self.boot_id)
        self.epilog = EpilogProof(host.epilog_ran)

    def reconcile(self, wanted: GpuNodeSpec, node: Node, preparing: Collection[Claim] = ()) -> Outcome:
        """Makes the GPUs hold what is allotted, and prepares those ResourceClaims whose slices are there."""
        self._cards = {}
        self._note_unprepared()
        boot_id, (toolkit, no_toolkit) = self._host.boot_id(), self._toolkit()
        terms = Terms(wanted, boot_id, self.fences.up, self._switches.turned_on)
        carving = Carving(self._hardware, self._holdings, self._specs, self._absences, self._switches, terms)
        carving.release_whole_gpus()
        obstacle = self._obstacle(wanted, node, carving.is_sharing, no_toolkit)
        try:
            if driver_is_being_upgraded(node):
                raise HardwareError("paused while the driver is upgraded")
            with self._hardware.opened():
                carving.run(not obstacle, self._why_mig_must_wait)
        except HardwareError as error:
            self._absences = Absences()
            return Outcome(report.unsurveyed(boot_id, str(error), self._holdings), {})
        self._cards = carving.cards
        obstacle = obstacle or renumbering(terms, carving.cards, self._host.minors)
        prepared = {}
        for pod_uid, slices in carving.complete_pods().items():
            if toolkit and not obstacle:
                self._specs.write(slices, toolkit)
                if (claim := claim_of(slices[0])) in preparing:
                    for holding in slices:
                        self._holdings.put(holding, handed=holding.handed or holding.devices)
                    prepared[claim] = {name: device_id(pod_uid, name) for s in slices for name in s.containers}
        return Outcome(report.surveyed(boot_id, obstacle, carving, list(self._holdings)), prepared)

    def take_down_fences(self, latest: GpuNodeSpec) -> None:
        """Takes down the fences that the last pass has left nothing behind. No pass may be running."""
        if self.fences.up:
            self.fences.take_down(latest, list(self._holdings), self._cards)

    def give_up(self, wanted: GpuNodeSpec, why: str) -> tuple[Fault, ...]:
        """Notes that the pass hangs. Where modes are switched, it returns a fault for each pod that waits for it."""
        self._switches.note_hung()
        running = {holding.pod.uid for holding in self._holdings if holding.prepared}
        waiting = {allocation.pod.uid for allocation in wanted.allocations} - running if wanted.on_demand else ()
        return tuple(Fault(pod, why, fatal=True) for pod in sorted(waiting))

    def unprepare(self, claim: Claim) -> None:
        """Notes for the next pass that the kubelet has let go of the ResourceClaim.

        A pod cannot end before this has, so it waits for no pass, nor for NVML.
        """
        for pod_uid in {holding.pod.uid for holding in self._holdings if claim_of(holding) == claim}:
            self._host.unprepared.mkdir(exist_ok=True)
            (self._host.unprepared / pod_uid).touch()

    def _obstacle(self, wanted: GpuNodeSpec, node: Node, is_sharing: bool, no_toolkit: str) -> str:
        obstacle = (self._host.obstacle(node) or no_toolkit) if wanted.carve or wanted.allocations or is_sharing else ""
        if obstacle or not is_sharing:
            self._has_node_to_itself = False
            return obstacle
        if not self._has_node_to_itself:
            if not isinstance(self._hardware, SwitchingHardware):
                return "the agent's GPU backend can neither hand out whole GPUs nor turn MIG off; use mig: Dynamic"
            if why := self._why_mig_must_wait():
                return f"no GPU is handed out while {why}"
            self._has_node_to_itself = True
        return ""

    def _toolkit(self) -> tuple[ToolkitSpec | None, str]:
        try:
            return toolkit_spec(self._host), ""
        except NoToolkitSpec as why:
            return None, str(why)

    def _note_unprepared(self) -> None:
        for note in self._host.unprepared.glob("*"):
            for holding in self._holdings:
                if holding.pod.uid == note.name:
                    self._holdings.put(holding, handed=())
            note.unlink()
