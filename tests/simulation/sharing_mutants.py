"""Mutants that a storm over shared nodes catches: the rules of the fence, of loans and of Slurm's indices."""

from tests.simulation.mutants import Mutant

_LOANS = "gresgate.core.slurm.loans"
_FENCES = "gresgate.agent.fences"

MUTANTS = {
    "a bind does not wait for the fence": Mutant(
        "gresgate.extender.binder:Binder._try",
        "first.is_whole and first.job",
        "False",
        "whole_pod kill_agent",
    ),
    "a loan is opened before its fence is up": Mutant(
        f"{_LOANS}:advanced",
        " and loan.attempt in record.status.fenced",
        "",
        "slice_pod kill_agent",
    ),
    "a loan is opened on the word of the poll": Mutant(
        "gresgate.reconcilers.slurm.loans:Loans._next",
        "job = await",
        "job = seen if seen and loan.state == 'Granted' else await",
        "slice_pod end_pod snatches",
    ),
    "MIG goes on before the loan is open": Mutant(
        "gresgate.agent.sharing:_is_to_be_carved",
        "loan.state is LoanState.OPEN",
        "loan.state is not LoanState.RETURNING",
        "slice_pod",
    ),
    "a whole GPU outlasts a reboot": Mutant(
        "gresgate.agent.sharing:refusal",
        "allocation.boot_id != terms.boot_id",
        "False",
        "whole_pod whole_pod reboot device_order",
        also=((f"{_FENCES}:due", " and allocation.boot_id == boot_id", ""),),
    ),
    "a loan outlasts a reboot": Mutant(f"{_FENCES}:due", " and loan.boot_id == boot_id", "", "slice_pod reboot"),
    "a fence comes down with MIG on": Mutant(
        f"{_FENCES}:must_stay", "fence.lent and", "False and", "slice_pod end_pod end_job jam_gpu ambushes"
    ),
    "a fence comes down under a prepared pod": Mutant(
        f"{_FENCES}:must_stay", "holding.gpu == fence.gpu", "False", "whole_pod end_pod"
    ),
    "a loan is cancelled before its fence is down": Mutant(
        f"{_LOANS}:is_handed_back", "is_fenced or ", "", "slice_pod end_pod end_pod kill_agent jam_gpu"
    ),
    "a loan with slices is given back": Mutant(
        "gresgate.core.scheduling.loans:_is_idle",
        "a.gpu == loan.gpu",
        "False",
        "slice_pod",
        also=((f"{_LOANS}:advanced", " and not has_slices(loan, record)", ""),),
    ),
    "loans are written without compare-and-swap": Mutant(
        "gresgate.reconcilers.slurm.loans:Loans._reconcile",
        "swap(record,",
        "swap(type('Seen', (), {'key': name, 'version': ''}),",
        "slice_pod end_job two_leaders slow:Open",
    ),
    "a pod's loan is taken for a leak": Mutant(
        "gresgate.reconcilers.slurm.leaks:Leaks._tag_if_ours", "job.tag.is_loan", "False", "slice_pod stalls"
    ),
    "a doubtful order is guessed": Mutant(
        "gresgate.core.mig.gpu_order:gpu_map", "by_bus != by_file", "False", "whole_pod doubt device_order"
    ),
    "Slurm's indices are taken for NVML's": Mutant(
        "gresgate.core.mig.gpu_order:gpu_map", 'slurm.order == "DeviceFile"', "False", "whole_pod device_order"
    ),
    "a bind does not check the job's indices": Mutant(
        "gresgate.extender.binder:Binder._run_of",
        "pod.grant != job.grant_on(granted)",
        "False",
        "whole_pod end_pod snatches",
    ),
    "an earlier job's allocation serves the next": Mutant(
        "gresgate.core.scheduling.node_info:NodeInfo._still_serve",
        "gpus != self.granted_gpus(pod)",
        "False",
        "whole_pod end_pod snatches",
    ),
    "a node lends without proof of its Epilog": Mutant(
        f"{_LOANS}:has_fence", "return slurm", "return True or slurm", "slice_pod no_epilog"
    ),
    "an earlier slurmd's Epilog is proof": Mutant(
        "gresgate.agent.epilog:EpilogProof.ran_since", "st_mtime >= started", "st_mtime", "slice_pod no_epilog"
    ),
    "a pod goes on a loan that ends before its job": Mutant(
        "gresgate.core.mig.gpu_node:Loan.outlasts", "not self.end_time", "True", "slice_pod time_limits"
    ),
    "a pod is stopped long before its time limit": Mutant(
        "gresgate.core.scheduling.time_limits:limit_of_job",
        "seconds, longest)",
        "seconds, longest + 5)",
        "whole_pod time_limits",
    ),
    "maxGpus is not kept": Mutant(
        "gresgate.core.scheduling.loans:_Borrowing._borrow_more",
        "settings.max_gpus is not None",
        "False",
        "slice_pod max_gpus",
    ),
    "a loan is asked for before all are known": Mutant(
        "gresgate.reconcilers.slurm.loan_jobs:LoanJobs.may_submit",
        "return self._now()",
        "return True or self._now()",
        "slice_pod crashes losses max_gpus",
    ),
    "a pod outlives its loan": Mutant(
        f"{_LOANS}:why_loan_is_lost", "loan.ended and", "False and", "slice_pod slice_pod end_job"
    ),
    "a loan's restart count is not checked": Mutant(
        f"{_LOANS}:why_ended", "job.restarts != loan.restarts", "False", "slice_pod end_pod end_pod snatches"
    ),
    "a loan is known by its id alone": Mutant(
        f"{_LOANS}:why_ended", " and job.tag and job.tag.owner.uid == loan.uid", "", "slice_pod wipe", is_rare=True
    ),
    "a GpuNode goes with its loans": Mutant(
        "gresgate.reconcilers.mig.node_records:_is_empty",
        "record.spec.loans or reported",
        "False",
        "slice_pod end_pod drop_gpu_pool ambushes",
    ),
    "a loan that is going back takes slices": Mutant(
        "gresgate.core.mig.gpu_node:GpuNode.open_loans",
        "loan.state is LoanState.OPEN and ",
        "",
        "slice_pod preempt preempt jam_gpu max_gpus",
    ),
    "an idle loan is kept": Mutant(
        "gresgate.core.scheduling.loans:_is_idle", "return not", "return False and not", "slice_pod end_pod end_pod"
    ),
    "a GPU that needs a reset is switched": Mutant(
        "gresgate.agent.sharing:wanted_mode", "not card.switches_freely", "False", "outside_pod resets"
    ),
    "a GPU with slices is handed out whole": Mutant(
        "gresgate.core.scheduling.node_info:NodeInfo.free_whole",
        "(*spec.allocations, *self.record.status.slices, *assumed)",
        "(*spec.allocations, *self.record.status.slices, *assumed) if place.is_whole",
        "outside_pod",
    ),
}
