"""Every Prometheus metric. Labels come from fixed lists, so their number is bounded."""

from prometheus_client import Counter, Gauge, Histogram

REQUEST_SECONDS = Histogram("gresgate_request_seconds", "Time to answer the API server or the scheduler", ["route"])
WAITING_PODS = Gauge("gresgate_waiting_pods", "Pods that wait, by the reason shown on them", ["reason"])
EVICTIONS = Counter("gresgate_evictions", "Pods deleted because their job or their slice was lost", ["reason"])
WITHHELD = Counter("gresgate_withheld_changes", "Changes not made: paused, observing, or held by the brake", ["why"])
RESTARTS = Counter("gresgate_loop_restarts", "Times that a loop died and all started again")
ERRORS = Counter("gresgate_reconcile_errors", "Failed passes, each of which is retried", ["loop"])
SLURM_CALLS = Counter("gresgate_slurm_calls", "Requests to Slurm", ["call"])
SLURM_POLLED = Gauge("gresgate_slurm_polled_timestamp_seconds", "When Slurm last listed its jobs")
LEADER = Gauge("gresgate_leader", "1 on the replica that runs the loops")
CERTIFICATE_EXPIRY = Gauge("gresgate_certificate_expiry_timestamp_seconds", "When the serving certificate expires")
