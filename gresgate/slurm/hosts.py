"""Slurm's host lists, such as gpu[001-200]."""

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from gresgate.slurm.api import SlurmError

_MAX_HOSTS = 2**17  # twice what a Slurm cluster can have


def expand(hosts: str) -> tuple[str, ...]:
    if not hosts:
        return ()
    try:
        nodes = NodeSet(hosts, resolver=RESOLVER_NOGROUP)
    except NodeSetException as error:
        raise SlurmError(f"unreadable host list: {error}") from None
    if len(nodes) > _MAX_HOSTS:
        raise SlurmError(f"a host list names {len(nodes)} nodes")
    return tuple(nodes)
