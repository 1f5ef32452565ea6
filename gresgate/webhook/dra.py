"""Turns a tenant's DRA requests for GPUs and slices into something that a Slurm job can stand for.

Where another DRA driver hands out the devices, the request stays, and the pod records what it adds up to. Where the
agent does, or no driver could, it becomes the usual resource names.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import MAX_SLICES, WHOLE, total_of
from gresgate.core.objects.dra import Devices, GpuClaim
from gresgate.core.objects.manifest import ClaimReference, DraRequest, PodSpec
from gresgate.core.slurm.tenants import Tenant
from gresgate.webhook.mutation import Json, add_resource, containers_of, copy_of, rename_resource

Claims = Mapping[DraRequest, GpuClaim]


class Translated(NamedTuple):
    manifest: Json
    claimed: tuple[str, ...] = ()  # the profiles of the devices that are left to their driver
    warnings: tuple[str, ...] = ()


def translated(original: Json, spec: PodSpec, claims: Claims, tenant: Tenant) -> Translated:
    """Raises Invalid, with the name of the request, for one that cannot be honoured."""
    pod, left, warnings = copy_of(original), {}, []
    for request, claim in claims.items():
        if claim.is_missing:
            raise Invalid(f"{request} does not exist, so gresgate cannot tell what job the pod needs; create it first")
        if claim.uncountable:
            raise Invalid(f"{request} has {claim.uncountable}, so no Slurm job can stand for it; {_instead(claim)}")
        if claim.is_served and not any(_is_the_agents(devices, tenant) for devices in claim.devices):
            left[request] = claim
        elif claim.devices:
            _as_resources(pod["spec"], spec, request, claim)
            asked = " and ".join(dict.fromkeys(devices.resource for devices in claim.devices))
            warnings.append(f"gresgate gives this pod {asked} of its own in place of {request}")
    if len(claimed := claimed_by(spec, left)) > MAX_SLICES:
        raise Invalid(f"the pod claims more than the {MAX_SLICES} GPUs and slices that a node can hold")
    return Translated(pod, claimed, tuple(warnings))


def claimed_by(spec: PodSpec, claims: Claims) -> tuple[str, ...]:
    """Lists the profile of each GPU and slice. A template that a pod names twice gives it two claims."""
    profiles: list[str] = []
    for request, claim in claims.items():
        if request.kind == "DeviceClass":
            times = total_of(spec, names.DEVICE_CLASS_PREFIX + request.name)
        else:
            times = 1 if request.kind == "ResourceClaim" else len(list(_references_to(request, spec)))
        for devices in claim.devices:
            profile = WHOLE if devices.resource in names.WHOLE_GPUS else devices.resource.removeprefix(names.MIG_PREFIX)
            profiles += [profile] * min(times * devices.number, MAX_SLICES + 1)
    return tuple(profiles)


def _is_the_agents(devices: Devices, tenant: Tenant) -> bool:
    if devices.resource.startswith(names.MIG_PREFIX):
        return tenant.mig != "Static"
    return devices.resource == names.NVIDIA_GPU and tenant.whole_gpus == "Agent"


def _instead(claim: GpuClaim) -> str:
    is_slice = claim.devices[0].resource.startswith(names.MIG_PREFIX)
    return f"remove that, or ask for {names.MIG_PREFIX + 'PROFILE' if is_slice else claim.devices[0].resource} instead"


def _references_to(request: DraRequest, spec: PodSpec) -> Iterator[ClaimReference]:
    return (reference for reference in spec.resource_claims if reference.request == request)


def _as_resources(raw: Json, spec: PodSpec, request: DraRequest, claim: GpuClaim) -> None:
    if claim.needs_driver:
        why = "which only its DRA driver could honour, and here none hands out such devices"
        raise Invalid(f"{request} has {claim.needs_driver}, {why}; {_instead(claim)}")
    if request.kind == "DeviceClass":
        rename_resource(raw, names.DEVICE_CLASS_PREFIX + request.name, claim.devices[0].resource)
    for reference in _references_to(request, spec):
        for devices in claim.devices:
            users = [container for container in containers_of(raw) if _uses(container, reference, devices)]
            if not users or len({user["name"] for user in users} & {each.name for each in spec.lasting}) > 1:
                fix = "here a GPU or a slice serves one container, so list it under `resources.claims` of just one"
                raise Invalid(f"{len(users)} containers use request {devices.request!r} of {request}; {fix}")
            for container in users:
                add_resource(container, devices.resource, devices.number)
        for listed in (raw["resourceClaims"], *(_claims_of(container) for container in containers_of(raw))):
            listed[:] = [each for each in listed if each["name"] != reference.name]


def _claims_of(container: Json) -> list[Json]:
    uses: list[Json] = container.get("resources", {}).get("claims", [])
    return uses


def _uses(container: Json, reference: ClaimReference, devices: Devices) -> bool:
    uses = (use for use in _claims_of(container) if use["name"] == reference.name)
    return any(use.get("request", "") in ("", devices.request) for use in uses)
