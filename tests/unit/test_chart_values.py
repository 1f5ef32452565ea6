"""Real helm and the service, given the same values: both take them with one meaning, or both refuse them."""

import json
import re
import subprocess
from copy import deepcopy
from functools import reduce

import pytest
import yaml

from gresgate.config import Settings, WebhookSettings, load_settings
from gresgate.core import durations, names
from gresgate.core.errors import Invalid
from gresgate.lab.source import CHART
from gresgate.lab.tools import KUBERNETES, tool
from tests.support.settings import fields_of
from tests.unit.test_spellings import TIMES

IMAGES = {"image": "gresgate:1", "scheduler": {"image": "kube-scheduler:1"}}
SITE = {
    "installation": "prod",
    "mig": {"profiles": ["1g.5gb"]},
    "slurm": {"url": "https://slurm.example", "tokenFile": "/token", "tenants": {"hpc": {"user": "alice"}}},
}
TENANT = "slurm.tenants.hpc"
GKE = "cluster: projects/p/locations/l/clusters/c, zone: z"


def site_with(changes):
    values = deepcopy(SITE)
    for key, value in changes.items():
        *sections, last = key.split(".")
        reduce(lambda section, step: section.setdefault(step, {}), sections, values)[last] = value
    return values


def typed(key, text):
    """Gives the site's file with `text` typed after the key, as it is."""
    return yaml.safe_dump(site_with({key: "HERE"})).replace("HERE", text)


@pytest.fixture
def helm(tmp_path):
    def helm(values):
        (tmp_path / "values.yaml").write_text(values)
        (tmp_path / "images.yaml").write_text(json.dumps(IMAGES))
        options = (f"--kube-version={KUBERNETES}", "--values=images.yaml", "--values=values.yaml")
        done = subprocess.run([tool("helm"), "template", CHART, *options], cwd=tmp_path, capture_output=True, text=True)
        if done.returncode:
            raise Invalid(done.stderr)
        return {(item["kind"], item["metadata"]["name"]): item for item in yaml.load_all(done.stdout, yaml.CSafeLoader)}

    return helm


@pytest.fixture
def service(tmp_path):
    def service(text):
        (tmp_path / "gresgate.yaml").write_text(text)
        return load_settings(tmp_path / "gresgate.yaml", {})

    return service


def refusal(reader, text):
    try:
        reader(text)
    except Invalid as error:
        return str(error)
    return ""


def configuration(objects):
    return objects["ConfigMap", "gresgate"]["data"]["gresgate.yaml"]


def value_in(settings, key):
    return reduce(lambda section, step: section[step], key.split("."), settings.model_dump(by_alias=True))


@pytest.mark.parametrize(
    ("key", "text", "meaning"),
    [
        (f"{TENANT}.partitions", "k8s", ("k8s",)),
        (f"{TENANT}.partitions", "gpu,debug", ("gpu", "debug")),
        (f"{TENANT}.partitions", '["gpu, debug", "no", 2024]', ("gpu", "debug", "no", "2024")),
        (f"{TENANT}.accounts", "[life sciences]", ("life sciences",)),
        (f"{TENANT}.reservations", "[]", ()),
        (f"{TENANT}.user", "1000", "1000"),
        (f"{TENANT}.isolation", "user", "User"),
        (f"{TENANT}.isolation", "none", "None"),
        (f"{TENANT}.mig", "STATIC", "Static"),
        (f"{TENANT}.timeLimit", "4 hours", 240),
        (f"{TENANT}.timeLimit", "4:00:00", 240),
        (f"{TENANT}.timeLimit", '"4320"', 4320),
        (f"{TENANT}.timeLimit", "null", None),
        (f"{TENANT}.defaultMemory", "0.5Gi", "512Mi"),
        (f"{TENANT}.maxPriority", '"10"', 10),
        (f"{TENANT}.allPods", '"True"', True),
        (f"{TENANT}.wholeGpus", "agent", "Agent"),
        ("wholeGpuNamespaces", "ml, 2024", ("ml", "2024")),
        ("slurm.url", "https://[::1]:6820/api/slurm/v0.0.42/", "https://[::1]:6820/api"),
        ("slurm.keyFile", "null", None),
        ("slurm.pollSeconds", '"0.25"', 0.25),
        ("slurm.drainCordoned", "no", False),
        ("slurm", "{}", None),
        ("observeOnly", '"false"', False),
        ("webhook.replaceableSchedulers", "volcano,*-tuned", ("volcano", "*-tuned")),
    ],
)
def test_what_is_meant_is_taken(helm, service, key, text, meaning):
    installed = service(configuration(helm(typed(key, text))))
    assert value_in(installed, key) == value_in(service(typed(key, text)), key) == meaning


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("slurm", "{backend: PySlurm}"),
        ("slurm.loans", "{user: gresgate, timeLimit: 12h, idleSeconds: '5', maxGpus: 4}"),
        ("pools.gke", f"{{{GKE}, endpoint: 'http://proxy', anonymous: 'yes'}}"),
        (TENANT, "{user: a, timeLimit: '59:01', maxTimeLimit: 1h}"),
        (TENANT, "{user: a, timeLimit: 7d, maxTimeLimit: 0}"),
        (TENANT, "{user: a, timeLimit: null, maxTimeLimit: 1h}"),
    ],
)
def test_keys_that_go_together_are_taken(helm, service, key, text):
    assert value_in(service(configuration(helm(typed(key, text)))), key) == value_in(service(typed(key, text)), key)


