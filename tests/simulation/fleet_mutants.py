"""Mutants that a storm over carved nodes, Slurm's nodes and cloud pools catches."""

from tests.simulation.mutants import Mutant

MUTANTS = {
    "allocations are written without compare-and-swap": Mutant(
        "gresgate.cluster.ledger:Ledger.swap",
        '"resourceVersion": str(seen.version), ',
        "",
        "slice_pod slice_pod end_pod lags stalls two_leaders",
    ),
    "a Binding holds for any version of the pod": Mutant(
        "gresgate.cluster.pods:_identity", "str(pod.version)", "None", "slice_pod job_pod end_pod end_job stalls"
    ),
    "a failed bind rolls back": Mutant(
        "gresgate.extender.binder:Binder.bind",
        "    finally:",
        """    except Exception:
        if record := self._cluster.snapshot.gpu_nodes.get(node):
            await self._cluster.ledger.swap(record, allocations=[a for a in record.spec.allocations if a.pod != ref])
        raise
    finally:""",
        "slice_pod slice_pod end_pod losses",
    ),
    "the sweeper trusts its cache": Mutant(
        "gresgate.reconcilers.mig.sweeper:Sweeper._is_dead",
        "await self._cluster.pods.read(ref)",
        "cached",
        "slice_pod slice_pod end_pod lags two_leaders",
    ),
    "the sweeper does not fence an unbound pod": Mutant(
        "gresgate.reconcilers.mig.sweeper:Sweeper._is_dead",
        "await self._cluster.pods.touch(pod)",
        "pass",
        "slice_pod slice_pod end_pod stalls two_leaders",
    ),
    "slots are free before the slice is destroyed": Mutant(
        "gresgate.core.scheduling.node_info:NodeInfo.__init__",
        "*record.status.slices",
        "",
        "slice_pod slice_pod end_pod kill_agent",
    ),
    "the agent destroys a prepared slice": Mutant(
        "gresgate.agent.carving:Carving._is_needed", "holding.prepared or ", "", "slice_pod slice_pod end_pod"
    ),
    "a GpuNode goes with its pool": Mutant(
        "gresgate.reconcilers.mig.node_records:_is_empty",
        "return not (",
        "return True or not (",
        "slice_pod drop_gpu_pool",
        also=(("gresgate.reconcilers.mig.node_records:_has_mig_on", "and node.ready", "and False"),),
    ),
    "a bind does not check that the job runs": Mutant(
        "gresgate.extender.binder:Binder._run_of",
        "job.phase is not Phase.RUNNING",
        "False",
        "job_pod job_pod requeue end_job lags",
    ),
    "a delete trusts the poll": Mutant(
        "gresgate.reconcilers.slurm.orphans:Orphans._evict",
        "await self._slurm.jobs.read(job_id, user)",
        "self._last_view(pod)",
        "job_pod job_pod requeue outage wipe two_leaders",
    ),
    "a job is known by its id alone": Mutant(
        "gresgate.core.slurm.jobs:Job.belongs_to", "return bool(", "return True or bool(", "job_pod wipe"
    ),
    "a job's installation is not checked": Mutant(
        "gresgate.core.slurm.jobs:Job.made_by", "self.tag.installation == installation", "True", "job_pod sbatch"
    ),
    "the restart count is not checked": Mutant(
        "gresgate.core.slurm.orphans:why_orphaned", "view.restarts != pod.run.restarts", "False", "job_pod requeue"
    ),
    "unknown is taken for gone": Mutant(
        "gresgate.slurm.api:look_up", "Unknown(str(error))", "Gone()", "job_pod outage"
    ),
    "a job label is written unconditionally": Mutant(
        "gresgate.reconcilers.slurm.submitter:Submitter.assign",
        "await self._cluster.pods.patch_metadata(pod,",
        "await self._cluster.pods.patch_metadata(msgspec.structs.replace(pod, version=''),",
        "job_pod end_pod two_leaders slow:slurm-ticket",
    ),
    "a job is cancelled when its pod starts terminating": Mutant(
        "gresgate.core.slurm.orphans:holds_job_until",
        "if pod.finished:",
        "if pod.finished or pod.kill_time:",
        "job_pod job_pod end_pod",
    ),
    "Slurm is polled too seldom": Mutant(
        "gresgate.cluster.job_cache:JobCache.run",
        "now() + self._poll_seconds",
        "now() + 10 * self._poll_seconds",
        "job_pod",
        "does not go in time",
    ),
    "a pod that the scheduler refuses keeps its room": Mutant(
        "gresgate.core.scheduling.unschedulable:review_unschedulable",
        "queue.unschedulable_since.items()",
        "()",
        "slice_pod slice_pod end_pod widgets",
        "does not start in time",
    ),
    "a GpuPool buys nodes for any namespace": Mutant(
        "gresgate.core.scheduling.shared_pools:_Sizing._ask_for_a_node",
        "    refusal = None\n",
        "    refusal, pod = None, replace(pod, ref=replace(pod.ref, namespace='burst'))\n",
        "slice_pod",
        "buys more nodes",
    ),
    "a bought node serves any namespace": Mutant(
        "gresgate.core.scheduling.prefilter:context_of",
        "namespace not in p.spec.provision.namespaces",
        "False",
        "slice_pod buyers_pod",
        "bought for others",
    ),
}
