"""Builds the GpuNode's status, from what a pass has seen."""

from collections.abc import Iterable, Iterator

from gresgate.agent.carving import Carving
from gresgate.agent.holdings import Holding
from gresgate.core.mig.gpu_node import Gpu, GpuNodeStatus, GpuState, Slice
from gresgate.nvml.api import Card, Mode

_PROBLEMS = {
    Mode.OFF: "MIG is off",
    Mode.NEEDS_RESET: "MIG is on once the GPU has been reset; reboot the node",
    Mode.UNSUPPORTED: "the GPU does not support MIG",
}


def surveyed(boot_id: str, problem: str, carving: Carving, holdings: list[Holding]) -> GpuNodeStatus:
    cards = sorted((*carving.cards.values(), *carving.nameless), key=lambda card: card.index)
    return GpuNodeStatus(
        boot_id=boot_id,
        problem=problem,
        surveyed=True,
        models=tuple(dict.fromkeys(card.model for card in cards if card.mode is Mode.ON)),
        gpus=tuple(_gpu(card, carving.problems.get(card.uuid)) for card in cards),
        slices=tuple(sorted(_slices(carving, holdings), key=lambda piece: (piece.gpu, piece.start))),
        faults=tuple(carving.faults.values()),
    )


def unsurveyed(boot_id: str, problem: str, holdings: Iterable[Holding]) -> GpuNodeStatus:
    return GpuNodeStatus(boot_id, problem, slices=tuple(map(_ours, holdings)))


def _gpu(card: Card, failure: str | None) -> Gpu:
    if card.mode is Mode.ON:
        return Gpu(card.uuid, card.index, card.model.name, GpuState.READY)
    state = GpuState.LOST if card.mode is Mode.LOST else GpuState.UNAVAILABLE
    problem = failure or _PROBLEMS.get(card.mode, card.error)
    return Gpu(card.uuid, card.index, card.model.name, state, f"GPU {card.index}: {problem}")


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
