"""Reads stored pods for the stand-ins and the checks, which must not see them through gresgate's code."""

from gresgate.core import names


def uid(item):
    return item["metadata"]["uid"]


def name_of(item):
    return item["metadata"]["name"]


def node_of(pod):
    return pod["spec"].get("nodeName")


def has_finished(pod):
    return pod["status"]["phase"] == "Succeeded"


def is_live(pod):
    return bool(node_of(pod)) and not has_finished(pod)


def is_gresgates(pod):
    return pod["spec"]["schedulerName"] in names.SCHEDULERS


def limits(pod):
    return pod["spec"]["containers"][0]["resources"]["limits"]


def whole_gpus_of(pod):
    return limits(pod).get(names.NVIDIA_GPU, 0)


def profile_of(pod):
    return next((key.removeprefix(names.MIG_PREFIX) for key in limits(pod) if key.startswith(names.MIG_PREFIX)), None)
