"""One pass that makes the GPUs hold what the GpuNode allots. It blocks, and runs off the event loop.

The order is what keeps a container off a stale or foreign slice: specs of lost slices go first, then slices that
nobody needs, then modes are switched, and only then is anything created. A whole GPU is held like a slice that fills
it, and exists while MIG is off.
"""

from collections import defaultdict
from collections.abc import Callable

from gresgate.agent.absences import Absences
from gresgate.agent.cdi import Specs
from gresgate.agent.holdings import Holding, Holdings
from gresgate.agent.sharing import Terms, delay, is_sharing, refusal, stays_carved, wanted_mode
from gresgate.agent.switches import Switches
from gresgate.core.mig.geometry import offered
from gresgate.core.mig.gpu_node import Allocation, Fault, Place
from gresgate.nvml.api import WHOLE_MODES, Card, Hardware, HardwareError, Instance, Mode, SwitchingHardware


def _serves_whole(card: Card, holding: Holding | None) -> bool:
    """Says whether MIG is off. A switch that is only pending bars a new pod, but does no harm to one that runs."""
    return card.mode in WHOLE_MODES or (card.mode is Mode.NEEDS_RESET and holding is not None and holding.prepared)


class Carving:
    def __init__(
        self, hardware: Hardware, holdings: Holdings, specs: Specs, absences: Absences, switches: Switches, terms: Terms
    ) -> None:
        self._hardware = hardware
        self._holdings = holdings
        self._specs = specs
        self._absences = absences
        self._wanted = terms.spec
        self._gone: set[str] = set()
        self._in_wrong_mode: dict[str, Card] = {}  # by the pod that waits for nothing else
        self.switches = switches
        self.terms = terms
        self.is_sharing = is_sharing(terms, list(holdings))
        self.cards: dict[str, Card] = {}
        self.nameless: list[Card] = []
        self.faults: dict[str, Fault] = {}  # by pod
        self.problems: dict[Place | str, str] = {}  # by slice, or by GPU

    def release_whole_gpus(self) -> None:
        """Lets go of the whole GPUs that nobody needs. That takes no NVML, so no fence waits for the driver."""
        for holding in self._holdings:
            if holding.is_whole and not self._is_needed(holding):
                self._specs.remove(holding.pod.uid)
                self._holdings.drop(holding)

    def run(self, may_create: bool, why_mig_must_wait: Callable[[], str]) -> None:
        self._survey()
        self._specs.keep_only(self._pods_that_keep_their_spec())
        if sum(map(self._destroy, filter(self._is_unwanted, self._holdings))):
            self._survey()
        if may_create and (off := list(filter(self._needs_mig, self.cards.values()))):
            self._enable_mig(off, why_mig_must_wait())
            self._survey()
        if self.is_sharing and self._switch_on_demand(may_create, why_mig_must_wait):
            self._survey()
            self._specs.keep_only(self._pods_that_keep_their_spec())  # a switch may renumber devices
        if sum([self._provide(allocation, may_create) for allocation in self._wanted.allocations]):
            self._survey()
        if self.is_sharing:
            self._forget_settled_switches()
            self._give_up_on_modes(may_create)

    def complete_pods(self) -> dict[str, list[Holding]]:
        """Returns the pods whose every slice this pass has seen. One with a fault is not prepared anew."""
        pods: defaultdict[str, list[Holding | None]] = defaultdict(list)
        for allocation in self._wanted.allocations:
            holding = self._holdings.serving(allocation)
            instance = holding and self.instance_of(holding)
            is_barred = allocation.pod.uid in self.faults and not (holding and holding.prepared)
            pods[allocation.pod.uid].append(holding if instance and instance.devices and not is_barred else None)
        return {uid: list(filter(None, slices)) for uid, slices in pods.items() if all(slices)}

    def instance_of(self, holding: Holding) -> Instance | None:
        if (card := self.cards.get(holding.gpu)) is None:
            return None
        if not holding.is_whole:
            return next(filter(holding.is_, card.instances), None)
        whole = Instance(holding.gpu, holding.profile, holding.start, holding.size, card.devices)
        return whole if _serves_whole(card, holding) and card.devices and holding.is_(whole) else None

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
        return self.instance_of(holding) is not None and not (self._is_needed(holding) and holding.devices)

    def _is_needed(self, holding: Holding) -> bool:
        return holding.prepared or any(map(holding.serves, self._wanted.allocations))

    def _destroy(self, holding: Holding) -> bool:
        try:
            self._hardware.destroy(holding.place)
        except HardwareError as error:
            self.problems[holding.place] = str(error)
        return True

    def _needs_mig(self, card: Card) -> bool:
        """Says whether to turn MIG on for as long as the node is in its pool.

        A switch that is pending is tried again, for it goes through once nothing holds the GPU open.
        """
        return card.mode in (Mode.OFF, Mode.NEEDS_RESET) and stays_carved(card, self.terms, list(self._holdings))

    def _enable_mig(self, cards: list[Card], why_not: str) -> None:
        for card in cards:
            try:
                if why_not:
                    raise HardwareError(f"MIG stays off while {why_not}")
                if card.switches_freely and isinstance(self._hardware, SwitchingHardware):
                    self.switches.remember(card.uuid)
                self._hardware.enable_mig(card.uuid)
            except HardwareError as error:
                self.problems[card.uuid] = str(error)

    def _switch_on_demand(self, may_create: bool, why_mig_must_wait: Callable[[], str]) -> bool:
        """Says whether it tried any switch. Nothing that is in the way keeps it from undoing its own."""
        holdings, tried = list(self._holdings), False
        for card in self.cards.values():
            mode = wanted_mode(card, self.terms, holdings)
            if mode is None or stays_carved(card, self.terms, holdings):
                continue
            is_undoing = mode is Mode.OFF and self.terms.is_owed_whole(card.uuid)
            if (may_create or is_undoing) and isinstance(self._hardware, SwitchingHardware):
                self.switches.switch(self._hardware, card.uuid, mode, why_mig_must_wait)
                tried = True
        return tried

    def _provide(self, allocation: Allocation, may_create: bool) -> bool:
        holding = self._holdings.serving(allocation)
        if fault := self._why_not(allocation, holding):
            self._note(fault)
        if fault or not may_create or (holding and holding.devices):
            return False
        if allocation.is_whole:
            self._holdings.put(holding or Holding.of(allocation), devices=self.cards[allocation.gpu].devices)
            return False
        holding = self._holdings.put(holding or Holding.of(allocation), making=True)
        try:
            self._hardware.create(allocation.place)
        except HardwareError as error:
            self._note(delay(allocation, str(error)))
        return True

    def _why_not(self, allocation: Allocation, holding: Holding | None) -> Fault | None:
        pod, card = allocation.pod.uid, self.cards.get(allocation.gpu)
        hopeless = (Mode.LOST,) if allocation.is_whole else (Mode.LOST, Mode.UNSUPPORTED)
        if allocation.gpu in self._gone or (card and card.mode in hopeless):
            held = "the pod had whole" if allocation.is_whole else "held the pod's slice"
            return Fault(pod, f"GPU {allocation.gpu}, which {held}, is missing or lost", fatal=True)
        if card is None or card.mode is Mode.UNREADABLE or (allocation.is_whole and not card.devices):
            return delay(allocation, f"GPU {allocation.gpu} does not answer")
        if self.is_sharing and (fault := refusal(allocation, card, self.terms, bool(holding and holding.prepared))):
            return fault
        if allocation.is_whole:
            return self._why_not_whole(allocation, holding, card)
        return self._why_no_slice(allocation, holding, card)

    def _why_not_whole(self, allocation: Allocation, holding: Holding | None, card: Card) -> Fault | None:
        if any(other != holding for other in filter(allocation.overlaps, self._holdings)):
            return delay(allocation, f"an earlier pod still has GPU {card.index}, or a slice of it")
        if not _serves_whole(card, holding):
            self._in_wrong_mode[allocation.pod.uid] = card
            return delay(allocation, self._with_cause(f"MIG is on for GPU {card.index}", card))
        if holding and holding.handed not in ((), card.devices):
            return Fault(allocation.pod.uid, "The GPU has other device numbers now than its containers have", True)
        return None

    def _why_no_slice(self, allocation: Allocation, holding: Holding | None, card: Card) -> Fault | None:
        pod = allocation.pod.uid
        if card.mode is not Mode.ON:
            if not any(other.is_whole for other in filter(allocation.overlaps, self._holdings)):
                self._in_wrong_mode[pod] = card
            return delay(allocation, self._with_cause(f"MIG is not available on GPU {card.index}", card))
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
                return delay(allocation, "an earlier one in its place has not been destroyed yet")
        return None

    def _forget_settled_switches(self) -> None:
        """Forgets the GPUs that are whole again, and those that somebody else has taken over."""
        held = {holding.gpu for holding in self._holdings}
        for card in self.cards.values():
            if card.mode in WHOLE_MODES or (card.instances and card.uuid not in held):
                self.switches.forget(card.uuid)

    def _give_up_on_modes(self, may_switch: bool) -> None:
        """Ends the pods whose GPU stays in the wrong mode, so that their owners can start them elsewhere."""
        waiting = self._in_wrong_mode if may_switch and not self._wanted.carve else {}
        for pod in self.switches.out_of_patience(waiting):
            card = waiting[pod]
            self._note(Fault(pod, self._with_cause(f"GPU {card.index} could not change its MIG mode", card), True))

    def _with_cause(self, message: str, card: Card) -> str:
        cause = self.switches.failure_of(card.uuid)
        return f"{message}: {cause}" if cause else message

    def _note(self, fault: Fault) -> None:
        if fault.fatal or fault.pod_uid not in self.faults:
            self.faults[fault.pod_uid] = fault