@pytest.mark.parametrize(
    ("key", "text", "saying"),
    [
        (TENANT, "{partitions: [gpu]}", "hpc.*user"),
        (TENANT, "", "hpc.*(mapping|dictionary)"),
        ("slurm.tenants", "{Research: {user: a}}", "Research.*lower-case"),
        (f"{TENANT}.partitions", "", "partitions.*Leave the key out to allow"),
        (f"{TENANT}.partitions", "null", "partitions.*Leave the key out to allow"),
        (f"{TENANT}.partitions", "gpu debug", "partitions.*without spaces"),
        (f"{TENANT}.partitions", "gpu,\xa0debug", "partitions.*without spaces"),
        (f"{TENANT}.partition", "gpu", "partition.*partitions"),
        (f"{TENANT}.isolation", "users", "isolation.*User, MCS, Node or None"),
        (f"{TENANT}.timeLimit", "14400", "timeLimit.*in quotes"),
        (f"{TENANT}.timeLimit", "999999999d", "timeLimit.*UNLIMITED"),
        (f"{TENANT}.defaultMemory", "16000", "defaultMemory.*with its unit"),
        (TENANT, "{user: a, timeLimit: '60:01', maxTimeLimit: 1h}", "hpc: timeLimit is longer than maxTimeLimit"),
        (TENANT, "{user: a, timeLimit: 0, maxTimeLimit: 2-12}", "hpc: timeLimit is longer than maxTimeLimit"),
        ("slurm", "{tokenFile: /token}", "slurm.*url is missing"),
        ("slurm.url", '""', "slurm.*url is missing"),
        ("slurm.url", "slurm.example:6820", "url.*write it like https://"),
        ("slurm.keyFile", "/key", "exactly one of tokenFile and keyFile"),
        ("slurm.tokenFile", "", "exactly one of tokenFile and keyFile"),
        ("pools.gke", f"{{{GKE}, endpoint: 'http://proxy', anonymous: 'no'}}", "gke.*must not travel over http://"),
        ("pools.gke", f"{{{GKE}, endpoint: 'HTTP://proxy'}}", "gke.*must not travel over http://"),
        ("mig.profiles", "[1g.5gb+me]", "profiles.*write it like 1g.10gb"),
        ("slurm.loans", "{maxGpus: 4}", "loans.*user"),
        ("slurm.loans", "{user: a, timeLimit: 999999999d}", "loans.timeLimit.*UNLIMITED"),
        ("wholeGpuNamespaces", "ml, hpc", "wholeGpuNamespaces names a Slurm tenant.*wholeGpus: Agent"),
        ("mig", "", "mig"),
        ("observeOnly", "", "observeOnly"),
        ("installation", "Prod", "installation.*lower-case"),
    ],
)
def test_the_rest_is_refused_with_the_key_and_the_fix(helm, service, key, text, saying):
    assert re.search(saying, refusal(helm, typed(key, text)))
    assert re.search(saying, refusal(service, typed(key, text)))


@pytest.mark.parametrize(
    ("key", "text", "saying"),
    [
        (f"{TENANT}.partitions", "[gpu, no]", "partitions/1.*quotes"),  # which helm reads as false
        (f"{TENANT}.all_pods", "true", "all_pods.*allPods"),  # which the webhook's template would not see
        ("slurm", "", "slurm is blank"),
    ],
)
def test_helm_alone_refuses_what_it_would_misread(helm, service, key, text, saying):
    assert re.search(saying, refusal(helm, typed(key, text)))
    assert not refusal(service, typed(key, text))


SPELLINGS = [
    *("", " ", "a", "A b", "a,b", "a,", "é", "a\n", "0", "1", " 7 ", "1_0", "1.0", ".5", "1e3", "-1", "inf", "Off"),
    *("2-12", "1 day", "8G", "8GB", "http://a:0", "https://a/b?c", "1g.5gb, 2g.10gb", None, [], ["a", ""], [["a"]], {}),
    *(0, 1, 0.5, -1, 3599, 3600, 10**20, True, False),
]


