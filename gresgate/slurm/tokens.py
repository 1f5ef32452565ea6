"""The JWT for slurmrestd. Its file is read for each request, so it may be replaced at any time."""

import logging
import re
import time
from typing import Any

import jwt

from gresgate import metrics
from gresgate.config import SlurmSettings
from gresgate.core.errors import Invalid
from gresgate.slurm.api import SlurmError

log = logging.getLogger(__name__)

_LIFE_SECONDS = 300
_JWT = re.compile(r"""(?:export +)?(?:SLURM_JWT=)?["']?([\w-]+\.[\w-]+\.[\w-]+)["']?""", re.ASCII)


class Tokens:
    """Has a token for each request, from the file or from what it was given in the file's place."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings
        self._last_good = b""
        self._is_file_bad = False
        self.given = b""

    def current(self) -> str:
        """Goes on with the file's last good content while it is missing, or holds no token."""
        if self.given:
            return token_from(self.given, self._settings)
        try:
            self._last_good, token = _read(self._settings)
        except SlurmError as error:
            if not self._last_good:
                raise
            self._note(refusal=str(error))
            return token_from(self._last_good, self._settings)
        self._note(refusal="")
        return token

    def _note(self, refusal: str) -> None:
        if bool(refusal) != self._is_file_bad:
            self._is_file_bad = bool(refusal)
            metrics.EDIT_REFUSED.labels("token").set(self._is_file_bad)
            if refusal:
                log.error("The edit of the token is refused, and the last good one stays: %s", refusal)


def current_token(settings: SlurmSettings) -> str:
    return _read(settings)[1]


def token_from(content: bytes, settings: SlurmSettings) -> str:
    """Returns the token in the content of tokenFile, or signs one with that of keyFile."""
    if settings.key_file:
        return _sign(content, settings.user)
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    if match := _JWT.fullmatch(content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").strip()):
        return match[1]
    raise Invalid(f"{settings.token_file} does not hold a JWT; fill it from `scontrol token`")


def user_of(token: str) -> str:
    """Returns the user that the token claims to be for, or "" if it names none as Slurm does by default."""
    claims = _claims(token)
    return str(claims.get("sun") or claims.get("username") or "")


def expiry_of(token: str) -> float:
    """Returns when the token expires, or 0 if it does not say."""
    expiry = _claims(token).get("exp")
    return expiry if isinstance(expiry, int | float) else 0


def _read(settings: SlurmSettings) -> tuple[bytes, str]:
    if (path := settings.key_file or settings.token_file) is None:
        raise SlurmError("no token for Slurm: neither tokenFile nor keyFile is set")
    try:
        return (content := path.read_bytes()), token_from(content, settings)
    except (OSError, Invalid) as error:
        raise SlurmError(f"no token for Slurm: {error}") from None


def _sign(key: bytes, user: str) -> str:
    if not key:
        raise Invalid("the key is empty")
    now = int(time.time())
    try:
        return jwt.encode({"sun": user, "iat": now, "exp": now + _LIFE_SECONDS}, key, "HS256")
    except jwt.PyJWTError as error:
        raise Invalid(str(error)) from None


def _claims(token: str) -> dict[str, Any]:
    try:
        return jwt.decode(token, options={"verify_signature": False})
    except jwt.PyJWTError:
        return {}
