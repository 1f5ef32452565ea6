"""Starts again any program of the lab that exits by itself, as a kubelet or systemd would."""

import logging
import sys
import time
from pathlib import Path

from gresgate.lab.processes import Processes

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_REST_SECONDS = 10  # a kubelet's first back-off


def keep_running(processes: Processes) -> None:
    resting_until: dict[str, float] = {}
    while True:
        for name in processes.names():
            if time.monotonic() >= resting_until.get(name, 0) and processes.restart_if_exited(name):
                log.warning("restarted %s", name)
                resting_until[name] = time.monotonic() + _REST_SECONDS
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    keep_running(Processes(Path(sys.argv[1])))
