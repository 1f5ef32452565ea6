"""Checks of slurm.conf."""

import re
from collections.abc import Collection, Iterator, Mapping

from gresgate.commands.doctor.findings import Finding
from gresgate.commands.doctor.slurm_setup import MANUAL
from gresgate.commands.terminal import some
from gresgate.config import SlurmSettings

EPILOG_SECONDS = 120  # how long deploy/slurm/gresgate-epilog waits, unless it is told otherwise
UNREAD = "slurmrestd serves slurm.conf only from Slurm 26.05 on, and no scontrol here answers for this cluster"


def tuning(configuration: Mapping[str, str], settings: SlurmSettings) -> Iterator[Finding]:
    kill_wait, assumed = re.match(r"\d+", configuration.get("KillWait", "")), settings.kill_wait_seconds
    if kill_wait is None:
        fix = (
            f"Run this where scontrol works, or compare slurm.conf with {MANUAL}. KillWait must be at least {assumed}."
        )
        yield Finding("slurm-tuning", "skipped", UNREAD, fix)
        return
    if int(kill_wait[0]) < assumed:
        message = (
            f"KillWait is {kill_wait[0]} s and gresgate assumes {assumed} s, so a successor may overlap with a pod"
        )
        yield Finding("slurm-kill-wait", "failure", message, f"Set slurm.killWaitSeconds to {kill_wait[0]}.")
    else:
        yield Finding("slurm-kill-wait", "ok", f"{kill_wait[0]} s")
    if "batch_sched_delay=0" in configuration.get("SchedulerParameters", "").split(","):
        yield Finding("slurm-delay", "ok", "Jobs are scheduled as they arrive")
    else:
        fix = "Add batch_sched_delay=0 to SchedulerParameters."
        yield Finding("slurm-delay", "warning", "Each job waits for up to 3 s before it is scheduled", fix)
    yield from _prolog(configuration)
    isolated = {name: t for name, t in settings.tenants.items() if t.whole_gpus != "Agent" or t.mig == "Static"}
    labelled = [namespace for namespace, tenant in isolated.items() if tenant.isolation == "MCS"]
    if labelled and configuration.get("MCSPlugin") != "mcs/label":
        message = f"Slurm ignores the MCS label of {some(labelled)}, so an sbatch job may get a pod's GPU"
        yield Finding("slurm-mcs", "failure", message, "Set MCSPlugin=mcs/label in slurm.conf, or isolation: Node.")


def _prolog(configuration: Mapping[str, str]) -> Iterator[Finding]:
    """Checks that Slurm shows a Prolog while it runs, which is how a pod comes to wait for it."""
    if configuration.get("Prolog", "") in ("", "(null)"):
        return
    flags = configuration.get("PrologFlags", "").upper().replace("_", "").split(",")
    if "ALLOC" in flags and "NOHOLD" not in flags:
        yield Finding("slurm-prolog", "ok", "Pods wait for their node's Prolog")
    else:
        fix = "In slurm.conf, give PrologFlags the flag Alloc, and not NoHold."
        yield Finding("slurm-prolog", "warning", "A pod can start while its node's Prolog still runs", fix)


def epilog(configuration: Mapping[str, str], nodes: Collection[str]) -> Iterator[Finding]:
    """Checks that slurm.conf has room for the fence of these nodes. Whose Epilog it is, only their agents can tell."""
    if not nodes:
        return
    check = "slurm-epilog"
    timeout = re.match(r"\d+", configuration.get("EpilogTimeout") or configuration.get("PrologEpilogTimeout", ""))
    if not configuration:
        fix = f"Run this where scontrol works, or see that no timeout ends an Epilog within {EPILOG_SECONDS} s."
        yield Finding(check, "skipped", UNREAD, fix)
    elif configuration.get("Epilog", "") in ("", "(null)"):
        message = f"slurm.conf has no Epilog, so Slurm may hand on a GPU of {some(nodes)} that is still in use"
        yield Finding(check, "failure", message, f"Install gresgate's as in {MANUAL}.")
    elif timeout and 0 < int(timeout[0]) <= EPILOG_SECONDS:
        message = (
            f"Slurm ends an Epilog and drains its node after {timeout[0]} s, and gresgate's may take {EPILOG_SECONDS}"
        )
        fix = f"In slurm.conf, raise EpilogTimeout, or else PrologEpilogTimeout, to {EPILOG_SECONDS + 60} or more."
        yield Finding(check, "warning", message, fix)
    else:
        yield Finding(check, "ok", "slurm.conf has an Epilog, and gives it time")


def accounting(configuration: Mapping[str, str], gres: Collection[str]) -> Finding:
    """Checks that a cluster with slurmdbd enforces limits. `gres` names what its pods ask for."""
    check, wanted = "slurm-accounting", sorted(f"gres/{name}" for name in gres)
    lines = {"AccountingStorageEnforce": ["limits"], "AccountingStorageTRES": wanted}
    if not configuration:
        needs = " and ".join(f"{key} has {','.join(values)}" for key, values in lines.items() if values)
        return Finding(check, "skipped", UNREAD, f"Run this where scontrol works, or see that {needs}.")
    for key, values in lines.items():
        if lacking := ",".join(value for value in values if value not in configuration.get(key, "").split(",")):
            message = f"{key} lacks {lacking}, so limits on GPUs or slices hold no pod back"
            return Finding(check, "warning", message, f"Add {lacking} to {key} in slurm.conf, and restart slurmctld.")
    return Finding(check, "ok", f"Limits are enforced, on {', '.join(('CPUs', 'memory', *wanted))}")
