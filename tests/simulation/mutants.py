"""Each takes one of the design's race rules out of the production code, by rewriting one function's source."""

import inspect
import pkgutil
import sys
import textwrap
from typing import NamedTuple


class Mutant(NamedTuple):
    target: str
    old: str
    new: str
    likely_seed: int  # where the search for a broken promise begins, to save time


MUTANTS = {
    "allocations are written without compare-and-swap": Mutant(
        "gresgate.cluster.ledger:Ledger.swap", '"resourceVersion": str(seen.version), ', "", 27
    ),
    "a Binding holds for any version of the pod": Mutant(
        "gresgate.cluster.pods:_identity", "str(pod.version)", "None", 14
    ),
    "a failed bind rolls back": Mutant(
        "gresgate.extender.binder:Binder.bind",
        "    finally:",
        """    except Exception:
        if record := self._cluster.snapshot.gpu_nodes.get(node):
            await self._cluster.ledger.swap(record, allocations=[a for a in record.spec.allocations if a.pod != ref])
        raise
    finally:""",
        35,
    ),
    "the sweeper trusts its cache": Mutant(
        "gresgate.reconcilers.mig.sweeper:Sweeper._is_dead", "await self._cluster.pods.read(ref)", "cached", 7
    ),
    "the sweeper does not fence an unbound pod": Mutant(
        "gresgate.reconcilers.mig.sweeper:Sweeper._is_dead", "await self._cluster.pods.touch(pod)", "pass", 51
    ),
    "slots are free before the slice is destroyed": Mutant(
        "gresgate.core.scheduling.node_info:NodeInfo.__init__", "*record.status.slices", "", 43
    ),
    "the agent destroys a prepared slice": Mutant(
        "gresgate.agent.carving:Carving._is_unwanted", "holding.prepared or ", "", 2
    ),
    "a GpuNode goes with its pool": Mutant(
        "gresgate.reconcilers.mig.node_records:_is_empty", "return not (", "return True or not (", 1
    ),
    "a bind does not check that the job runs": Mutant(
        "gresgate.extender.binder:Binder._run_of", "job.phase is not Phase.RUNNING", "False", 66
    ),
    "a delete trusts the poll": Mutant(
        "gresgate.reconcilers.slurm.orphans:Orphans._evict",
        "await self._slurm.jobs.read(job_id, user)",
        "self._last_view(pod)",
        39,
    ),
    "a job is known by its id alone": Mutant(
        "gresgate.core.slurm.jobs:Job.belongs_to", "return bool(", "return True or bool(", 16
    ),
    "a job's installation is not checked": Mutant(
        "gresgate.core.slurm.jobs:Job.made_by", "self.tag.installation == installation", "True", 0
    ),
    "the restart count is not checked": Mutant(
        "gresgate.core.slurm.orphans:why_orphaned", "view.restarts != pod.run.restarts", "False", 5
    ),
    "unknown is taken for gone": Mutant("gresgate.slurm.api:look_up", "Unknown(str(error))", "Gone()", 328),
    "a job label is written unconditionally": Mutant(
        "gresgate.reconcilers.slurm.submitter:Submitter.assign",
        "await self._cluster.pods.patch_metadata(pod,",
        "await self._cluster.pods.patch_metadata(replace(pod, version=''),",
        39,
    ),
    "a job is cancelled when its pod starts terminating": Mutant(
        "gresgate.core.slurm.orphans:holds_job_until", "if pod.finished:", "if pod.finished or pod.kill_time:", 1
    ),
}


def mutate(name):
    target, old, new, _ = MUTANTS[name]
    function = pkgutil.resolve_name(target)
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{target} no longer has {old!r}"
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), scope)
    function.__code__ = scope[function.__name__].__code__
