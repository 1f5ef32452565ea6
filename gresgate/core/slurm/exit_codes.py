"""Decides how a job ends, by how its pods did."""

from collections.abc import Iterable

from gresgate.core.objects.pod import Pod


def ran_to_its_end(pod: Pod) -> bool:
    """Says whether the pod finished by itself. The kubelet also gives a pod that is deleted a final phase."""
    return pod.finished and pod.kill_time is None


def exit_code_of(finished: Iterable[Pod]) -> int | None:
    """Returns the exit code for the job of these pods, or None to cancel it, if one did not run to its end.

    A pod that replaced a member of a gang counts in that member's place.
    """
    in_order = sorted(finished, key=lambda pod: pod.created)
    last = {pod.ticket.seat: (pod.exit_code, pod.ticket.seats) for pod in in_order if pod.ticket}
    for _, (exit_code, _) in sorted(last.items()):
        if exit_code:
            return exit_code
    return 0 if any(node_count == len(last) for _, node_count in last.values()) else None
