"""What the gate knows between cycles, and how events and plans change it. It does no I/O."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from gresgate.core.objects.constraints import AntiAffinity
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.workloads import PoolWorkload
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.cycle import plan
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.plan import Admission, Plan, Wait
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.queue import Borrower, PoolPods, Queue


def why_other_gate(pod: Pod) -> Verdict | None:
    gates = ", ".join(pod.other_gates)
    return Verdict(Reason.OTHER_GATE, f"Waiting for scheduling gate {gates}") if gates else None


class State:
    """Tracks each unbound pod: it is held by an admission check, waits in the queue for room, or is admitted."""

    def __init__(self, policy: Policy) -> None:
        self.cluster = Inventory()
        self.queue = Queue()
        self.last = Plan()
        self._policy = policy
        self._pods: dict[str, Pod] = {}  # unbound
        self._outcomes: dict[str, Admission | Verdict] = {}  # like pods share theirs in the queue
        self._version_seen = 0

    @property
    def is_idle(self) -> bool:
        """Says whether a cycle would have nothing to decide, as for most events of a pod that is on its way."""
        queue, cluster, last = self.queue, self.cluster, self.last
        has_pods = any(queue) or queue.checked or queue.dedicated or queue.unschedulable_since or cluster.refusals
        holds_some = last.reserve.by_node or last.reserve.lapses or last.shared.awaited or cluster.pool_claims
        has_loans = queue.borrowers or cluster.with_loans or last.loans.verdicts or last.loans.idle_since
        evicts = last.evictions.by_pod or last.moves.pending
        return bool(last.reserve.version) and not (has_pods or holds_some or has_loans or evicts)

    def cycle(self, now: float) -> set[str]:
        """Plans, and takes the plan as done. Returns the pods that have a new verdict; `last` has the rest."""
        self._note_changed_pools()
        promised = self.last.evictions.by_pod
        self.last = plan(self.cluster, self.queue, self._policy, now, self.last)
        self.queue.checked.clear()
        self.queue.due_pools.difference_update(self.last.pools_decided)
        for signature, refusal in self.last.refusals.items():
            self.cluster.refusals.pop(signature, None)
            if refusal:
                self.cluster.refusals[signature] = refusal
        fresh_terms = [term for admission in self.last.admit for term in self._fresh_terms(admission.pod)]
        for admission in self.last.admit:
            self._admit(admission, now)
        changed = {admission.pod.key for admission in self.last.admit}
        changed.update(promised.keys() ^ self.last.evictions.by_pod.keys())
        changed.update(pod_uid for wait in self.last.wait for pod_uid in self._wait(wait))
        self.requeue((pod.key for pod in self.last.requeue), now)
        if fresh_terms:
            self._split_by(list(dict.fromkeys(fresh_terms)))
            self.last.wake_at(now)
        return changed

    def outcome_for(self, pod_uid: str) -> Admission | Verdict | None:
        like = self.queue.like(pod_uid)
        if like and (eviction := self.last.evictions.by_pod.get(pod_uid)):
            return eviction.verdict
        waits = like.verdict if like and pod_uid not in like.newcomers else None
        return waits or self._outcomes.get(pod_uid)

    def update_pod(self, pod: Pod, exists: bool, now: float) -> None:
        """Takes in a pod of any scheduler, or its deletion."""
        old, fresh_terms = self._pods.pop(pod.key, None), self._fresh_terms(pod) if pod.node else []
        if old and not pod.needs_pool and _where(old) != _where(pod):
            self._take_back(pod.key)
        borrower = self.queue.borrowers.pop(pod.key, None)
        if borrower and exists and pod.awaits_node and not pod.granted_node and pod.notes == borrower.pod.notes:
            if pod.job != borrower.pod.job:  # only that job tied it to a node
                borrower = Borrower(pod, borrower.grant)
            self.queue.borrowers[pod.key] = borrower._replace(pod=pod)
        self.cluster.update_pod(pod, exists)
        self._split_by(fresh_terms)
        self._review_refusals(pod, exists)
        if pod.pool and pod.needs_pool:
            self._update_pool_pods(pod, exists)
        if exists and not pod.node and not pod.finished and pod.kill_time is None:
            self._pods[pod.key] = pod
            self._file(pod, now)
        elif old:
            self._drop(pod.key)

    def requeue(self, pod_uids: Iterable[str], now: float) -> None:
        """Makes admitted pods wait for room again."""
        for pod_uid in pod_uids:
            if pod := self._pods.get(pod_uid):
                self._take_back(pod_uid)
                self._file(pod, now)

    def report(self, pod_uid: str, verdict: Verdict) -> bool:
        """Takes in why an admission check, such as the pod's Slurm job, still holds the pod. Returns if it is news."""
        pod = self._pods.get(pod_uid)
        if pod is None or not _awaits_a_check(pod) or (pod.ours and pod.other_gates):
            return False
        if (
            self.queue.borrowers.pop(pod_uid, None)
            or pod_uid in self.queue.checked
            or verdict != self._outcomes.get(pod_uid)
        ):
            self.queue.checked[pod_uid] = pod, verdict
        return pod_uid in self.queue.checked

    def await_loan(self, borrower: Borrower) -> bool:
        """Takes in that a pod needs only a loan, until an admission check reports on it. Returns if that is news."""
        pod = self._pods.get(borrower.pod.key)
        if pod is None or pod.granted_node or pod.job != borrower.pod.job:
            return False  # without that job the pod would stay tied to its node, and nobody would report on it again
        if self.queue.borrowers.get(pod.key) == borrower._replace(pod=pod):
            return False
        self.queue.checked.pop(pod.key, None)
        self.queue.borrowers[pod.key] = borrower._replace(pod=pod)
        others = {uid: verdict for uid, verdict in self.last.loans.verdicts.items() if uid != pod.key}
        self.last.loans = self.last.loans._replace(verdicts=others)  # so that it is told again
        return True

    def describe(self, pod: Pod, workload: PoolWorkload | Verdict) -> None:
        """Takes in what the owners of a dedicated pool's largest pod say of their workload."""
        if gang := self.queue.dedicated.get(pod.pool):
            gang.described_by, gang.workload = pod.key, workload
            self.queue.due_pools.add(pod.pool)

    def reconsider_pools(self, only: str | None = None, with_volumes: bool = False) -> None:
        """Has the next cycle decide again for one dedicated pool, for all, or for those whose pods have volumes."""
        pools = self.queue.dedicated
        for name in pools.keys() & {only} if only else pools:
            if not with_volumes or any(pod.constraints.volumes for pod in pools[name].pods.values()):
                self.queue.due_pools.add(name)

    def back_off(self, pod_uid: str, verdict: Verdict) -> None:
        """Frees the room of a pod whose admission the API server refuses, until `retry` is called."""
        if pod := self._pods.get(pod_uid):
            self._take_back(pod_uid)
            self.queue.remove(pod_uid)
            self.queue.backing_off.add(pod_uid)
            self.queue.checked[pod_uid] = pod, verdict

    def spare(self, pods: Iterable[Pod], until: float, now: float) -> None:
        """Takes in that the API server has refused to evict these pods, so that other victims are chosen."""
        spared = {uid: time for uid, time in self.queue.spared_until.items() if now < time}
        self.queue.spared_until = spared | {pod.key: until for pod in pods}

    def retry(self, pod_uid: str, now: float) -> None:
        if pod_uid in self.queue.backing_off:
            self.queue.backing_off.remove(pod_uid)
            self.requeue([pod_uid], now)

    def _file(self, pod: Pod, now: float) -> None:
        queue = self.queue
        if not pod.ours or pod.key in self.queue.backing_off:
            return
        if pod.other_gates or _awaits_a_check(pod):
            queue.remove(pod.key)
            if verdict := why_other_gate(pod):
                queue.checked[pod.key] = pod, verdict
            return
        queue.checked.pop(pod.key, None)
        if pod.key in self.cluster.assumed:
            if pod.unschedulable and not pod.gated:
                queue.unschedulable_since.setdefault(pod.key, now)
        elif not (pod.gated and pod.key in queue.admitted):
            if pod.key in queue.admitted or not pod.needs_pool:
                self._take_back(pod.key)
            if pod.needs_pool:
                queue.due_pools.add(pod.pool)
            else:
                queue.add(pod, self._key(pod))

    def _key(self, pod: Pod) -> Hashable:
        grant = (pod.job, pod.granted_node, pod.grant) if pod.granted_node else None
        terms = frozenset(self.cluster.topology.terms_against(pod))
        return pod.signature, pod.gated, pod.awaits_admission, grant, terms

    def _admit(self, admission: Admission, now: float) -> None:
        pod = admission.pod
        self.queue.remove(pod.key)
        self.queue.admitted.add(pod.key)
        self._outcomes[pod.key] = admission
        if not pod.needs_job:
            self.queue.note_served(pod.ref.namespace)
        if admission.placement:
            self.cluster.assume(pod, admission.placement)
            self._file(pod, now)
            if pod.key in self.queue.unschedulable_since:
                self.last.wake_at(now)  # a new leader finds it refused already, and no event may come to time that

    def _wait(self, wait: Wait) -> set[str]:
        """Returns the pods to which the verdict is news."""
        if (like := wait.like) is None:
            self._outcomes |= {pod.key: wait.verdict for pod in wait.pods}
            return {pod.key for pod in wait.pods}
        news = like.newcomers if wait.verdict == like.verdict else {pod.key for pod in like.pods}
        like.verdict, like.no_fit, like.newcomers = wait.verdict, wait.no_fit, set()
        return news

    def _take_back(self, pod_uid: str) -> None:
        self.cluster.forget(pod_uid)
        self.queue.admitted.discard(pod_uid)
        self.queue.unschedulable_since.pop(pod_uid, None)
        self._outcomes.pop(pod_uid, None)

    def _drop(self, pod_uid: str) -> None:
        self.queue.remove(pod_uid)
        self.queue.backing_off.discard(pod_uid)
        self.queue.admitted.discard(pod_uid)
        for by_pod in (self.queue.checked, self.queue.unschedulable_since, self._outcomes):
            by_pod.pop(pod_uid, None)

    def _fresh_terms(self, pod: Pod) -> list[AntiAffinity]:
        return [term for term in pod.constraints.anti_affinity if term not in self.cluster.topology.anti_affinity]

    def _split_by(self, terms: list[AntiAffinity]) -> None:
        """Parts like pods of which a new anti-affinity term selects only some."""
        for pod in list(self.queue) if terms else ():
            if any(term.pods.selects(pod.ref.namespace, pod.labels) for term in terms):
                self.queue.add(pod, self._key(pod))

    def _review_refusals(self, pod: Pod, exists: bool) -> None:
        """Forgets a refusal when a refused pod gets further with kube-scheduler, or the last of them has gone."""
        for signature, refusal in list(self.cluster.refusals.items()):
            if pod.key in refusal.pods:
                left = refusal.pods if exists and pod.awaits_node else refusal.pods - {pod.key}
                if pod.node or not left or refusal.is_outdated_by(pod.unschedulable):
                    del self.cluster.refusals[signature]
                elif left != refusal.pods:
                    self.cluster.refusals[signature] = replace(refusal, pods=left)

    def _update_pool_pods(self, pod: Pod, exists: bool) -> None:
        gang = self.queue.dedicated.setdefault(pod.pool, PoolPods())
        gang.pods[pod.key] = pod
        self.queue.due_pools.add(pod.pool)
        if not exists:
            del gang.pods[pod.key]
        if not gang.pods:
            del self.queue.dedicated[pod.pool]
            self.queue.due_pools.remove(pod.pool)

    def _note_changed_pools(self) -> None:
        if self.queue.dedicated:
            changed = (self.cluster.nodes[name].node for name in self.cluster.changed_since(self._version_seen))
            self.queue.due_pools.update(
                node.provisioned for node in changed if node.provisioned in self.queue.dedicated
            )
        self._version_seen = self.cluster.version


def _where(pod: Pod) -> Hashable:
    return pod.granted_node, pod.grant, pod.rules


def _awaits_a_check(pod: Pod) -> bool:
    return (pod.needs_job and not pod.granted_node) or (pod.needs_pool and not pod.pool) or not pod.ours
