"""Prints explanations in a terminal."""

from rich.text import Text

from gresgate.commands.terminal import printable, some
from gresgate.core.reasons import Reason
from gresgate.core.report.explanation import Evidence, Explanation
from gresgate.core.scheduling.time_limits import spell_time

_FINE = (Reason.ADMITTED, Reason.RUNNING, Reason.FINISHED, Reason.IN_SERVICE)


def as_text(explanations: list[Explanation]) -> Text:
    text = Text()
    for explanation in explanations:
        evidence, fine = explanation.evidence, explanation.reason in _FINE
        details = {
            "Why": explanation.message,
            "Like it": some(explanation.like),
            "Ended": evidence.ended_at and spell_time(evidence.ended_at) + (evidence.node and f", on {evidence.node}"),
            "Ended by": evidence.ended_by,
            "Slurm job": evidence.slurm_job,
            "Slurm user": evidence.slurm_user,
            "Has": "; ".join(evidence.holds),
            "Time left": None if evidence.seconds_left is None else _spell_left(evidence.seconds_left),
            "Queue": evidence.place_in_queue and f"number {evidence.place_in_queue}; smaller pods may pass",
            "Free": _spell_free(evidence),
            "Loans": _spell_loans(evidence),
            "No fit": evidence.why_it_does_not_fit,
            "Pool": evidence.pool_progress,
            "Warning": ". ".join(explanation.warnings),
            "Next": explanation.next,
        }
        subject = f"{explanation.namespace}/{explanation.name}".removeprefix("/")
        subject += f" and {len(explanation.like)} more" if explanation.like else ""
        text.append("\n\n" if text else "").append(printable(f"{subject}: "), "bold")
        text.append(explanation.reason, "bold green" if fine else "bold yellow")
        for label, value in details.items():
            if value:
                text.append(f"\n  {label + ':':<12}", "dim").append(printable(str(value)))
    return text or Text("No pod waits.")


def _spell_free(evidence: Evidence) -> str:
    if evidence.free_gpus is not None:
        return f"at most {evidence.free_gpus} whole GPU(s) on one node" if evidence.free_gpus else "nothing"
    if evidence.free_slices is not None:
        return ", or ".join(f"{count} x {profile}" for profile, count in evidence.free_slices.items()) or "nothing"
    return ""


def _spell_loans(evidence: Evidence) -> str:
    bound = f", of at most {evidence.max_borrowed_gpus}" if evidence.max_borrowed_gpus else ""
    return "" if evidence.borrowed_gpus is None else f"{evidence.borrowed_gpus} GPU(s) borrowed from Slurm{bound}"


def _spell_left(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
