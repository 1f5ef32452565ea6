"""Why pods were ended, and by whom. It is kept for days, where an event lasts an hour."""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Record
from gresgate.core.reasons import Reason

NAME, KEY = "gresgate-history", "endings"  # of the ConfigMap, and in it
KEPT_SECONDS, MOST_KEPT = 7 * 86400, 1500
_MOST_CHARACTERS = 160  # so that all fit in a ConfigMap, whatever the lengths of their names
_BY_SLURM = (Reason.JOB_ENDED, Reason.JOB_VANISHED, Reason.LOAN_ENDED)


class Ending(Record, frozen=True):
    namespace: str
    name: str
    uid: str
    at: int
    reason: str = ""
    message: str = ""
    by: str = ""
    owner: str = ""  # the name of its controller
    node: str = ""
    job: int | None = None

    def is_of(self, name: str) -> bool:
        """Says whether the name is the pod's, its job's, or an owner's, whose name starts those that it makes."""
        return name in (self.name, self.owner, str(self.job)) or self.owner.startswith(f"{name}-")


def ending_of(pod: Pod, now: float, asked_by: str) -> Ending | None:
    """Returns what is to be kept of a bound pod that is ending, or None if there is nothing to tell."""
    if pod.disruption:
        reason, message = pod.disruption
        by = "Slurm" if reason in _BY_SLURM else "gresgate" if reason in set(Reason) else asked_by
    elif asked_by:
        reason, message, by = Reason.DELETED, "", asked_by
    elif pod.exit_code and pod.kill_time is None:
        reason, message, by = Reason.FINISHED, f"It failed with exit code {pod.exit_code}", ""
    else:
        return None
    return ending_for(pod, now, reason, message, by)


def ending_for(pod: Pod, now: float, reason: str, message: str, by: str) -> Ending:
    owner, ref = pod.controller.name if pod.controller else "", pod.ref
    said = reason[:_MOST_CHARACTERS], message[:_MOST_CHARACTERS], by[:_MOST_CHARACTERS]
    return Ending(ref.namespace, ref.name, ref.uid, int(now), *said, owner, pod.node, pod.job_in_use)


def merged(endings: Iterable[Ending], now: float, most: int = MOST_KEPT) -> list[Ending]:
    """Returns one entry a pod, oldest first. Past the bound, the namespace that has most loses its oldest."""
    by_pod: dict[str, Ending] = {}
    for ending in endings:
        known = by_pod.get(ending.uid, ending)
        # Of an eviction the API server says only that there was one, and whoever asked for it says why.
        is_fuller = ending.reason in set(Reason) - {Reason.DELETED} and known.reason not in set(Reason) - {
            Reason.DELETED
        }
        by_pod[ending.uid] = ending if is_fuller else replace(known, by=known.by or ending.by)
    ranks: defaultdict[str, int] = defaultdict(int)
    ranked = []
    for ending in sorted(by_pod.values(), key=lambda ending: -ending.at):
        ranks[ending.namespace] += 1
        ranked += [(ranks[ending.namespace], ending)] if ending.at > now - KEPT_SECONDS else []
    return sorted((ending for _, ending in heapq.nsmallest(most, ranked, lambda pair: pair[0])), key=lambda e: e.at)
