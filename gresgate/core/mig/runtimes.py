"""Which container runtimes can do CDI."""

import re
from typing import Literal


def cdi_support(runtime: str) -> Literal["none", "optional", "default", "always"]:
    """Judges a node's containerRuntimeVersion. Optional support is off unless it has been turned on."""
    match = re.match(r"([\w-]+)://v?(\d+)\.(\d+)", runtime)
    name, version = (match[1], (int(match[2]), int(match[3]))) if match else ("", (0, 0))
    if name == "cri-o" and version >= (1, 24):
        return "always"
    if name != "containerd" or version < (1, 7):
        return "none"
    return "optional" if version < (2, 0) else "default"
