"""The JWT for slurmrestd. Its file is read for each request, so it may be replaced at any time."""

import re
import time
from pathlib import Path

import jwt

from gresgate.config import SlurmSettings
from gresgate.slurm.api import SlurmError

_LIFE_SECONDS = 300
_JWT = re.compile(r"""(?:export +)?(?:SLURM_JWT=)?["']?([\w-]+\.[\w-]+\.[\w-]+)["']?""", re.ASCII)


def current_token(settings: SlurmSettings) -> str:
    try:
        if settings.key_file:
            return _sign(settings.key_file.read_bytes(), settings.user)
        if settings.token_file:
            return _read(settings.token_file)
    except (OSError, jwt.PyJWTError) as error:
        raise SlurmError(f"no token for Slurm: {error}") from None
    raise SlurmError("no token for Slurm: neither tokenFile nor keyFile is set")


def _sign(key: bytes, user: str) -> str:
    now = int(time.time())
    return jwt.encode({"sun": user, "iat": now, "exp": now + _LIFE_SECONDS}, key, "HS256")


def _read(path: Path) -> str:
    raw = path.read_bytes()
    text = raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")
    if match := _JWT.fullmatch(text.strip()):
        return match[1]
    raise SlurmError(f"{path} does not hold a JWT; fill it from `scontrol token`")
