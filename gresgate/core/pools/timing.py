"""The deadlines and delays in a cloud pool's life."""

from gresgate.core.formats import Seconds
from gresgate.core.sections import Section

_LONGEST_BACK_OFF = 64  # times the first


class PoolTiming(Section):
    launch_seconds: Seconds = 1800
    devices_seconds: Seconds = 900
    retry_seconds: Seconds = 10
    delete_after_seconds: Seconds = 60
    idle_seconds: Seconds = 600
    recheck_seconds: Seconds = 15

    def back_off(self, failures: int) -> float:
        return self.retry_seconds * min(2.0 ** min(failures - 1, 16), _LONGEST_BACK_OFF) if failures else 0
