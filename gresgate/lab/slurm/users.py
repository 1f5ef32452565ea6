"""The users of a lab with accounting. Its Slurm reads them from files, through nss_wrapper, so the host gains none."""

import pwd
from pathlib import Path

from gresgate.lab.plan import LOAN_USER, REST_USER, SHARED_USER, SLURM_USER, TENANT_USER

PEOPLE = {"alice": 61001, "bob": 61002}  # Debian hands out no uid of this range by itself


def user_files(folder: Path) -> dict[str, str]:
    """Writes the users' files, and returns the environment in which Slurm's programs see them."""
    return {"NSS_WRAPPER_PASSWD": str(folder / "passwd"), "NSS_WRAPPER_GROUP": str(folder / "group")}


def write_users(folder: Path) -> None:
    of_the_host = map(pwd.getpwnam, ("root", SLURM_USER, REST_USER, TENANT_USER, SHARED_USER, LOAN_USER))
    users = {user.pw_name: (user.pw_uid, user.pw_gid) for user in of_the_host}
    users |= {name: (uid, uid) for name, uid in PEOPLE.items()}
    (folder / "passwd").write_text("".join(f"{name}:x:{uid}:{gid}::/:/bin/sh\n" for name, (uid, gid) in users.items()))
    (folder / "group").write_text("".join(f"{name}:x:{gid}:\n" for name, (_, gid) in users.items()))
