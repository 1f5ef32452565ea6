"""Decides when a GPU that NVML does not list is surely gone. One survey that misses it proves nothing."""

from collections.abc import Collection
from time import monotonic

from gresgate.nvml.api import Card, Mode

_GONE_AFTER_SECONDS = 600  # far longer than a reset, or a driver that is still starting, hides a GPU


class Absences:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def gone(self, missing: Collection[str], nameless: Collection[Card], in_use: Collection[str]) -> set[str]:
        """Takes in one survey, and gives those of the missing GPUs that are lost or have been taken out.

        `nameless` are the GPUs that answered with an error before they gave their UUID, so any of them may be one that
        is missing. Time alone never tells against a GPU that is `in_use` by containers, which may be running well.
        """
        if nameless:
            self._since = {}
            all_lost = all(card.mode is Mode.LOST for card in nameless)
            return set(missing) if all_lost and len(missing) <= len(nameless) else set()
        now = monotonic()
        self._since = {gpu: self._since.get(gpu, now) for gpu in missing if gpu not in in_use}
        return {gpu for gpu, since in self._since.items() if now - since >= _GONE_AFTER_SECONDS}
