"""Builds the GpuNode's status, from what a pass has seen."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gresgate.agent.carving import Carving
from gresgate.agent.holdings import Holding
from gresgate.core.mig.gpu_node import Fault, Gpu, GpuNodeStatus, GpuState, Model, Slice
from gresgate.nvml.api import WHOLE_MODES, Card, Mode

_PROBLEMS = {
    Mode.OFF: "MIG is off",
    Mode.NEEDS_RESET: "MIG is on once the GPU has been reset; reboot the node",
    Mode.UNSUPPORTED: "the GPU does not support MIG",
}
_USABLE = (Mode.ON, *WHOLE_MODES)


def surveyed(boot_id: str, problem: str, carving: Carving, holdings: list[Holding]) -> GpuNodeStatus:
    cards = sorted((*carving.cards.values(), *carving.nameless), key=lambda card: card.index)
    if carving.is_sharing:
        models = _shared_models(cards)
        gpus = tuple(_shared_gpu(card, _why_fixed(card, carving, holdings, models), carving) for card in cards)
    else:
        models = tuple(dict.fromkeys(card.model for card in cards if card.mode is Mode.ON))
        gpus = tuple(_gpu(card, carving.problems.get(card.uuid)) for card in cards)
    turned_on = carving.switches.turned_on
    gpus = tuple(
        replace(g, fatal=card.fatal, turned_on=card.uuid in turned_on) for g, card in zip(gpus, cards, strict=True)
    )
    return GpuNodeStatus(
        boot_id=boot_id,
        problem=problem,
        surveyed=True,
        models=models,
        gpus=gpus,
        slices=tuple(sorted(_slices(carving, holdings), key=lambda piece: (piece.gpu, piece.start))),
        faults=tuple(_faults(carving)),
    )


def unsurveyed(boot_id: str, problem: str, holdings: Iterable[Holding]) -> GpuNodeStatus:
    return GpuNodeStatus(boot_id, problem, slices=tuple(map(_ours, holdings)))


def _gpu(card: Card, failure: str | None) -> Gpu:
    if card.mode is Mode.ON:
        return Gpu(card.uuid, card.index, card.model.name, GpuState.READY)
    state = GpuState.LOST if card.mode is Mode.LOST else GpuState.UNAVAILABLE
    problem = failure or _PROBLEMS.get(card.mode, card.error)
    return Gpu(card.uuid, card.index, card.model.name, state, f"GPU {card.index}: {problem}")


def _shared_models(cards: list[Card]) -> tuple[Model, ...]:
    """Returns each kind of usable GPU once, with its profiles if any GPU of that kind lists them."""
    profiles = {card.model.name: card.dormant_profiles for card in cards if card.mode in _USABLE}
    profiles |= {card.model.name: listed for card in cards if (listed := card.model.profiles or card.dormant_profiles)}
    return tuple(Model(name, listed) for name, listed in profiles.items())


def _shared_gpu(card: Card, fixed: str, carving: Carving) -> Gpu:
    if card.mode in _USABLE:
        gpu = Gpu(card.uuid, card.index, card.model.name, GpuState.READY, whole=card.mode is not Mode.ON, fixed=fixed)
    else:
        gpu = _gpu(card, carving.problems.get(card.uuid))
    return replace(gpu, bus_id=card.bus_id, minor=card.minor)


def _why_fixed(card: Card, carving: Carving, holdings: list[Holding], models: tuple[Model, ...]) -> str:
    if card.mode is Mode.UNSUPPORTED:
        return _PROBLEMS[card.mode]
    if not card.switches_freely:
        return "it needs a reset to change its MIG mode"
    if failure := carving.switches.failure_of(card.uuid) or carving.problems.get(card.uuid):
        return failure
    if card.mode is not Mode.ON:
        return "the driver lists no profiles while MIG is off" if Model(card.model.name) in models else ""
    if not all(any(holding.is_(instance) for holding in holdings) for instance in card.instances):
        return "it has a slice that gresgate did not make"
    return "" if carving.terms.spec.on_demand else "its pool does not have mig: OnDemand"


def _faults(carving: Carving) -> Iterator[Fault]:
    attempts = {allocation.pod.uid: allocation.attempt for allocation in carving.terms.spec.allocations}
    for pod_uid, fault in carving.faults.items():
        yield replace(fault, attempt=attempts.get(pod_uid, "")) if fault.fatal else fault


def _slices(carving: Carving, holdings: list[Holding]) -> Iterator[Slice]:
    for holding in holdings:
        if holding.gpu in carving.cards and carving.cards[holding.gpu].mode is not Mode.LOST:
            instance = carving.instance_of(holding)
            yield _ours(holding, carving.problems.get(holding.place, ""), instance.id if instance else None)
    for card in carving.cards.values():
        for instance in card.instances:
            if not any(holding.is_(instance) for holding in holdings):
                yield Slice(instance.gpu, instance.profile, instance.start, instance.size)


def _ours(holding: Holding, problem: str = "", instance_id: int | None = None) -> Slice:
    place = holding.gpu, holding.profile, holding.start, holding.size
    return Slice(*place, holding.pod.uid, holding.prepared, problem, instance_id)
