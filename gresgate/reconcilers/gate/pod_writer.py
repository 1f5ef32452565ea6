"""Makes each pod show what the plan decided for it. Nothing else writes the condition `gresgate.io/Admitted`.

The writes for one pod are made in order, and those for different pods side by side.
"""

from collections.abc import Callable, Iterable

from gresgate.cluster.handles import Cluster
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.plan import Admission
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.state import State
from gresgate.kube.errors import BadRequest, Conflict, Denied, KubeError, NotFound, NotServed
from gresgate.reconcilers.gate.nominations import Nominations
from gresgate.reconcilers.gate.resource_claims import create_resource_claim
from gresgate.runtime.work import Work

_BACK_OFF_SECONDS, _SETTLE_SECONDS = 10, 2


class PodWriter:
    def __init__(self, cluster: Cluster, state: State, policy: Policy, plan_again: Callable[[], None]) -> None:
        self._cluster = cluster
        self._snapshot = cluster.snapshot
        self._state = state
        self._patience = policy.unschedulable_seconds
        self._plan_again = plan_again
        self._nominations = Nominations(cluster, state.cluster)
        self._failing_since: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}
        self._reworded_at: dict[str, float] = {}
        self._work: Work[str] = Work("release", self._reconcile, workers=32)

    async def run(self) -> None:
        await self._work.run()

    def write(self, pod_uids: Iterable[str]) -> None:
        self._work.add_all(pod_uids)

    def notice(self, pod: Pod, exists: bool) -> None:
        if not (exists and pod.awaits_node):
            self._nominations.forget(pod.key)
            self._failing_since.pop(pod.key, None)
            self._retry_at.pop(pod.key, None)
            self._reworded_at.pop(pod.key, None)
        if exists and (pod.shown if pod.node else self._state.outcome_for(pod.key)):
            self._work.add(pod.key)

    async def _reconcile(self, pod_uid: str) -> float | None:
        pod = self._snapshot.pods.get(pod_uid) or self._snapshot.other_pods.get(pod_uid)
        if pod is None or pod.finished or pod.kill_time is not None:
            return None
        outcome = self._state.outcome_for(pod_uid)
        if pod.node:
            await self._cluster.pods.set_condition(pod, Verdict(Reason.ADMITTED, f"The pod is bound to {pod.node}"))
        elif isinstance(outcome, Admission):
            return await self._admit(pod, outcome)
        elif outcome and not _may_be_binding(pod):
            if wait := self._until_settled(pod, outcome):
                return wait
            pod = await self._cluster.pods.set_condition(pod, outcome)
        return self._retry_when_due(pod) if pod_uid in self._retry_at else await self._nominations.nudge(pod)

    async def _admit(self, pod: Pod, admission: Admission) -> float | None:
        try:
            pod = await self._release(pod, admission)
        except (Conflict, NotFound):
            raise
        except KubeError as error:
            now = self._snapshot.now()
            is_refusal = isinstance(error, Denied | BadRequest | NotServed)
            if not is_refusal and now - self._failing_since.setdefault(pod.key, now) < self._patience:
                raise
            what = "Its ResourceClaim" if pod.claim else "Its release"
            self._state.back_off(pod.key, Verdict(Reason.CLAIM_REFUSED, f"{what} was refused: {error}"))
            self._retry_at[pod.key] = now + _BACK_OFF_SECONDS
            self._plan_again()
            return _BACK_OFF_SECONDS
        self._failing_since.pop(pod.key, None)
        return await self._nominations.nudge(pod, admission)

    async def _release(self, pod: Pod, admission: Admission) -> Pod:
        pods = self._cluster.pods
        if pod.gated and pod.claim:
            await create_resource_claim(self._cluster.kube, pod)
        if pod.gated and admission.steering and not admission.steering.is_done_for(pod):
            pod = await pods.steer(pod, *admission.steering)
        # The condition goes first: written after the release, it would defeat the Binding.
        pod = await pods.set_condition(pod, admission.verdict, _first_choice(pod, admission))
        if pod.gated:
            await pods.ungate(pod)
        return pod

    def _until_settled(self, pod: Pod, verdict: Verdict) -> float:
        """Holds back a new wording of "no room". It changes for a whole sweep with each pod that comes or goes."""
        is_reworded = (
            pod.shown and pod.shown[0] == verdict.reason == Reason.NO_SLICE_FREE and pod.shown[1] != verdict.message
        )
        now = self._snapshot.now()
        if is_reworded and (wait := self._reworded_at.setdefault(pod.key, now) + _SETTLE_SECONDS - now) > 0:
            return wait
        self._reworded_at.pop(pod.key, None)
        return 0

    def _retry_when_due(self, pod: Pod) -> float | None:
        now = self._snapshot.now()
        if (left := self._retry_at[pod.key] - now) > 0:
            return left
        del self._retry_at[pod.key]
        self._state.retry(pod.key, now)
        self._plan_again()
        return None


def _may_be_binding(pod: Pod) -> bool:
    """Says whether the scheduler may be binding the pod, which a write to it would defeat."""
    return pod.ours and not (pod.gates or pod.unschedulable or (pod.needs_job and not pod.granted_node))


def _first_choice(pod: Pod, admission: Admission) -> str:
    """Returns the node for the scheduler to try first. After a wait, its sample would seldom have the one with room."""
    is_ours_to_choose = pod.gated and pod.claim and not pod.rules.preferred
    return admission.placement.node if admission.placement and is_ours_to_choose else ""