@pytest.mark.parametrize("value", SPELLINGS, ids=repr)
def test_every_key_takes_the_same_spellings(helm, service, value):
    keys = [key for key, _ in fields_of(Settings) if re.match("slurm|pools", key)]
    keys = [key.replace("NAMESPACE", "hpc").replace("CLASS", "urgent") for key in keys]
    keys = [key for key in keys if not key.endswith(("caFile", "kubeconfig"))]  # helm cannot see whether these exist
    text = json.dumps(site_with(dict.fromkeys(keys, value)))
    said_by_helm, said_by_service = refusal(helm, text).replace("/", "."), refusal(service, text)
    by_helm = {key for key in keys if re.search(rf"'\.{key}['.]", said_by_helm)}
    by_service = {key for key in keys if f" {key}: " in said_by_service}
    assert by_helm
    # The service reads a file's numbers and booleans as they were typed, so it can take one for a name.
    assert by_helm >= by_service if isinstance(value, int | float) else by_helm == by_service


def test_helm_measures_time_limits_as_the_service_does(helm):
    bounded = {text: minutes for text, minutes in TIMES.items() if minutes != durations.UNLIMITED}
    pairs = [pair for text, minutes in bounded.items() for pair in ((text, str(minutes)), (str(minutes), text))]
    tenants = {f"t{n}": {"user": "a", "timeLimit": one, "maxTimeLimit": other} for n, (one, other) in enumerate(pairs)}
    assert not refusal(helm, json.dumps(site_with({"slurm.tenants": tenants})))


DEFAULT = WebhookSettings()


@pytest.mark.parametrize(
    ("key", "bound", "beyond"),
    [
        ("overlapSeconds", DEFAULT.certificate_seconds / 4, 1),
        ("certificateSeconds", DEFAULT.overlap_seconds * 4, -1),
        ("certificateSeconds", DEFAULT.authority_seconds, 1),
        ("authoritySeconds", 100 * 365 * 86400, 1),
    ],
)
def test_the_lives_of_certificates_have_the_same_bounds(helm, service, key, bound, beyond):
    installed = service(configuration(helm(typed(f"webhook.rotation.{key}", f'"{bound}"'))))
    assert value_in(installed, f"webhook.{key}") == bound
    assert "between four overlaps" in refusal(helm, typed(f"webhook.rotation.{key}", str(bound + beyond)))
    assert "between four overlaps" in refusal(service, typed(f"webhook.{key}", str(bound + beyond)))


def test_the_other_templates_read_a_spelling_as_the_service_does(helm):
    def objects(profiles, observing, all_pods, exempt, count):
        changes = {"mig.profiles": profiles, f"{TENANT}.allPods": all_pods, "slurm.exemptNamespaces": exempt}
        changes["wholeGpuNamespaces"] = exempt
        objects = helm(
            json.dumps(site_with(changes | {"observeOnly": observing, "replicas": count, "scheduler.qps": count}))
        )
        del objects["ConfigMap", "gresgate"]["data"]["gresgate.yaml"]
        del objects["Deployment", "gresgate"]["spec"]["template"]["metadata"]["annotations"]["checksum/config"]
        return objects

    clean = objects(["1g.24gb-me", "1g.24gb.me.all"], False, True, ["a", "b"], 3)
    assert objects("1g.24gb-me, 1g.24gb.me.all", "Off", "Y", "a,b", "3") == clean
    scheduler = yaml.safe_load(clean["ConfigMap", "gresgate"]["data"]["scheduler.yaml"])
    ignored = {p["schedulerName"]: p["pluginConfig"][0]["args"]["ignoredResources"] for p in scheduler["profiles"]}
    slices = [names.MIG_PREFIX + profile for profile in ("1g.24gb-me", "1g.24gb.me.all")]
    assert ignored == {names.SCHEDULER: slices, names.WHOLE_GPU_SCHEDULER: [*slices, names.NVIDIA_GPU]}


@pytest.mark.parametrize(
    ("changes", "namespaces"),
    [({"slurm": {}}, []), ({"slurm": {}, "wholeGpuNamespaces": "ml"}, ["ml"]), ({}, ["hpc"])],
)
def test_the_webhook_is_sent_every_gpu_pod_of_these_namespaces(helm, changes, namespaces):
    webhook = helm(json.dumps(site_with(changes)))["MutatingWebhookConfiguration", "gresgate"]["webhooks"][0]
    listed = re.search(r"'amd.com/gpu'\] && \(request.namespace in (\S+)", webhook["matchConditions"][1]["expression"])
    assert json.loads(listed[1]) == namespaces


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("slurm.url", "https://bob:hunter2@slurm.example"),
        ("slurm.url", "bob:hunter2@slurm.example"),
        ("slurm.url", "https://:hunter2@slurm.example"),
        ("slurm.url", "[https://bob:hunter2@slurm.example"),
        ("slurm.backend", "https://bob:hunter2@slurm.example"),
        ("slurm", "https://bob:hunter2@slurm.example"),
        ("webhook.url", "https://bob:hunter2@gresgate.example:port"),
    ],
)
def test_a_password_is_refused_and_never_shown(helm, service, key, text):
    for message in (refusal(helm, typed(key, text)), refusal(service, typed(key, text))):
        assert message and "hunter2" not in message
