"""Everything that the agent does on the node itself. It blocks, and is called by one thread at a time."""

from collections.abc import Collection
from typing import NamedTuple

from gresgate.agent import report
from gresgate.agent.carving import Carving
from gresgate.agent.cdi import NO_TOOLKIT_SPEC, Specs, device_id
from gresgate.agent.holdings import Claim, Holdings, claim_of
from gresgate.agent.host import Host, driver_is_being_upgraded
from gresgate.core.gpu_node import GpuNodeSpec, GpuNodeStatus
from gresgate.core.node import Node
from gresgate.nvml.api import Hardware, HardwareError

Prepared = dict[str, str]  # the CDI device of each container


class Outcome(NamedTuple):
    status: GpuNodeStatus
    prepared: dict[Claim, Prepared]


class Carver:
    def __init__(self, hardware: Hardware, host: Host) -> None:
        self._hardware = hardware
        self._host = host
        self._holdings = Holdings(host.holdings)
        self._specs = Specs(host)

    def reconcile(self, wanted: GpuNodeSpec, node: Node, preparing: Collection[Claim] = ()) -> Outcome:
        boot_id, common = self._host.boot_id(), self._specs.common()
        carves = wanted.carve or wanted.allocations
        obstacle = (self._host.obstacle(node) or ("" if common else NO_TOOLKIT_SPEC)) if carves else ""
        carving = Carving(self._hardware, self._holdings, self._specs, wanted)
        try:
            if driver_is_being_upgraded(node):
                raise HardwareError("paused while the driver is upgraded")
            with self._hardware.opened():
                carving.run(may_create=not obstacle)
        except HardwareError as error:
            return Outcome(report.unsurveyed(boot_id, str(error), self._holdings), {})
        prepared = {}
        for pod_uid, slices in carving.complete_pods().items():
            if common and not obstacle:
                self._specs.write(slices, common)
                if (claim := claim_of(slices[0])) in preparing:
                    for holding in slices:
                        self._holdings.put(holding, handed=holding.handed or holding.devices)
                    prepared[claim] = {name: device_id(pod_uid, name) for s in slices for name in s.containers}
        return Outcome(report.surveyed(boot_id, obstacle, carving, list(self._holdings)), prepared)

    def unprepare(self, claim: Claim) -> None:
        """Needs neither NVML nor the API server, for a pod cannot end before this has."""
        for holding in self._holdings:
            if claim_of(holding) == claim:
                self._holdings.put(holding, handed=())
