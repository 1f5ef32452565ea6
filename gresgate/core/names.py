"""The names that users and stored objects rely on. None may ever change."""

GROUP = "gresgate.io"
VERSION = "v1alpha1"
FORMAT = 1  # of the JSON in our annotations, job comments and the agent's file

NAMESPACE = "gresgate-system"  # unless the chart is installed elsewhere
SCHEDULER = "gresgate"
WHOLE_GPU_SCHEDULER = "gresgate-whole-gpus"  # the profile that also ignores nvidia.com/gpu
SCHEDULERS = (SCHEDULER, WHOLE_GPU_SCHEDULER)
GATE = "gresgate.io/admission"
ADMITTED = "gresgate.io/Admitted"

# Written by admins.
MANAGED = "gresgate.io/managed"
SLURM_NAME_LABELS = ("slurm.gresgate.io/node-name", "slinky.slurm.net/slurm-nodename")
EXTERNAL_NODE = "slurm.gresgate.io/external-node"
PROTECT = "gresgate.io/protect"

# Written by users.
SETTINGS_PREFIX = "slurm.gresgate.io/"
BRIDGE_PREFIX = "slurmjob.slinky.slurm.net/"
GANG = "slurm.gresgate.io/gang"
GANG_SIZE = "slurm.gresgate.io/gang-size"
USER = "slurm.gresgate.io/user"  # asks for a Slurm user; on an admitted pod, it shows the one that it has
MOVABLE = "mig.gresgate.io/movable"
WARN_SECONDS = "timelimit.gresgate.io/warn-seconds"

# Written by workload controllers.
POD_GROUP = "scheduling.x-k8s.io/pod-group"
LWS_GROUP = "leaderworkerset.sigs.k8s.io/group-key"
LWS_SIZE = "leaderworkerset.sigs.k8s.io/size"
LWS_WORKER = "leaderworkerset.sigs.k8s.io/worker-index"
LWS_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"
LWS_SUBGROUP_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology"
JOB_SET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
KUBEFLOW_INDEX = "training.kubeflow.org/replica-index"
KUBEFLOW_ROLE = "training.kubeflow.org/job-role"
RAY_GROUP = "ray.io/group"
KUEUE_TOPOLOGY = tuple(
    f"kueue.x-k8s.io/podset-{kind}-topology" for kind in ("required", "preferred", "unconstrained", "slice-required")
)
BRIDGE_TAINT = "slinky.slurm.net/managed-node"
# The fields of Kubernetes' own gang API, as keys of a pod's notes. No label or annotation can have such a key.
SCHEDULING_GROUP, WORKLOAD_REF = ".spec.schedulingGroup", ".spec.workloadRef"

# Written by gresgate alone: an admission policy guards this prefix on pods.
OWN_PREFIX = "gresgate.io/"
NEEDS_JOB = "gresgate.io/needs-job"
RECORDED_USER = "gresgate.io/slurm-user"  # of the person who made the pod; on pod templates too
JOB = "gresgate.io/slurm-job"
TICKET = "gresgate.io/slurm-ticket"  # a JobMembership: the pod's place in its job
GRANTED_NODE = "gresgate.io/slurm-node"
GRANT = "gresgate.io/slurm-grant"  # a Grant: its job's GPUs and time limit, where the node's pool needs them
RUN = "gresgate.io/slurm-run"
SETBACK = "gresgate.io/slurm-setback"  # Retries: the jobs that the pod has given back
JOB_MINUTES = "gresgate.io/slurm-timelimit"  # the time limit that its job was last asked for
STOPS_BY = "gresgate.io/stops-by"  # the warning of its time limit
CLAIMED = "gresgate.io/claimed-devices"  # the GPUs and slices that another DRA driver hands it
BRAKE = "gresgate.io/brake"
TOUCHED = "gresgate.io/touched"
SLURM_LABEL = SLURM_TAINT = "gresgate.io/slurm"
NEEDS_POOL = "gresgate.io/needs-pool"
POOL = "gresgate.io/node-pool"
CORDONED = "gresgate.io/cordoned"

POOL_PREFIX = "gg-"
POOL_TAGS = ("gresgate.io/installation", "gresgate.io/gpu-pool", "gresgate.io/pool-hash")
# Only some labels reach a provider's nodes, so each has its own for the name of a node's pool.
POOL_LABELS = {"GKE": "cloud.google.com/gke-nodepool", "ClusterAPI": "node.cluster.x-k8s.io/gresgate-pool"}

DRIVER = "mig.gresgate.io"
DEVICE_POOL = "on-demand"
CLAIM_REFERENCE = "gresgate-mig"  # our entry in a pod's spec.resourceClaims
CLAIM_PREFIX = "gresgate-mig-"  # of the names of our ResourceClaims

MIG_PREFIX = "nvidia.com/mig-"
NVIDIA_GPU = "nvidia.com/gpu"
WHOLE_GPUS = (NVIDIA_GPU, "amd.com/gpu")
SHARED_GPU = "nvidia.com/gpu.shared"
TPU = "google.com/tpu"
DEVICE_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"

# The selectors that shape a pool.
TPU_ACCELERATOR = "cloud.google.com/gke-tpu-accelerator"
TPU_TOPOLOGY = "cloud.google.com/gke-tpu-topology"
GPU_ACCELERATOR = "cloud.google.com/gke-accelerator"
SPOT = "cloud.google.com/gke-spot"
RESERVATION = "cloud.google.com/reservation-name"
RESERVATION_PROJECT = "cloud.google.com/reservation-project"
GPU_DRIVER = "cloud.google.com/gke-gpu-driver-version"
METADATA_SERVER = "iam.gke.io/gke-metadata-server-enabled"
HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
