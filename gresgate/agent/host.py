"""The node that the agent runs on: where things are, and what would make carving unsafe."""

import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gresgate.core.mig.rivals import RIVALS
from gresgate.core.mig.runtimes import cdi_support
from gresgate.core.objects.node import Node

_RIVALS = {rival.program.encode(): rival for rival in RIVALS}
_CRI_PLUGINS = ("io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")
    containerd_config: str = "etc/containerd/config.toml"

    @property
    def proc(self) -> Path:
        return self.root / "proc"

    @property
    def holdings(self) -> Path:
        """The agent's record of its slices. It is under /run, like the CDI specs, so a reboot clears all three."""
        return self.root / "run/gresgate/slices.json"

    @property
    def unprepared(self) -> Path:
        """A folder with a file named for each pod that the kubelet has let go of since the last pass."""
        return self.root / "run/gresgate/unprepared"

    @property
    def fences(self) -> Path:
        """The folder in which Slurm's Epilog looks for a file named for its job."""
        return self.root / "run/gresgate/fence"

    @property
    def epilog_ran(self) -> Path:
        return self.fences / "epilog-ran"

    @property
    def minors(self) -> Path:
        """The agent's note of which device file each GPU had when slurmd started."""
        return self.root / "run/gresgate/minors.json"

    @property
    def turned_on(self) -> Path:
        """A folder with a file named for each GPU whose MIG the agent has turned on, and is to turn off again."""
        return self.root / "run/gresgate/turned-on"

    @property
    def hung_switch(self) -> Path:
        """Names the GPU whose switch hung, for the agent that is started next."""
        return self.root / "run/gresgate/hung-switch"

    @property
    def cdi(self) -> Path:
        return self.root / "run/cdi"

    @property
    def toolkit_cdi(self) -> tuple[Path, ...]:
        return self.cdi, self.root / "etc/cdi"

    def boot_id(self) -> str:
        return (self.proc / "sys/kernel/random/boot_id").read_text().strip()

    def driver_version(self) -> str:
        """Returns the version of the loaded kernel module, or an empty string if there is none."""
        with suppress(OSError):
            if match := re.match(
                r"NVRM version:.*? (\d+(?:\.\d+)+) ", (self.proc / "driver/nvidia/version").read_text()
            ):
                return match[1]
        return ""

    def obstacle(self, node: Node) -> str:
        """Says why carving is unsafe on this node, or returns an empty string."""
        return self._rival(node) or self._runtime_without_cdi(node.runtime)

    def _rival(self, node: Node) -> str:
        for command_line in self.proc.glob("[0-9]*/cmdline"):
            with suppress(OSError):  # the process has ended
                program = command_line.read_bytes().partition(b"\0")[0].rpartition(b"/")[2]
                if rival := _RIVALS.get(program):
                    return f"{rival.name} runs on the node; remove it: {rival.fix(node.name)}"
        return ""

    def _runtime_without_cdi(self, runtime: str) -> str:
        """Says why the runtime cannot do CDI. It would drop the devices silently, and run the pod with no slice."""
        support = cdi_support(runtime)
        if support == "always":
            return ""
        if support == "none":
            return f"the runtime {runtime!r} cannot do CDI; use containerd 1.7 or CRI-O 1.24, or later"
        path = self.root / self.containerd_config.lstrip("/")
        try:
            enabled = self._enable_cdi(path)
        except (OSError, ValueError) as error:
            return f"cannot tell whether containerd does CDI: {path}: {error}"
        if enabled is False or (enabled is None and support == "optional"):
            return f"containerd has CDI off; set enable_cdi = true for its CRI plugin in {path}, and restart it"
        return ""

    def _enable_cdi(self, path: Path, follow_imports: bool = True) -> bool | None:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
        found = [config.get("plugins", {}).get(plugin, {}).get("enable_cdi") for plugin in _CRI_PLUGINS]
        for pattern in config.get("imports", ()) if follow_imports else ():
            base = self.root if pattern.startswith("/") else path.parent
            found += [self._enable_cdi(imported, False) for imported in sorted(base.glob(pattern.lstrip("/")))]
        return next((bool(value) for value in reversed(found) if value is not None), None)


def driver_is_being_upgraded(node: Node) -> bool:
    """Says whether NVIDIA's GPU Operator has labelled the node for a driver upgrade."""
    restarting = node.labels.get("nvidia.com/gpu-driver-upgrade-state") == "pod-restart-required"
    return restarting or any("paused-for-driver-upgrade" in value for value in node.labels.values())
