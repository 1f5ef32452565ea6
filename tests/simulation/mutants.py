"""Each takes one of the design's race rules out of the production code, by rewriting one function's source."""

import inspect
import pkgutil
import sys
import textwrap

MUTANTS = {
    "allocations are written without compare-and-swap": (
        "gresgate.cluster.ledger:Ledger.swap",
        '"resourceVersion": str(seen.version), ',
        "",
    ),
    "a Binding holds for any version of the pod": ("gresgate.cluster.pods:_identity", "str(pod.version)", "None"),
    "a failed bind rolls back": (
        "gresgate.extender.binder:Binder.bind",
        "    finally:",
        """    except Exception:
        if record := self._cluster.snapshot.gpu_nodes.get(node):
            await self._cluster.ledger.swap(record, allocations=[a for a in record.spec.allocations if a.pod != ref])
        raise
    finally:""",
    ),
    "the sweeper trusts its cache": (
        "gresgate.reconcilers.mig.sweeper:Sweeper._is_dead",
        "await self._cluster.pods.read(ref)",
        "cached",
    ),
    "the sweeper does not fence an unbound pod": (
        "gresgate.reconcilers.mig.sweeper:Sweeper._is_dead",
        "await self._cluster.pods.touch(pod)",
        "pass",
    ),
    "slots are free before the slice is destroyed": ("gresgate.core.room:Room.__init__", "*record.status.slices", ""),
    "the agent destroys a prepared slice": ("gresgate.agent.carving:Carving._is_unwanted", "holding.prepared or ", ""),
    "a GpuNode goes with its pool": (
        "gresgate.reconcilers.mig.node_records:_is_empty",
        "return not (",
        "return True or not (",
    ),
    "a bind does not check that the job runs": (
        "gresgate.extender.binder:Binder._run_of",
        "job.phase is not Phase.RUNNING",
        "False",
    ),
    "a delete trusts the poll": (
        "gresgate.reconcilers.jobs.orphans:Orphans._evict",
        "await self._slurm.board.read(job_id, user)",
        "self._last_view(pod)",
    ),
    "a job is known by its id alone": ("gresgate.core.jobs:Job.belongs_to", "return bool(", "return True or bool("),
    "a job's installation is not checked": (
        "gresgate.core.jobs:Job.made_by",
        "self.tag.installation == installation",
        "True",
    ),
    "the restart count is not checked": (
        "gresgate.core.orphans:why_orphaned",
        "view.restarts != pod.run.restarts",
        "False",
    ),
    "unknown is taken for gone": ("gresgate.slurm.api:look_up", "Unknown(str(error))", "Gone()"),
    "a job label is written unconditionally": (
        "gresgate.reconcilers.jobs.submitter:Submitter.seat",
        "await self._cluster.pods.mark(pod,",
        "await self._cluster.pods.mark(replace(pod, version=''),",
    ),
    "a job is cancelled when its pod starts terminating": (
        "gresgate.core.orphans:holds_job_until",
        "if pod.finished:",
        "if pod.finished or pod.kill_time:",
    ),
}


def mutate(name):
    target, old, new = MUTANTS[name]
    function = pkgutil.resolve_name(target)
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{target} no longer has {old!r}"
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), scope)
    function.__code__ = scope[function.__name__].__code__
