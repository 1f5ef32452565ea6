"""The ways in which a request to the API server fails."""

from gresgate.core.errors import RemoteError


class KubeError(RemoteError):
    """The request failed, or its outcome is unknown."""


class NotFound(KubeError):
    """The API server itself said that this object does not exist."""


class NotServed(KubeError):
    """A 404 that names no object: the kind is not installed, or something else answered."""


class Conflict(KubeError):
    """A precondition failed, or the name is taken."""


class Denied(KubeError):
    """RBAC, a quota, a policy or validation refused the request."""


class BadRequest(KubeError):
    """The request made no sense, or a webhook refused it."""


class Throttled(KubeError):
    """The API server has too many requests, or a disruption budget forbids an eviction."""

    def __init__(self, message: str, retry_after: int = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds; 0 if it did not say


class Expired(KubeError):
    """A watch or a list cannot go on from its version."""
