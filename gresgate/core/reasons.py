"""The one list of reasons that conditions, events and metrics use, and the verdict that carries one."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    ADMITTED = "Admitted"

    OTHER_GATE = "WaitingForOtherGate"
    NO_SLICE_FREE = "NoSliceFree"
    NO_CARVING_NODE = "NoCarvingNode"
    NODES_UNAVAILABLE = "NodesUnavailable"
    PROFILE_NOT_OFFERED = "ProfileNotOffered"
    PROFILE_NOT_LISTED = "ProfileNotListed"
    NEVER_FITS = "NeverFits"
    CLAIM_REFUSED = "ClaimRefused"
    VOLUME_NOT_READY = "VolumeNotReady"
    NO_NODE_FITS = "NoNodeFits"
    UNSCHEDULABLE = "Unschedulable"
    NO_GPU_FREE = "NoGpuFree"
    NAMESPACE_AT_CAP = "NamespaceAtCap"
    MAKING_ROOM = "MakingRoom"

    SLURM_PENDING = "SlurmPending"
    SLURM_UNREACHABLE = "SlurmUnreachable"
    SLURM_REFUSED = "SlurmRefused"
    NO_SLURM_NODE = "NoSlurmNode"
    NO_SLURM_JOB = "NoSlurmJob"
    JOB_LABEL_REFUSED = "JobLabelRefused"
    INVALID_JOB = "InvalidJob"
    GANG_INCOMPLETE = "GangIncomplete"
    GRANTED_NODE_UNFIT = "GrantedNodeUnfit"
    JOB_GIVEN_BACK = "JobGivenBack"

    LOAN_PENDING = "LoanPending"
    LOANS_AT_LIMIT = "LoansAtLimit"
    LOAN_FAILED = "LoanFailed"
    NO_LOAN_POSSIBLE = "NoLoanPossible"

    POOL_PROVISIONING = "PoolProvisioning"
    POOL_NOT_ALLOWED = "PoolNotAllowed"
    POOL_AT_LIMIT = "PoolAtLimit"
    POOL_PAUSED = "PoolPaused"
    POOL_FAILED = "PoolFailed"
    POOL_DRIFTED = "PoolDrifted"
    POOL_DELETING = "PoolDeleting"

    POOL_READY = "PoolReady"
    POOL_UNNEEDED = "PoolUnneeded"
    POOL_KEPT = "PoolKept"
    POOL_FOUND = "PoolFound"
    POOL_DELETED = "PoolDeleted"

    JOB_SUBMITTED = "JobSubmitted"
    TIME_LIMIT_NEAR = "TimeLimitNear"
    TIME_LIMIT_CHANGED = "TimeLimitChanged"
    TIME_LIMIT_REFUSED = "TimeLimitRefused"
    REPLACEMENT_DELAYED = "ReplacementDelayed"
    SLICE_DELAYED = "SliceDelayed"
    DELETION_HELD = "DeletionHeld"
    EDIT_REFUSED = "EditRefused"
    GPU_CORDONED = "GpuCordoned"

    JOB_ENDED = "JobEnded"
    JOB_VANISHED = "JobVanished"
    JOB_LABEL_LOST = "JobLabelLost"
    GANG_TIMED_OUT = "GangTimedOut"
    SLICE_LOST = "SliceLost"
    LOAN_ENDED = "LoanEnded"
    PREEMPTED = "Preempted"
    MOVED = "Moved"
    REPLACED = "Replaced"
    TIME_LIMIT_REACHED = "TimeLimitReached"

    # Only in explanations.
    NOT_SEEN = "NotSeenYet"
    NOT_MANAGED = "NotManaged"
    STARTING = "Starting"
    RUNNING = "Running"
    FINISHED = "Finished"
    TERMINATING = "Terminating"
    REFUSED = "Refused"
    MISSPELT = "Misspelt"
    NOT_CREATED = "NotCreated"
    DELETED = "Deleted"
    IN_SERVICE = "InService"
    OUT_OF_SERVICE = "OutOfService"


class Verdict(NamedTuple):
    reason: Reason
    message: str

    @property
    def admits(self) -> bool:
        return self.reason is Reason.ADMITTED
