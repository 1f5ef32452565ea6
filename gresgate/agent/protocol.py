"""The kubelet's APIs for plugin registration, DRA and pod resources, as far as the agent uses them."""

import proto

REGISTRATION = "pluginregistration.Registration"
DRA_PLUGIN = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
LIST_POD_RESOURCES = "/v1.PodResourcesLister/List"
# For every client. gRPC would retry a call to a server that is shutting down without a pause, until the call's
# deadline, and keep each attempt in memory: over 100 MiB a second.
NO_RETRIES = ("grpc.enable_retries", 0)


class Empty(proto.Message):
    pass


class PluginInfo(proto.Message):
    type = proto.Field(proto.STRING, number=1)
    name = proto.Field(proto.STRING, number=2)
    endpoint = proto.Field(proto.STRING, number=3)
    supported_versions = proto.RepeatedField(proto.STRING, number=4)


class RegistrationStatus(proto.Message):
    plugin_registered = proto.Field(proto.BOOL, number=1)
    error = proto.Field(proto.STRING, number=2)


class Claim(proto.Message):
    namespace = proto.Field(proto.STRING, number=1)
    uid = proto.Field(proto.STRING, number=2)
    name = proto.Field(proto.STRING, number=3)


class Claims(proto.Message):
    """The request to prepare, and the one to unprepare."""

    claims = proto.RepeatedField(Claim, number=1)


class Device(proto.Message):
    request_names = proto.RepeatedField(proto.STRING, number=1)
    pool_name = proto.Field(proto.STRING, number=2)
    device_name = proto.Field(proto.STRING, number=3)
    cdi_device_ids = proto.RepeatedField(proto.STRING, number=4)


class PreparedClaim(proto.Message):
    devices = proto.RepeatedField(Device, number=1)
    error = proto.Field(proto.STRING, number=2)


class PreparedClaims(proto.Message):
    claims = proto.MapField(proto.STRING, PreparedClaim, number=1)


class UnpreparedClaim(proto.Message):
    error = proto.Field(proto.STRING, number=1)


class UnpreparedClaims(proto.Message):
    claims = proto.MapField(proto.STRING, UnpreparedClaim, number=1)


class ContainerDevices(proto.Message):
    resource_name = proto.Field(proto.STRING, number=1)


class ClaimResource(proto.Message):
    driver_name = proto.Field(proto.STRING, number=2)


class DynamicResource(proto.Message):
    claim_resources = proto.RepeatedField(ClaimResource, number=4)


class ContainerResources(proto.Message):
    devices = proto.RepeatedField(ContainerDevices, number=2)
    dynamic_resources = proto.RepeatedField(DynamicResource, number=5)


class PodResources(proto.Message):
    name = proto.Field(proto.STRING, number=1)
    namespace = proto.Field(proto.STRING, number=2)
    containers = proto.RepeatedField(ContainerResources, number=3)


class PodResourcesList(proto.Message):
    pod_resources = proto.RepeatedField(PodResources, number=1)
