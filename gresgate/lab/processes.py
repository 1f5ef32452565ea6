"""Background programs that outlive the command that started them. Each is known by its pid and start time."""

import fcntl
import os
import pwd
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil
from msgspec import Struct

from gresgate.agent.files import write_atomically
from gresgate.lab.errors import LabError

_T = TypeVar("_T")
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "GOGC")


class _Program(Struct):
    command: list[str]
    environment: dict[str, str]
    user: str | None
    pid: int = 0
    started: float = 0
    stopped: bool = False  # on purpose, so that it is not restarted


class Processes:
    def __init__(self, home: Path) -> None:
        self._records = home / "processes"
        self.logs = home / "logs"
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def launch(
        self, name: str, command: Sequence[object], environment: Mapping[str, str] = {}, user: str | None = None
    ) -> None:
        inherited = {key: os.environ[key] for key in _INHERITED if key in os.environ}
        with self._locked():
            self._spawn(name, _Program([str(word) for word in command], inherited | dict(environment), user))

    def environment_of(self, name: str) -> dict[str, str]:
        return self._program(name).environment

    def start(self, name: str) -> None:
        """Starts a program that was launched before, unless it runs."""
        with self._locked():
            if not self.find(name):
                self._spawn(name, self._program(name))

    def restart_if_exited(self, name: str) -> bool:
        """Starts a program again, unless it runs or `stop` ended it."""
        with self._locked():
            if exited := not self._program(name).stopped and not self.find(name):
                self._spawn(name, self._program(name))
        return exited

    def stop(self, name: str, how: signal.Signals = signal.SIGKILL, with_descendants: bool = False) -> None:
        """Ends a program. `with_descendants` also waits for the processes beneath it, which must end with it."""
        with self._locked(), suppress(FileNotFoundError):
            self._record(name, msgspec.structs.replace(self._program(name), stopped=True))
        if process := self.find(name):
            ending = [process]
            with suppress(psutil.NoSuchProcess):
                ending += process.children(recursive=True) if with_descendants else ()
                process.send_signal(how)
            # Its ports stay bound until its last thread has gone.
            wait_for(lambda: all(map(_has_ended, ending)), f"{name} to end")
        if child := self._children.pop(name, None):
            child.wait()

    def find(self, name: str) -> psutil.Process | None:
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            program = self._program(name)
            process = psutil.Process(program.pid)
            if _start_ticks(program.pid) == program.started and not _has_ended(process):
                return process
        return None

    def names(self) -> list[str]:
        """Lists the programs. The last to be started comes first."""
        return sorted((path.stem for path in self._records.glob("*.json")), key=lambda n: -self._program(n).started)

    def wait_for(self, name: str, ready: Callable[[], object], seconds: float = 90) -> None:
        """Waits until the program is ready. Fails at once, with the end of its log, if it has died."""
        with suppress(LabError):
            wait_for(lambda: not self.find(name) or ready(), name, seconds)
            if self.find(name):
                return
        log = self.logs / f"{name}.log"
        raise LabError(f"{name} did not come up. The end of {log}:\n{log.read_text(errors='replace')[-1500:]}")

    def _spawn(self, name: str, program: _Program) -> None:
        self.logs.mkdir(exist_ok=True)
        account = pwd.getpwnam(program.user) if program.user else None
        with (self.logs / f"{name}.log").open("ab") as log:
            child = self._children[name] = subprocess.Popen(
                program.command,
                env=program.environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
            )
        program.pid, program.started, program.stopped = child.pid, _start_ticks(child.pid), False
        self._record(name, program)

    def _record(self, name: str, program: _Program) -> None:
        write_atomically(self._records / f"{name}.json", msgspec.json.encode(program))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Locks the records against the restarter, which is another process."""
        self._records.mkdir(exist_ok=True)
        with (self._records / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _program(self, name: str) -> _Program:
        return msgspec.json.decode((self._records / f"{name}.json").read_bytes(), type=_Program)


def _start_ticks(pid: int) -> int:
    """Returns when the process started, counted from boot, so that setting the clock does not change it."""
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def wait_for(condition: Callable[[], _T | None], what: str, seconds: float = 30) -> _T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {seconds:g} s for {what}")
        time.sleep(0.05)
    return result


def output_of(*command: object, stdin: str = "", environment: Mapping[str, str] = {}) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, input=stdin, env=os.environ | dict(environment), capture_output=True, text=True)
    except OSError as error:
        raise LabError(f"cannot run {words[0]}: {error.strerror}") from None
    if done.returncode:
        raise LabError(f"{Path(words[0]).name} failed: {done.stderr.strip()[-1500:]}")
    return done.stdout
