"""Every Prometheus metric. Labels come from fixed lists or are capped, so their number is bounded."""

from prometheus_client import Counter, Gauge, Histogram

_FAST = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_WAITS = (1, 2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86400)

REQUEST_SECONDS = Histogram(
    "gresgate_request_seconds", "Time to answer the API server or the scheduler", ["route"], buckets=_FAST
)
GATE_SECONDS = Histogram(
    "gresgate_gate_seconds", "Time from a pod's creation until its gate is removed", buckets=_WAITS
)
WAITING_PODS = Gauge("gresgate_waiting_pods", "Pods that wait, by reason and largest profile", ["reason", "profile"])
OLDEST_WAIT = Gauge("gresgate_oldest_wait_seconds", "The age of the oldest pod that waits", ["reason"])
JOBLESS_PODS = Gauge(
    "gresgate_pod_without_job",
    "1 for each GPU pod that is on one of Slurm's nodes without a job",
    ["pod_namespace", "pod_name", "node"],
)
FRAGMENTATION = Gauge("gresgate_fragmentation_ratio", "The share of free slots that lie on GPUs in partial use")
CLOSED_NODES = Gauge("gresgate_closed_nodes", "Nodes whose GPUs the agent hands out, and that can take no pod")
WHOLE_GPUS = Gauge("gresgate_whole_gpus", "GPUs that the agents have given whole to pods")
LOANS = Gauge("gresgate_loans", "GPUs that are borrowed from Slurm, by the loan's state", ["state"])
LOANS_DUE = Gauge(
    "gresgate_loan_due_back", "1 for each borrowed GPU that Slurm should have again", ["node", "slurm_job"]
)
CORDONED_GPUS = Gauge("gresgate_cordoned_gpu", "1 for each cordoned GPU", ["node", "gpu", "cause"])
USAGE = Gauge(
    "gresgate_usage",
    "The GPUs and compute slices that pods have, and the pods that wait",
    ["measure", "pod_namespace", "pool", "profile", "job_in_slurm"],
)
USAGE_IS_CURRENT = Gauge(
    "gresgate_usage_is_current", "1 once gresgate_usage is exported, and absent before", ["source"]
)
PAUSED = Gauge("gresgate_paused", "1 while an admin has paused deletions")
CLOUD_POOLS = Gauge("gresgate_cloud_pools", "NodePoolClaims, by phase", ["phase"])
EVICTIONS = Counter(
    "gresgate_evictions", "Pods deleted because their job, their slice or their loan was lost", ["reason"]
)
POOL_DELETIONS = Counter("gresgate_pool_deletions", "Cloud pools whose deletion was accepted")
WITHHELD = Counter("gresgate_withheld_changes", "Changes not made: paused, observing, or held by the brake", ["why"])
BRAKED_PODS = Gauge("gresgate_braked_pods", "Pods whose deletion waits for an admin to confirm it")
RESTARTS = Counter("gresgate_loop_restarts", "Times that a loop died and all started again")
ERRORS = Counter("gresgate_reconcile_errors", "Failed passes, each of which is retried", ["loop"])
SLURM_CALLS = Counter("gresgate_slurm_calls", "Requests to Slurm", ["call"])
SLURM_POLLED = Gauge("gresgate_slurm_polled_timestamp_seconds", "When Slurm last listed its jobs")
SLURM_AGE = Gauge("gresgate_slurm_state_age_seconds", "The age of the leader's list of jobs; 0 on other replicas")
LONGEST_STALL = Gauge("gresgate_longest_stall_seconds", "The longest that the event loop has been late")
TASKS = Gauge("gresgate_tasks", "The tasks of the event loop")
LONGEST_CYCLE = Gauge("gresgate_longest_cycle_seconds", "The longest that one scheduling cycle has taken")
LEADER = Gauge("gresgate_leader", "1 on the replica that runs the loops")
CERTIFICATE_EXPIRY = Gauge("gresgate_certificate_expiry_timestamp_seconds", "When the serving certificate expires")
TOKEN_EXPIRY = Gauge("gresgate_token_expiry_timestamp_seconds", "When the Slurm token from the chart's Secret expires")
EDIT_REFUSED = Gauge("gresgate_edit_refused", "1 while the latest edit of the tenants or the token is bad", ["part"])
