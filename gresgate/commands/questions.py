"""Puts the questions of `explain` to the service, in dry runs. They need a tenant's own rights, and create nothing."""

import msgspec

from gresgate.core import names
from gresgate.core.report.explanation import ANSWER, QUESTION, Answer, Question
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import KubeError

DRY_RUN = {"dryRun": "All", "fieldValidation": "Strict"}  # as kubectl asks
PROBE = {
    "metadata": {"generateName": "explain-"},
    "spec": {"schedulerName": names.SCHEDULER, "containers": [{"name": "question", "image": "none"}]},
}


async def ask(kube: Kube, namespace: str, pod: Json, question: Question) -> Answer:
    """Puts a question to the service, in a dry-run pod.

    One who may only read pods, or who asks while gresgate is down, gets an empty answer.
    """
    try:
        await dry_run(kube, namespace, asking(pod, question))
    except KubeError as refusal:
        if answer := str(refusal).partition(ANSWER)[2]:
            return msgspec.json.decode(answer, type=Answer)
    return Answer()


def asking(pod: Json, question: Question) -> Json:
    annotations = pod["metadata"].get("annotations", {}) | {QUESTION: msgspec.json.encode(question).decode()}
    return pod | {"metadata": pod["metadata"] | {"annotations": annotations}}


async def dry_run(kube: Kube, namespace: str, pod: Json) -> bytes:
    return await kube.send("POST", paths.namespaced("v1", namespace, "pods"), pod, DRY_RUN)
