"""Lines to and from a simulator: a program that we start, or a socket."""

import errno
import io
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from policyserve.errors import EnvError, JobError, summarize

LONGEST_LINE = 64 * 2**20

_READ_BYTES = 2**16
_CONNECT_S, _EXIT_S, _LATE_S = 10.0, 2.0, 0.05
_LAST_LINES, _QUOTED = 10, 200
# It leads the simulator's process group, and ends that group at a line or at the end of its input.
# So a simulator and all that it started end with us, even if we are killed. A subshell does the
# waiting, since a Ray worker that exits kills its own children first. After a line it is reaped.
_GUARD = (
    "/bin/sh",
    "-c",
    "trap '' HUP INT TERM TSTP TTIN TTOU; (read _ || kill -KILL 0); kill -KILL 0",
)
_TOO_MANY = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)

waited_for: dict[int, "Connection"] = {}
"""By thread, so that another thread can end a wait."""


class SimulatorError(JobError):
    """Its text ends the sentence "The simulator ..."."""

    seed: int | None = None
    """Set where the pool cannot know it, since the simulator was only being made."""


class Connection(ABC):
    descriptor: int
    _read: Callable[[], bytes]
    _write: Callable[[bytes], object]

    has_answered = False
    is_broken = False
    _why_aborted: str | None = None

    def send(self, line: bytes) -> None:
        waited_for[threading.get_ident()] = self
        try:
            self._write(line)
        except OSError:
            pass  # it has ended, and `receive` tells how
        finally:
            del waited_for[threading.get_ident()]

    def receive(self) -> bytes:
        waited_for[threading.get_ident()] = self
        pieces, size = [], 0
        try:
            while piece := self._read():
                if not size and piece.isspace():  # a blank line may come apart from its answer
                    continue
                pieces.append(piece)
                if b"\n" in piece:
                    self.has_answered = True
                    return piece if size == 0 else b"".join(pieces)
                if (size := size + len(piece)) > LONGEST_LINE:
                    what = f"sent over {LONGEST_LINE >> 20} MiB with no end of line"
                    raise self.fault(f"{what}, beginning {quoted(pieces[0])}")
        except OSError:
            pass
        finally:
            del waited_for[threading.get_ident()]
        unfinished = f" after sending {quoted(pieces[0])} with no end of line" if pieces else ""
        raise self.fault(f"{self._why_aborted or self._ending()}{unfinished}")

    def fault(self, what: str) -> SimulatorError:
        """It is not spoken to again, since its next answer might be to an earlier question."""
        self.is_broken = True
        self._stop()
        return SimulatorError(f"{what.rstrip('.')}.{self._last_output()}")

    def abort(self, why: str) -> None:
        """From another thread. Whoever waits for it then fails with this reason."""
        self._why_aborted, self.is_broken = why, True
        self._stop()

    def hang_up(self) -> None:  # noqa: B027
        """Tell a program that it may exit."""

    @abstractmethod
    def left_over(self) -> bytes:
        """The start of whatever it sends after its last answer."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    @abstractmethod
    def _ending(self) -> str: ...

    def _last_output(self) -> str:
        return ""


class Program(Connection):
    def __init__(self, command: list[str], variables: Mapping[str, str] | None = None) -> None:
        self._guard: subprocess.Popen[bytes] | None = None
        pipe, silent = subprocess.PIPE, subprocess.DEVNULL
        try:
            if os.name == "posix":
                self._guard = subprocess.Popen(
                    _GUARD, bufsize=0, stdin=pipe, stdout=silent, stderr=silent, process_group=0
                )
            group = self._guard.pid if self._guard else None
            self._process = process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, process_group=group
            )
        except (OSError, ValueError) as error:
            self._end_guard()
            cure = (
                "Give a lower --envs-per-worker, or raise the system's limit."
                if getattr(error, "errno", None) in _TOO_MANY
                else "It is run with no shell. Give a program that is on PATH, or its path, and "
                "put an interpreter before a script."
            )
            raise EnvError(
                f"Cannot start the simulator {shlex.join(command[:1])} in {os.getcwd()} "
                f"({summarize(error)}). {cure}"
            ) from error
        assert process.stdin and process.stdout
        self._input, self.descriptor = process.stdin, process.stdout.fileno()
        self._read = partial(os.read, self.descriptor, _READ_BYTES)
        self._printed: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._deadline: float | None = None
        self._listener = threading.Thread(target=self._listen, args=[process.stderr], daemon=True)
        self._listener.start()

    def _write(self, line: bytes) -> None:
        self._input.write(line)
        self._input.flush()

    def hang_up(self) -> None:
        self._deadline = self._deadline or time.monotonic() + _EXIT_S
        with suppress(OSError):
            self._input.close()

    def _await_exit(self) -> None:
        self.hang_up()
        assert self._deadline is not None
        self._exit_code(self._deadline - time.monotonic())

    def left_over(self) -> bytes:
        self._await_exit()
        with suppress(OSError, AttributeError):  # Windows can do this only from Python 3.12
            os.set_blocking(self.descriptor, False)
            return self._read()
        return b""

    def close(self) -> None:
        try:
            self._await_exit()
        finally:
            self._stop()
            with self._process:
                self._end_guard()

    def _stop(self) -> None:
        self._process.kill()
        self._tell_guard()

    def _tell_guard(self) -> None:
        if self._guard and self._guard.stdin:
            with suppress(OSError, ValueError):  # it has ended already
                self._guard.stdin.write(b"\n")

    def _end_guard(self) -> None:
        if self._guard:
            self._tell_guard()
            with self._guard:
                try:
                    self._guard.wait(_EXIT_S)
                except subprocess.TimeoutExpired:  # its group has been suspended
                    os.killpg(self._guard.pid, signal.SIGKILL)

    def _exit_code(self, within_s: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(max(within_s, 0))
        return None

    def _ending(self) -> str:
        if (code := self._exit_code(_EXIT_S)) is None:
            return "closed its output"
        if code >= 0:
            return f"exited with code {code}"
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"

    def abort(self, why: str) -> None:
        code = self._process.poll()  # a child of its own may hold its output open
        super().abort(why if code is None else self._ending())

    def _listen(self, errors: io.BufferedReader) -> None:
        with suppress(OSError, ValueError), open(os.dup(errors.fileno()), "rb") as own:
            errors.close()
            while line := own.readline(_READ_BYTES):
                self._printed += [line] * bool(line.strip())
                if os.environ.get("POLICYSERVE_DEBUG"):
                    sys.stderr.write(line.decode(errors="replace"))

    def _last_output(self) -> str:
        self._listener.join(0.5)
        printed = [line.decode(errors="replace").rstrip() for line in list(self._printed)]
        lines = [f"\n  {shortened(line, 2 * _QUOTED)}" for line in printed]
        return f" Its last lines of output were:{''.join(lines)}\n" if lines else ""


class Socket(Connection):
    def __init__(self, host: str, port: int) -> None:
        try:
            self._socket = socket.create_connection((host, port), _CONNECT_S)
        except (OSError, UnicodeError) as error:
            raise EnvError(
                f"Cannot reach the simulator at {host}:{port} ({summarize(error)}). Start it "
                "first, and have it listen there."
            ) from error
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.descriptor = self._socket.fileno()
        self._read, self._write = partial(self._socket.recv, _READ_BYTES), self._socket.sendall

    def left_over(self) -> bytes:
        self._socket.settimeout(_LATE_S)
        try:
            return self._read()
        except OSError:
            return b""
        finally:
            self._socket.settimeout(None)

    def close(self) -> None:
        self._socket.close()

    def _stop(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _ending(self) -> str:
        return "closed the connection"


def quoted(line: bytes) -> str:
    return repr(shortened(line[:_READ_BYTES].decode(errors="replace").strip(), _QUOTED))


def shortened(text: str, most: int) -> str:
    """Cut between two values, since half of a secret would not be recognised and hidden."""
    if len(text) <= most:
        return text
    return (re.sub(r"""[^\s"']+\Z""", "", text[:most]) or text[:most]) + "..."
