"""What small Kubernetes objects and fields mean: volumes, pod selectors, the switches and a node's runtime."""

import pytest

from gresgate.core.mig.runtimes import cdi_support
from gresgate.core.objects.constraints import PodSelector
from gresgate.core.objects.selectors import Requirement
from gresgate.core.objects.switches import FOREVER, Switches
from gresgate.core.objects.volumes import Storage, StorageClass, VolumeClaim


@pytest.mark.parametrize(
    ("claim", "why"),
    [
        (VolumeClaim("team/data", volume="disk"), ""),
        (VolumeClaim("team/data", storage_class="late"), ""),
        (VolumeClaim("team/data", storage_class="early"), "is not bound to a volume"),
        (VolumeClaim("team/data", storage_class="missing"), "is not bound to a volume"),
        (VolumeClaim("team/data", volume="disk", terminating=True), "is being deleted"),
        (VolumeClaim("other/data", volume="disk"), "does not exist"),
    ],
)
def test_a_volume_claim_is_usable_if_it_is_bound_or_waits_for_its_pod(claim, why):
    classes = {"early": StorageClass("early"), "late": StorageClass("late", waits_for_pod=True)}
    said = Storage({claim.key: claim}, classes=classes).why_unusable("team", "data")
    assert said.removeprefix("PersistentVolumeClaim data ") == why


@pytest.mark.parametrize(
    ("selector", "selects"),
    [
        (PodSelector(None), True),
        (PodSelector(()), False),
        (PodSelector(("team",), (("app", "web"),)), True),
        (PodSelector(("other",), (("app", "web"),)), False),
        (PodSelector(None, (("app", "web"), ("tier", "front"))), False),
        (PodSelector(None, expressions=(Requirement("app", "NotIn", ("web",)),)), False),
    ],
)
def test_a_pod_selector_needs_the_namespace_and_every_label(selector, selects):
    assert selector.selects("team", (("app", "web"),)) == selects


@pytest.mark.parametrize(
    ("until", "paused"),
    [("", False), ("1970-01-01T00:01:00Z", False), ("1970-01-01T00:01:01Z", True), (FOREVER, True), ("soon", True)],
)
def test_a_pause_ends_at_its_time_and_never_if_that_cannot_be_read(until, paused):
    assert Switches(paused_until=until).is_paused(now=60) == paused


@pytest.mark.parametrize(
    ("runtime", "support"),
    [
        ("containerd://1.6.33", "none"),
        ("containerd://1.7.27-k3s1", "optional"),
        ("containerd://v2.0.0", "default"),
        ("cri-o://1.23.5", "none"),
        ("cri-o://1.34.1", "always"),
        ("docker://28.0.1", "none"),
        ("", "none"),
    ],
)
def test_a_runtimes_version_says_whether_it_has_cdi(runtime, support):
    assert cdi_support(runtime) == support
