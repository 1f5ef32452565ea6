"""What to do about each reason. `gresgate explain` prints it, and the reference lists it."""

import shlex

from gresgate.core.reasons import Reason
from gresgate.core.slurm.job_spec import JobSpec

_WAIT = "Nothing: it goes on by itself."
_OWNER = "Its owner makes a new pod. A bare pod must be created again."

ADVICE = {
    Reason.ADMITTED: _WAIT,
    Reason.OTHER_GATE: "Ask whatever owns that gate, such as Kueue. gresgate does nothing until it is lifted.",
    Reason.NO_SLICE_FREE: "Wait, end a pod that you no longer need, or ask for a profile that is free.",
    Reason.NO_CARVING_NODE: "Loosen the pod's selectors, or have an admin select nodes with a GpuPool.",
    Reason.NODES_UNAVAILABLE: "An admin finds the cause and its fix with `kubectl get gpunodes`.",
    Reason.PROFILE_NOT_OFFERED: "Ask for one of the profiles that are offered.",
    Reason.PROFILE_NOT_LISTED: "An admin adds the profile to the chart value `mig.profiles`.",
    Reason.NEVER_FITS: "Ask for less, or spread the work over several pods.",
    Reason.CLAIM_REFUSED: "Raise the quota on ResourceClaims, or mend the policy that the message names.",
    Reason.VOLUME_NOT_READY: "Create the PersistentVolumeClaim, or see why it is unbound with `kubectl describe pvc`.",
    Reason.NO_NODE_FITS: "Wait for the pods in its way to leave, or loosen what the message names.",
    Reason.NO_GPU_FREE: "Wait, end a pod that you no longer need, or ask for fewer GPUs.",
    Reason.NAMESPACE_AT_CAP: "End another pod of the namespace, or have an admin raise the pool's cap.",
    Reason.MAKING_ROOM: "Wait: the pods that the message names have their grace period.",
    Reason.SLURM_PENDING: "Wait for what the message names. A shorter time limit may let it start sooner.",
    Reason.SLURM_UNREACHABLE: "An admin runs `gresgate doctor`. Nothing is admitted or deleted meanwhile.",
    Reason.SLURM_REFUSED: "Correct the Slurm annotations or the resources. It is tried again, less and less often.",
    Reason.NO_SLURM_NODE: "Loosen the pod's selectors, or have an admin check the node names with `gresgate doctor`.",
    Reason.JOB_LABEL_REFUSED: "An admin exempts gresgate's service account from the policy that the message names.",
    Reason.NO_SLURM_JOB: "Wait for a GPU outside Slurm, or create the pod in a namespace that is a Slurm tenant.",
    Reason.INVALID_JOB: "Correct the annotation that the message names, on the pod or on its owner.",
    Reason.GANG_INCOMPLETE: "Mend the cause that the message names. If there is none, its owner's events say why.",
    Reason.GRANTED_NODE_UNFIT: "Wait: if the node does not clear, the job is given back and submitted away from it.",
    Reason.JOB_GIVEN_BACK: _WAIT,
    Reason.LOAN_PENDING: "Wait: the loan is a job in Slurm's queue, which `squeue --name=gresgate-loan` shows.",
    Reason.LOANS_AT_LIMIT: "Wait for slices to be freed, or have an admin raise `slurm.loans.maxGpus`.",
    Reason.LOAN_FAILED: "It is tried again. An admin checks `slurm.loans` and the node with `gresgate doctor`.",
    Reason.NO_LOAN_POSSIBLE: "Mend what the message names. `gresgate status` shows why a node lends no GPU.",
    Reason.POOL_PROVISIONING: "Wait: a cloud takes minutes to create nodes.",
    Reason.POOL_NOT_ALLOWED: "Select what the GpuPool allows, or have an admin allow more.",
    Reason.POOL_AT_LIMIT: "Wait for another workload's pool to go, or have an admin raise the cap.",
    Reason.POOL_PAUSED: "An admin unsets `spec.provision.paused` on the GpuPool.",
    Reason.POOL_FAILED: "Wait for the retry, or select another accelerator. An admin can add machines or quota.",
    Reason.POOL_DRIFTED: "End the pods that still run on the old pool. It is replaced once it is idle.",
    Reason.POOL_DELETING: _WAIT,
    Reason.POOL_READY: _WAIT,
    Reason.POOL_UNNEEDED: "To keep the pool, annotate its NodePoolClaim with `gresgate.io/protect=true`.",
    Reason.POOL_KEPT: _WAIT,
    Reason.POOL_FOUND: "It is collected unless a pod uses it, or its NodePoolClaim is protected.",
    Reason.POOL_DELETED: _WAIT,
    Reason.JOB_SUBMITTED: _WAIT,
    Reason.TIME_LIMIT_NEAR: "Save your work, or have a Slurm admin extend the job.",
    Reason.TIME_LIMIT_CHANGED: "Nothing.",
    Reason.TIME_LIMIT_REFUSED: "The job keeps the limit that it had. Correct `timelimit`, or ask a Slurm admin.",
    Reason.REPLACEMENT_DELAYED: "Make the other replicas ready, or loosen the disruption budget, before the limit.",
    Reason.SLICE_DELAYED: "The agent keeps trying. An admin finds more with `kubectl describe gpunode`.",
    Reason.DELETION_HELD: "An admin confirms the deletions, or runs `gresgate resume`.",
    Reason.EDIT_REFUSED: "An admin corrects the tenants or the token. The last good ones stay meanwhile.",
    Reason.GPU_CORDONED: "An admin runs `gresgate gpu drain`, and then resets or replaces the GPU.",
    Reason.JOB_ENDED: _OWNER,
    Reason.JOB_VANISHED: _OWNER,
    Reason.JOB_LABEL_LOST: _OWNER,
    Reason.GANG_TIMED_OUT: _OWNER,
    Reason.SLICE_LOST: _OWNER,
    Reason.LOAN_ENDED: _OWNER,
    Reason.PREEMPTED: _OWNER,
    Reason.MOVED: "Nothing: its owner makes a new pod, for which there is room.",
    Reason.REPLACED: "Nothing: its owner makes a new pod, whose time limit starts afresh.",
    Reason.TIME_LIMIT_REACHED: _OWNER,
    Reason.NOT_SEEN: "If this lasts, no replica of gresgate leads. An admin runs `gresgate doctor`.",
    Reason.NOT_MANAGED: "Label the namespace `gresgate.io/managed=true`, and create the pod again.",
    Reason.UNSCHEDULABLE: "Mend what the scheduler names: CPU, memory, affinity, taints or volumes.",
    Reason.STARTING: "If this lasts, `kubectl describe pod` shows what the kubelet waits for.",
    Reason.RUNNING: "Nothing.",
    Reason.FINISHED: "Nothing.",
    Reason.TERMINATING: "Nothing: what it holds comes back once it has stopped.",
    Reason.REFUSED: "Correct the manifest.",
    Reason.MISSPELT: "Correct the name of the resource.",
    Reason.NOT_CREATED: "Mend what the message names, or wait for quota. The controller tries again by itself.",
    Reason.DELETED: "Ask whoever ended it. Its owner, if it has one, makes a new pod.",
    Reason.IN_SERVICE: "Nothing. `gresgate drain` empties it for maintenance.",
    Reason.OUT_OF_SERVICE: "An admin mends what the message names, or uncordons it.",
}


def missing_association(spec: JobSpec) -> str:
    command = shlex.join(["sacctmgr", "add", "user", spec.user, f"account={spec.settings.account or 'ACCOUNT'}"])
    return f"If the user and the account are spelt right, a Slurm admin runs: {command}"


def missing_qos(spec: JobSpec) -> str:
    command = shlex.join(["sacctmgr", "modify", "user", spec.user, "set", f"qos+={spec.settings.qos or 'QOS'}"])
    return f"If the QOS is spelt right, a Slurm admin runs: {command}"


def unknown_user(user: str) -> str:
    return (
        f"Slurm does not know user {user!r}; an admin corrects this namespace's `user` or `users` under slurm.tenants"
    )
