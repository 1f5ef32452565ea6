"""Finds the names in a manifest that are almost ours, and that would be dropped without a word."""

from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches

from gresgate.core import names

_RESOURCES = (*names.WHOLE_GPUS, names.TPU)
_PREFIXES = (names.SETTINGS_PREFIX, names.BRIDGE_PREFIX)


def in_metadata(keys: Iterable[str], settings: Collection[str]) -> Iterator[str]:
    """Yields a hint for each label or annotation that has the name of a setting under a prefix close to ours."""
    known = [names.SETTINGS_PREFIX + name for name in settings] + [names.MOVABLE, names.WARN_SECONDS]
    for key in keys:
        prefix, _, name = key.rpartition("/")
        is_close = "gresgate" in prefix.lower() or "slinky.slurm" in prefix
        if is_close and key not in known and not key.startswith(_PREFIXES):
            yield from (
                f"gresgate ignores {key}; did you mean {right}?" for right in known if right.endswith(f"/{name}")
            )


def in_resources(asked: Iterable[str]) -> Iterator[str]:
    for name in asked:
        if name in (*_RESOURCES, names.SHARED_GPU) or name.startswith(names.MIG_PREFIX):
            continue
        profile = name.lower().partition("mig")[2][1:] if name.lower().startswith("nvidia.com/mig") else ""
        meant = [names.MIG_PREFIX + profile] if profile else get_close_matches(name.lower(), _RESOURCES, 1, cutoff=0.92)
        yield from (f"no node offers {name}; did you mean {right}?" for right in meant)
