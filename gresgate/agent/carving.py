"""One pass that makes the GPUs hold what the GpuNode allots. It blocks, and runs off the event loop.

The order is what keeps a container off a stale or foreign slice: specs of lost slices go first, then slices that
nobody needs, and only then is anything created.
"""

from collections import defaultdict
from collections.abc import Callable

from gresgate.agent.absences import Absences
from gresgate.agent.cdi import Specs
from gresgate.agent.holdings import Holding, Holdings
from gresgate.core.mig.geometry import offered
from gresgate.core.mig.gpu_node import Allocation, Fault, GpuNodeSpec, Place
from gresgate.nvml.api import Card, Hardware, HardwareError, Instance, Mode


class Carving:
    def __init__(
        self, hardware: Hardware, holdings: Holdings, specs: Specs, absences: Absences, wanted: GpuNodeSpec
    ) -> None:
        self._hardware = hardware
        self._holdings = holdings
        self._specs = specs
        self._absences = absences
        self._wanted = wanted
        self._gone: set[str] = set()
        self.cards: dict[str, Card] = {}
        self.nameless: list[Card] = []
        self.faults: dict[str, Fault] = {}  # by pod
        self.problems: dict[Place | str, str] = {}  # by slice, or by GPU

    def run(self, may_create: bool, why_mig_must_wait: Callable[[], str]) -> None:
        self._survey()
        self._specs.keep_only(self._pods_that_keep_their_spec())
        if sum(map(self._destroy, filter(self._is_unwanted, self._holdings))):
            self._survey()
        if may_create and (off := list(filter(self._needs_mig, self.cards.values()))):
            self._enable_mig(off, why_mig_must_wait())
            self._survey()
        if sum([self._provide(allocation, may_create) for allocation in self._wanted.allocations]):
            self._survey()

    def complete_pods(self) -> dict[str, list[Holding]]:
        """Returns the pods whose every slice this pass has seen."""
        pods: defaultdict[str, list[Holding | None]] = defaultdict(list)
        for allocation in self._wanted.allocations:
            holding = self._holdings.serving(allocation)
            instance = holding and self.instance_of(holding)
            pods[allocation.pod.uid].append(holding if instance and instance.devices else None)
        return {uid: list(filter(None, slices)) for uid, slices in pods.items() if all(slices)}

    def instance_of(self, holding: Holding) -> Instance | None:
        return next(filter(holding.is_, self.cards[holding.gpu].instances), None) if holding.gpu in self.cards else None

    def is_readable(self, gpu: str) -> bool:
        return gpu in self.cards and self.cards[gpu].mode not in (Mode.UNREADABLE, Mode.LOST)

    def _survey(self) -> None:
        cards = self._hardware.cards()
        self.cards = {card.uuid: card for card in cards if card.uuid}
        self.nameless = [card for card in cards if not card.uuid]
        missing = {allocation.gpu for allocation in self._wanted.allocations} - self.cards.keys()
        self._gone = self._absences.gone(missing, self.nameless, {h.gpu for h in self._holdings if h.prepared})
        for holding in self._holdings:
            if not self.is_readable(holding.gpu):
                continue
            if instance := self.instance_of(holding):
                self._holdings.put(holding, devices=instance.devices, making=not instance.devices)
            elif holding.prepared:
                self._holdings.put(holding, devices=(), making=False)
            else:
                self._holdings.drop(holding)

    def _pods_that_keep_their_spec(self) -> set[str]:
        def is_intact(holding: Holding) -> bool:
            card = self.cards.get(holding.gpu)
            return bool(card and card.mode is not Mode.LOST and holding.devices and not self._is_unwanted(holding))

        allotted = {allocation.pod.uid for allocation in self._wanted.allocations}
        broken = {holding.pod.uid for holding in self._holdings if not is_intact(holding)}
        broken |= {a.pod.uid for a in self._wanted.allocations if not self._holdings.serving(a)}
        return (allotted | {holding.pod.uid for holding in self._holdings}) - broken

    def _is_unwanted(self, holding: Holding) -> bool:
        """Says whether the slice exists and should be destroyed.

        That includes a GPU instance that was left without a compute instance, which is made again from the start.
        """
        needed = holding.prepared or any(map(holding.serves, self._wanted.allocations))
        return self.instance_of(holding) is not None and not (needed and holding.devices)

    def _destroy(self, holding: Holding) -> bool:
        try:
            self._hardware.destroy(holding.place)
        except HardwareError as error:
            self.problems[holding.place] = str(error)
        return True

    def _needs_mig(self, card: Card) -> bool:
        """Says whether to turn MIG on.

        A switch that is pending is tried again, for it goes through once nothing holds the GPU open.
        """
        allotted = any(allocation.gpu == card.uuid for allocation in self._wanted.allocations)
        return card.mode in (Mode.OFF, Mode.NEEDS_RESET) and (self._wanted.carve or allotted)

    def _enable_mig(self, cards: list[Card], why_not: str) -> None:
        for card in cards:
            try:
                if why_not:
                    raise HardwareError(f"MIG stays off while {why_not}")
                self._hardware.enable_mig(card.uuid)
            except HardwareError as error:
                self.problems[card.uuid] = str(error)

    def _provide(self, allocation: Allocation, may_create: bool) -> bool:
        holding = self._holdings.serving(allocation)
        if fault := self._why_not(allocation, holding):
            self._note(fault)
        if fault or not may_create or (holding and holding.devices):
            return False
        holding = self._holdings.put(holding or Holding.of(allocation), making=True)
        try:
            self._hardware.create(allocation.place)
        except HardwareError as error:
            self._note(Fault(allocation.pod.uid, f"The slice is delayed: {error}"))
        return True

    def _why_not(self, allocation: Allocation, holding: Holding | None) -> Fault | None:
        pod, card = allocation.pod.uid, self.cards.get(allocation.gpu)
        if allocation.gpu in self._gone or (card and card.mode in (Mode.LOST, Mode.UNSUPPORTED)):
            return Fault(pod, f"GPU {allocation.gpu}, which held the pod's slice, is missing or lost", fatal=True)
        if card is None or card.mode is Mode.UNREADABLE:
            return Fault(pod, f"The slice is delayed: GPU {allocation.gpu} does not answer")
        if card.mode is not Mode.ON:
            return Fault(pod, f"The slice is delayed: MIG is not available on GPU {card.index}")
        if holding and holding.devices:
            if holding.handed in ((), holding.devices):
                return None
            return Fault(pod, "The slice was made again under other device numbers than its containers have", True)
        profile = offered(card.model, allocation.profile)
        if profile is None or allocation.start not in profile.starts:
            return Fault(pod, f"GPU {card.index} no longer offers {allocation.profile} at that place", fatal=True)
        for instance in filter(allocation.overlaps, card.instances):
            if not any(other.is_(instance) for other in self._holdings):
                return Fault(pod, f"A slice that gresgate did not make has its place on GPU {card.index}", fatal=True)
        for other in filter(allocation.overlaps, self._holdings):
            if other != holding or other.making:
                return Fault(pod, "The slice is delayed: an earlier one in its place has not been destroyed yet")
        return None

    def _note(self, fault: Fault) -> None:
        if fault.fatal or fault.pod_uid not in self.faults:
            self.faults[fault.pod_uid] = fault
