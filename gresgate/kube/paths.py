"""Where objects live in the API."""

from urllib.parse import quote

from gresgate.core import names
from gresgate.core.objects.pod import PodRef

PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
NAMESPACES = "/api/v1/namespaces"
VOLUME_CLAIMS = "/api/v1/persistentvolumeclaims"
VOLUMES = "/api/v1/persistentvolumes"
BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
STORAGE_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
DRA = "resource.k8s.io/v1"
DEVICE_CLASSES = f"/apis/{DRA}/deviceclasses"
GPU_NODES = f"/apis/{names.GROUP}/{names.VERSION}/gpunodes"
GPU_POOLS = f"/apis/{names.GROUP}/{names.VERSION}/gpupools"
POOL_CLAIMS = f"/apis/{names.GROUP}/{names.VERSION}/nodepoolclaims"
STATUS_REVIEWS = f"/apis/{names.GROUP}/{names.VERSION}/statusreviews"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
KEEP_OFF_SLURM = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/gresgate-keep-off-slurm"


def named(collection: str, name: str) -> str:
    return f"{collection}/{quote(name, safe='')}"


def namespaced(api_version: str, namespace: str, plural: str) -> str:
    root = "/apis" if "/" in api_version else "/api"
    return f"{root}/{quote(api_version)}/namespaces/{quote(namespace, safe='')}/{quote(plural, safe='')}"


def pod(ref: PodRef) -> str:
    return named(namespaced("v1", ref.namespace, "pods"), ref.name)


def plural(kind: str) -> str:
    """Guesses a kind's resource name, as client-go does without discovery."""
    word = kind.lower()
    return word + "es" if word.endswith("s") else word[:-1] + "ies" if word.endswith("y") else word + "s"
