"""Free ports on loopback, below the range that outgoing connections draw from."""

import random
import socket
from collections.abc import Sequence

from gresgate.lab.errors import LabError

_RANGE = range(10000, 32000)


def allot_ports(names: Sequence[str]) -> dict[str, int]:
    """Finds a free port for each name. They are consecutive, in the order of the names."""
    for first in random.sample(_RANGE[: -len(names)], 100):
        ports = {name: first + offset for offset, name in enumerate(names)}
        if all(map(_is_free, ports.values())):
            return ports
    raise LabError(f"found no {len(names)} free ports in a row")


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
