"""What a DRA request adds up to, and what the webhook makes of it in a tenant."""

import msgspec
import pytest

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.dra import DeviceClaim, DeviceClassSpec, gpu_claim
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.slurm.tenants import Tenant
from gresgate.lab.user import container
from gresgate.webhook.dra import translated
from tests.support.records import manifest

NVIDIA = "device.attributes['gpu.nvidia.com']"
SMALL = f"{NVIDIA}.profile == '1g.10gb'"
PLUGIN, AGENT, STATIC = Tenant(user="a"), Tenant(user="a", wholeGpus="Agent"), Tenant(user="a", mig="Static")


def selecting(*expressions):
    return {"selectors": [{"cel": {"expression": expression}} for expression in expressions]}


CLASSES = {
    "gpu.nvidia.com": selecting(f"device.driver == 'gpu.nvidia.com' && {NVIDIA}.type == 'gpu'"),
    "mig.nvidia.com": selecting(f"device.driver == 'gpu.nvidia.com' && {NVIDIA}.type == 'mig'"),
    "small": selecting(f'device.driver == "gpu.nvidia.com"\n&& {SMALL}\n'),
    "nic": selecting("device.driver == 'nic.example.com'"),
}


def request(device_class, *expressions, name="gpu", **fields):
    return {"name": name, "exactly": {"deviceClassName": device_class, **selecting(*expressions), **fields}}


def using(name, **use):
    return {"name": name, "resources": {"claims": [{"name": "mine", **use}]}}


def admitted(tenant, *requests, containers=(), init=(), **claim):
    references = [{"name": "mine", "resourceClaimTemplateName": "template"}]
    pod = manifest(
        {}, containers=[*containers] or [using("main")], initContainers=list(init), resourceClaims=references
    )
    spec, classes = msgspec.convert(pod, PodManifest).spec, msgspec.convert(CLASSES, dict[str, DeviceClassSpec])
    read = gpu_claim(msgspec.convert({"requests": requests, **claim}, DeviceClaim), classes)
    return translated(pod, spec, {spec.dra_requests[0]: read}, tenant)


@pytest.mark.parametrize(
    ("tenant", "asked", "claimed"),
    [
        (PLUGIN, request("gpu.nvidia.com", count=2), ("whole", "whole")),
        (PLUGIN, request("gpu.nvidia.com", f"{NVIDIA}.productName.matches('H100')"), ("whole",)),
        (STATIC, request("mig.nvidia.com", SMALL), ("1g.10gb",)),
        (AGENT, request("nic"), ()),
    ],
)
def test_a_claim_that_another_driver_serves_is_counted_and_stays(tenant, asked, claimed):
    result = admitted(tenant, asked)
    assert (result.claimed, len(result.manifest["spec"]["resourceClaims"]), result.warnings) == (claimed, 1, ())


@pytest.mark.parametrize(
    ("tenant", "asked", "limits"),
    [
        (AGENT, request("gpu.nvidia.com", count=2), {names.NVIDIA_GPU: "2"}),
        (PLUGIN, request("gpu.amd.com"), {"amd.com/gpu": "1"}),
        (PLUGIN, request("mig.nvidia.com", f"{NVIDIA}.profile=='1g.10gb+me'"), {"nvidia.com/mig-1g.10gb.me": "1"}),
        (PLUGIN, request("small"), {"nvidia.com/mig-1g.10gb": "1"}),
    ],
)
def test_a_claim_that_the_agent_or_no_driver_serves_becomes_a_resource_name(tenant, asked, limits):
    result = admitted(tenant, asked)
    assert (result.claimed, result.manifest["spec"]["resourceClaims"]) == ((), [])
    assert result.manifest["spec"]["containers"][0]["resources"] == {"claims": [], "limits": limits, "requests": limits}


def test_each_container_gets_the_request_that_it_names():
    containers = using("a", request="one"), using("b", request="two"), container({"cpu": 1})
    asked = request("small", name="one"), request("small", name="two", count=2)
    spec = admitted(PLUGIN, *asked, containers=containers, init=[using("warm-up", request="one")]).manifest["spec"]
    counts = [
        c["resources"]["limits"].get("nvidia.com/mig-1g.10gb") for c in spec["containers"] + spec["initContainers"]
    ]
    assert counts == ["1", "2", None, "1"]


@pytest.mark.parametrize(
    ("requests", "more", "saying"),
    [
        ([request("gpu.nvidia.com", allocationMode="All")], {}, "allocationMode: All"),
        ([request("gpu.nvidia.com", adminAccess=True)], {}, "adminAccess"),
        ([request("gpu.nvidia.com", count=10**12)], {}, "a count above 128"),
        ([{"name": "any", "firstAvailable": [{"deviceClassName": name} for name in ("nic", "small")]}], {}, "firstAv"),
        ([request("mig.nvidia.com")], {}, "no selector like"),
        ([request("mig.nvidia.com", f"true || true && {SMALL}")], {}, "no selector like"),
        ([request("small", f"{NVIDIA}.index == 0")], {}, "the selector .*index == 0"),
        ([request("small"), request("nic", name="nic")], {}, "other devices too"),
        ([request("small")], {"config": [{"opaque": {}}]}, "a config"),
        ([request("small")], {"constraints": [{"matchAttribute": "a/b"}]}, "constraints"),
        ([request("small")], {"containers": [using("a"), using("b")]}, "2 containers use request 'gpu'"),
        ([request("small")], {"containers": [container({})]}, "0 containers use"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(requests, more, saying):
    with pytest.raises(Invalid, match=saying) as refusal:
        admitted(PLUGIN, *requests, **more)
    assert "ResourceClaimTemplate 'template'" in str(refusal.value)
