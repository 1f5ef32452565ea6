"""The GPUs that the lab can emulate. The figures are from NVIDIA's MIG user guide; the product itself asks NVML."""

from collections.abc import Mapping
from typing import NamedTuple

from gresgate.core.mig.gpu_node import Model, Profile


class Emulated(NamedTuple):
    model: Model
    compute: int
    keeps_mig_mode: bool  # across a reboot, as Ampere does
    decoders: Mapping[str, int] = {}  # by profile, where they can run out before the slots do

    @property
    def all_decoders(self) -> int:
        return max(self.decoders.values(), default=0)


def _eight_slots(name: str, one: int, two: int, four: int, eight: int, keeps_mig_mode: bool = False) -> Emulated:
    """Describes a GPU with eight slots. The sizes are the gigabytes of a slice of that many slots."""
    profiles = (
        Profile(f"1g.{one}gb", 1, tuple(range(7)), 7),
        Profile(f"2g.{two}gb", 2, (0, 2, 4), 3),
        Profile(f"3g.{four}gb", 4, (0, 4), 2),
        Profile(f"4g.{four}gb", 4, (0,), 1),
        Profile(f"7g.{eight}gb", 8, (0,), 1, media=1),
        Profile(f"1g.{one}gb.me", 1, tuple(range(7)), 1, media=1),
        Profile(f"1g.{two}gb", 2, (0, 2, 4, 6), 4),
    )
    return Emulated(Model(name, profiles), 7, keeps_mig_mode)


_A30 = (
    Profile("1g.6gb", 1, (0, 1, 2, 3), 4),
    Profile("2g.12gb", 2, (0, 2), 2),
    Profile("4g.24gb", 4, (0,), 1, media=1),
    Profile("1g.6gb.me", 1, (0, 1, 2, 3), 1, media=1),
    Profile("2g.12gb.me", 2, (0, 2), 1, media=1),
)
_RTX_PRO_6000 = {  # with the decoders of each
    Profile("1g.24gb", 3, (0, 3, 6, 9), 4): 1,
    Profile("2g.48gb", 6, (0, 6), 2): 2,
    Profile("4g.96gb", 12, (0,), 1, media=1): 4,
    Profile("1g.24gb.me", 3, (0, 3, 6, 9), 1, media=1): 1,
    Profile("1g.24gb.gfx", 3, (0, 3, 6, 9), 4): 1,
    Profile("2g.48gb.gfx", 6, (0, 6), 2): 2,
    Profile("4g.96gb.gfx", 12, (0,), 1, media=1): 4,
    Profile("1g.24gb-me", 3, (0, 3, 6, 9), 4): 0,
    Profile("2g.48gb-me", 6, (0, 6), 2): 0,
    Profile("1g.24gb.me.all", 3, (0, 3, 6, 9), 1, media=1): 4,
    Profile("2g.48gb.me.all", 6, (0, 6), 1, media=1): 4,
}

MODELS = {
    "h100-80gb": _eight_slots("NVIDIA H100 80GB HBM3", 10, 20, 40, 80),
    "a100-40gb": _eight_slots("NVIDIA A100-SXM4-40GB", 5, 10, 20, 40, keeps_mig_mode=True),
    "a100-80gb": _eight_slots("NVIDIA A100-SXM4-80GB", 10, 20, 40, 80, keeps_mig_mode=True),
    "h200": _eight_slots("NVIDIA H200", 18, 35, 71, 141),
    "b200": _eight_slots("NVIDIA B200", 23, 45, 90, 180),
    "a30": Emulated(Model("NVIDIA A30", _A30), 4, True),
    "rtx-pro-6000": Emulated(
        Model("NVIDIA RTX PRO 6000 Blackwell Server Edition", tuple(_RTX_PRO_6000)),
        4,
        False,
        {profile.name: decoders for profile, decoders in _RTX_PRO_6000.items()},
    ),
}
