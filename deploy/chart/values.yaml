# Names this installation in Slurm and in the cloud. It must be unique among those that share either, and must never change.
installation: ""

# Decide and log, but change nothing.
observeOnly: false

# The image built from the Dockerfile, with its tag.
image: ""
imagePullSecrets: []
replicas: 2
resources:
  requests: {cpu: 200m, memory: 256Mi}
  limits: {memory: 2Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []

networkPolicy:
  enabled: true
  # Who may reach the webhook's port and the metrics, as NetworkPolicy peers. Empty means anyone.
  webhookFrom: []
  metricsFrom: []

scheduler:
  # A stock kube-scheduler image of your cluster's minor version, with its tag.
  image: ""
  qps: 200
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 8Gi}

webhook:
  # Only for a service that runs outside the cluster: where the API server reaches /mutate.
  url: ""
  # A Secret that something else keeps, such as cert-manager, with tls.crt, tls.key and ca.crt.
  secret: ""
  # For gresgate's own certificates: authoritySeconds, certificateSeconds and overlapSeconds.
  rotation: {}
  # Pods that name one of these are taken over. Pods that name any other scheduler are refused.
  replaceableSchedulers: [default-scheduler, "*-user-scheduler"]

mig:
  # The scheduler must be told each resource name to ignore. Which ones a GPU offers is discovered.
  profiles: [
    1g.5gb, 1g.5gb.me, 1g.6gb, 1g.6gb.me, 1g.10gb, 1g.10gb.me, 1g.12gb, 1g.12gb.me, 1g.18gb, 1g.18gb.me, 1g.20gb,
    1g.23gb, 1g.23gb.me, 1g.24gb, 1g.24gb-me, 1g.24gb.gfx, 1g.24gb.me, 1g.24gb.me.all, 1g.34gb, 1g.34gb.me, 1g.35gb,
    1g.35gb.me, 1g.36gb, 1g.45gb, 1g.47gb, 1g.67gb, 1g.70gb,
    2g.10gb, 2g.12gb, 2g.12gb.me, 2g.20gb, 2g.24gb, 2g.35gb, 2g.36gb, 2g.45gb, 2g.47gb, 2g.48gb, 2g.48gb-me,
    2g.48gb.gfx, 2g.48gb.me.all, 2g.67gb, 2g.70gb,
    3g.20gb, 3g.40gb, 3g.47gb, 3g.48gb, 3g.71gb, 3g.72gb, 3g.90gb, 3g.93gb, 3g.95gb, 3g.135gb, 3g.139gb,
    4g.20gb, 4g.24gb, 4g.40gb, 4g.47gb, 4g.48gb, 4g.71gb, 4g.72gb, 4g.90gb, 4g.93gb, 4g.95gb, 4g.96gb, 4g.96gb.gfx,
    4g.135gb, 4g.139gb,
    7g.40gb, 7g.80gb, 7g.94gb, 7g.96gb, 7g.141gb, 7g.144gb, 7g.180gb, 7g.186gb, 7g.189gb, 7g.269gb, 7g.278gb,
    # What some drivers call the large profiles of 80 GB GPUs.
    3g.39gb, 4g.39gb, 7g.79gb,
  ]
  # After this wait, the first blocked pod reserves the GPU that is closest to fitting it.
  reserveAfterSeconds: 120
  # A released pod that the scheduler cannot place keeps its room for this long.
  unschedulableSeconds: 30

# The `slurm` section of the configuration (docs/configuration.md). Leave it empty to run without Slurm.
# An upgrade that changes only its tenants restarts nothing.
slurm: {}
  # url: https://slurm.example:6820
  # tokenFile: /etc/gresgate-slurm/token
  # tenants:
  #   # With wholeGpus: Agent, pods get the very GPUs that Slurm granted, and so share nodes with sbatch jobs.
  #   research: {user: alice, wholeGpus: Agent}
  # # The jobs that borrow single GPUs from Slurm, for GpuPools with `mig: OnDemand` (docs/sharing.md).
  # loans: {user: k8s-loans, idleSeconds: 60, maxGpus: 8}
# A Secret that is mounted at /etc/gresgate-slurm, for slurm.tokenFile, slurm.keyFile and slurm.caFile.
# gresgate also watches it, so that a renewed token applies at once.
slurmSecret: ""
# A Secret that is mounted at /etc/gresgate-pools, for pools.clusterApi.kubeconfig.
poolsSecret: ""

# Namespaces outside Slurm whose nvidia.com/gpu pods get their GPUs from the agent, on GpuPools with `mig: OnDemand` or
# `wholeGpus: Agent`. A Slurm tenant has its own key, wholeGpus.
wholeGpuNamespaces: []

# The Prometheus that scrapes gresgate, from which `gresgate usage` and the page read the use of pods outside Slurm.
prometheusUrl: ""

# The `pools` section of the configuration: the providers that GpuPools may name, and their timing.
pools: {}
# For the service account, such as the one that binds it to a Google identity.
serviceAccountAnnotations: {}

uninstall:
  # `helm uninstall` first ends the pods that depend on gresgate. With false, it refuses while there are any.
  endPods: true

rbac:
  # The kinds of owner that gresgate reads, for job settings, gang sizes and the end of a pool's workload.
  # In a tenant with `users`, the webhook also records who made each of these.
  # The chart adds the kinds of MPI, Ray, Trainer and Kubernetes' gang API, unless their group is given here as [].
  owners:
    apps: [deployments, replicasets, statefulsets]
    batch: [cronjobs, jobs]
    jobset.x-k8s.io: [jobsets]
    kubeflow.org: [pytorchjobs]
    leaderworkerset.x-k8s.io: [leaderworkersets]
    scheduling.x-k8s.io: [podgroups]

# Further kinds of workload whose pods form a gang or share a pool (docs/workloads.md). gresgate may read these too.
workloadKinds: {}
  # tfjobs.kubeflow.org: {kind: TFJob, roles: spec.tfReplicaSpecs}

agent:
  enabled: true
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - operator: Exists
  # NVIDIA's runtime gives the agent the driver's libraries. Empty means the node's default runtime.
  runtimeClassName: nvidia
  kubeletDir: /var/lib/kubelet
  containerdConfig: /etc/containerd/config.toml
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
