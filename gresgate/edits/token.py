"""Takes a renewed token, or a new key to sign tokens with, once Slurm has accepted it."""

import logging

from gresgate import metrics
from gresgate.config import SlurmSettings
from gresgate.core.errors import Invalid
from gresgate.edits.sources import Edit
from gresgate.slurm import wire
from gresgate.slurm.tokens import expiry_of, token_from, user_of
from gresgate.slurm.transport import TokenRejected, Transport

log = logging.getLogger(__name__)


class Token:
    name = "token"

    def __init__(self, settings: SlurmSettings, transport: Transport) -> None:
        self._settings = settings
        self._transport = transport

    async def take(self, edit: Edit) -> None:
        """Takes the first one untried, for there is none better to keep, and Slurm may be down."""
        token = token_from(edit.content, self._settings)
        if in_use := self._transport.tokens.given:
            self._check_user(user_of(token), user_of(token_from(in_use, self._settings)))
            await self._try(edit.content)
            log.info("the Slurm token is renewed")
        self._transport.tokens.given = edit.content
        metrics.TOKEN_EXPIRY.set(0 if self._settings.key_file else expiry_of(token))

    def _check_user(self, user: str, so_far: str) -> None:
        """Slurm would accept an ordinary user's token, but may then hide the other users' jobs, as if they had gone."""
        if user not in (so_far, self._settings.user, "root"):
            raise Invalid(
                f"the token is for user {user!r}, and the last one was for {so_far!r}; make it with "
                f"`scontrol token username={self._settings.user}`, or set slurm.user to your SlurmUser"
            )

    async def _try(self, content: bytes) -> None:
        """Lists the jobs, since a ping succeeds with any token."""
        trial = Transport(self._settings)
        trial.tokens.given = content
        try:
            await trial.call("token", "GET", "jobs/state/", wire.Reply)
        except TokenRejected:
            raise Invalid("Slurm rejects the token: it has expired, or is signed with another key") from None
