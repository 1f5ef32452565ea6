"""Any order of pods, crashes, reboots and NVML faults, through the production placement, agent and NVML code."""

import tempfile
from contextlib import suppress
from itertools import combinations, count
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from msgspec.structs import replace

from gresgate.agent.carver import Carver
from gresgate.agent.holdings import Claim
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, Place
from gresgate.core.objects.records import Metadata
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.search import Search
from gresgate.lab.played import host as played
from gresgate.nvml.driver import Nvml
from tests.support.fake_nvml import fake_nvml
from tests.support.records import allocations_for, ready_node, slice_pod

PROFILES = st.sampled_from(["1g.10gb", "1g.10gb.me", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"])
FAULTS = st.sets(st.sampled_from(["open", "enable", "list", "create", "compute", "destroy"]), max_size=2)
FOREIGN = Place("GPU-2", "1g.10gb", 6, 1)


class Killed(BaseException):
    pass


class Mortal(Nvml):
    """Dies right after a change to the hardware, before the agent has noted it."""

    doomed = False

    def create(self, place):
        super().create(place)
        if self.doomed:
            raise Killed

    def destroy(self, place):
        super().destroy(place)
        if self.doomed:
            raise Killed


class SliceLives(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.host = played.boot(Path(self.folder.name))
        self.fake, self.nvml = fake_nvml(self.host.proc), Mortal(self.host.proc)
        self.record = GpuNode(Metadata("node"), GpuNodeSpec("pool", True, False))
        self.numbers, self.faults = count(), set()
        self.running = {}  # the CDI device of each pod whose claim the kubelet has prepared
        self.reboot()
        self.agent_passes()

    def instances(self):
        self.fake.fail()
        with self.nvml.opened():
            found = [instance for card in self.nvml.cards() for instance in card.instances]
        self.fake.fail(*self.faults)
        return found

    def allot(self, allocations):
        self.record = replace(self.record, spec=replace(self.record.spec, allocations=tuple(allocations)))

    def node(self):
        return ready_node(boot_id=self.host.boot_id())

    @rule(limits=st.dictionaries(PROFILES, st.integers(1, 2), min_size=1, max_size=2))
    def create(self, limits):
        pod, inventory = slice_pod(limits, f"pod-{next(self.numbers)}"), Inventory()
        inventory.update_node("node", self.node(), self.record)
        if placement := Search(pod, inventory).best(["node"]):
            self.allot(self.record.spec.allocations + allocations_for(pod, placement.places))

    @precondition(lambda self: self.record.spec.allocations)
    @rule(data=st.data(), forced=st.booleans())
    def delete(self, data, forced):
        """A pod that is deleted by force loses its allocation while its containers still run."""
        owner = data.draw(st.sampled_from(self.record.spec.allocations)).pod
        self.allot(a for a in self.record.spec.allocations if a.pod != owner)
        for claim in [claim for claim in self.running if claim.name.endswith(owner.uid) and not forced]:
            self.unprepare(claim)

    def unprepare(self, claim):
        del self.running[claim]
        self.carver.unprepare(claim)

    @rule()
    def kubelet_catches_up(self):
        for claim in self.running.keys() - self.claims():
            self.unprepare(claim)

    def claims(self):
        return {Claim(a.pod.namespace, a.claim) for a in self.record.spec.allocations}

    @rule()
    def agent_passes(self):
        status, prepared = self.carver.reconcile(self.record.spec, self.node(), self.claims() - self.running.keys())
        self.record = replace(self.record, status=status)
        self.running |= {claim: devices["main"] for claim, devices in prepared.items()}
        if not self.faults:
            assert [fault for fault in status.faults if "not been destroyed yet" not in fault.message] == []

    @rule()
    def agent_crashes(self):
        self.nvml.doomed = True
        with suppress(Killed):
            self.carver.reconcile(self.record.spec, self.node())
        self.nvml.doomed, self.carver = False, Carver(self.nvml, self.host)

    @rule()
    def reboot(self):
        self.fake.fail()
        self.fake.reboot()
        with self.nvml.opened():
            self.nvml.enable_mig(FOREIGN.gpu)
            self.nvml.create(FOREIGN)
        self.fake.fail(*self.faults)
        self.host, self.running = played.boot(self.host.root), {}
        self.carver = Carver(self.nvml, self.host)

    @rule(faults=FAULTS)
    def nvml_fails(self, faults):
        self.faults = faults
        self.fake.fail(*faults)

    @invariant()
    def no_slot_is_allotted_twice(self):
        assert not any(a.overlaps(b) for a, b in combinations((FOREIGN, *self.record.spec.allocations), 2))

    @invariant()
    def each_running_pod_has_live_slices_of_its_own(self):
        instances, owners = self.instances(), {FOREIGN: None}
        assert FOREIGN in [instance.place for instance in instances]
        for claim, device in self.running.items():
            injected = played.device_paths(self.host, device)
            assert injected
            mine = [i for i in instances if i.devices and injected >= {d.path for d in i.devices}]
            assert injected == {d.path for instance in mine for d in instance.devices}
            assert all(owners.setdefault(instance.place, claim) == claim for instance in mine)
            if allotted := {a.place for a in self.record.spec.allocations if a.claim == claim.name}:
                assert allotted == {instance.place for instance in mine}

    def teardown(self):
        """Once the faults stop every pod runs, and once the pods have gone nothing is left."""
        self.nvml_fails(set())
        self.kubelet_catches_up()
        self.agent_passes()
        assert self.running.keys() == self.claims()
        self.allot(())
        self.kubelet_catches_up()
        self.agent_passes()
        assert [instance.place for instance in self.instances()] == [FOREIGN]
        assert (list(self.host.cdi.glob("*")), len(self.record.status.slices)) == ([], 1)
        self.folder.cleanup()


TestSliceLives = SliceLives.TestCase
TestSliceLives.settings = settings(max_examples=100, stateful_step_count=40)
