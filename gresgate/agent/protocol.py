"""The messages of the kubelet's plugin registration and of its DRA API v1, as far as the agent uses them."""

from typing import Any

import proto

REGISTRATION = "pluginregistration.Registration"
DRA_PLUGIN = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"

_Message: Any = proto.Message


class Empty(_Message):
    pass


class PluginInfo(_Message):
    type = proto.Field(proto.STRING, number=1)
    name = proto.Field(proto.STRING, number=2)
    endpoint = proto.Field(proto.STRING, number=3)
    supported_versions = proto.RepeatedField(proto.STRING, number=4)


class RegistrationStatus(_Message):
    plugin_registered = proto.Field(proto.BOOL, number=1)
    error = proto.Field(proto.STRING, number=2)


class Claim(_Message):
    namespace = proto.Field(proto.STRING, number=1)
    uid = proto.Field(proto.STRING, number=2)
    name = proto.Field(proto.STRING, number=3)


class Claims(_Message):
    """The request to prepare, and the one to unprepare."""

    claims = proto.RepeatedField(Claim, number=1)


class Device(_Message):
    request_names = proto.RepeatedField(proto.STRING, number=1)
    pool_name = proto.Field(proto.STRING, number=2)
    device_name = proto.Field(proto.STRING, number=3)
    cdi_device_ids = proto.RepeatedField(proto.STRING, number=4)


class PreparedClaim(_Message):
    devices = proto.RepeatedField(Device, number=1)
    error = proto.Field(proto.STRING, number=2)


class PreparedClaims(_Message):
    claims = proto.MapField(proto.STRING, PreparedClaim, number=1)


class UnpreparedClaim(_Message):
    error = proto.Field(proto.STRING, number=1)


class UnpreparedClaims(_Message):
    claims = proto.MapField(proto.STRING, UnpreparedClaim, number=1)
