"""Tells a waiting pod how far its cloud pool has got."""

from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.reasons import Reason, Verdict


def progress_of(claim: NodePoolClaim) -> Verdict:
    status = claim.status
    if status.reason in (Reason.POOL_FAILED, Reason.POOL_PAUSED, Reason.POOL_DRIFTED):
        retry = "; it will be tried again" if status.reason == Reason.POOL_FAILED else ""
        return Verdict(Reason(status.reason), f"Pool {claim.key}: {status.message}{retry}")
    if claim.retiring:
        return Verdict(Reason.POOL_DELETING, f"Pool {claim.key} is being deleted, and is made again once it has gone")
    return Verdict(Reason.POOL_PROVISIONING, f"Pool {claim.key} is on its way: {claim.shape}")
