"""Keep a checkpoint's callbacks from the user's files and from the network.

They were written to log a training run, and the user has asked only for a score. This is for a
process that is thrown away. It guards against accidents, and not against hostile code.
"""

import builtins
import ctypes
import io
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DEVICES = ("/dev", "/proc")
_CHANGED_PATHS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.chown"), (0,)),
    **dict.fromkeys(("os.utime", "shutil.rmtree", "sqlite3.connect"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
_NETWORK = {f"socket.{name}" for name in ("connect", "sendto", "sendmsg", "getaddrinfo")}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.fork"}
_THREADS = {"_thread.start_new_thread", "_thread.start_joinable_thread"}
_WATCHED = {*_CHANGED_PATHS, *_NETWORK, *_PROGRAMS, *_THREADS}


class Confinement:
    """Holds for every thread but the one behind `call_env`, and those that it starts."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._programs_allowed = os.path.realpath(scratch), True
        self._env_thread = ThreadPoolExecutor(1)
        self._free: WeakSet[Any] = WeakSet([self.call_env(threading.current_thread)])
        os.environ.update(WANDB_MODE="disabled")
        builtins.open = io.open = self._redirected(io.open, _mode_writes)  # type: ignore[assignment]
        os.open = self._redirected(os.open, lambda flags, *_, **__: flags & _WRITING)
        os.mkdir = self._redirected(os.mkdir, lambda *_, **__: True)
        sys.addaudithook(self._audit)
        _restrict_native_code([self._scratch, *_DEVICES])

    def call_env(self, work: Callable[[], T]) -> T:
        """An env may do what it does in any job."""
        return self._env_thread.submit(work).result()

    @contextmanager
    def without_programs(self) -> Iterator[None]:
        """Only while callbacks run, since many libraries start one when they are imported."""
        self._programs_allowed = False
        try:
            yield
        finally:
            self._programs_allowed = True

    def _redirected(self, real: Callable[..., T], writes: Callable[..., Any]) -> Callable[..., T]:
        """A write goes to the scratch folder, so that the code after it still runs."""
        make_folder = os.mkdir

        def call(file: Any = None, *arguments: Any, **keywords: Any) -> T:
            file = keywords.pop("path", file)
            if threading.current_thread() not in self._free and self._is_users(file):
                path = Path(os.path.realpath(os.fsdecode(file)))
                copy = Path(self._scratch, "written", *path.parts[1:])
                if writes(*arguments, **keywords):
                    for folder in reversed(copy.parents):
                        if not folder.exists():
                            make_folder(folder)
                    file = copy
                elif copy.is_file():
                    file = copy
            return real(file, *arguments, **keywords)

        return call

    def _is_users(self, file: Any) -> bool:
        if not isinstance(file, str | bytes | os.PathLike) or file == ":memory:":
            return False
        path = Path(os.path.realpath(os.fsdecode(file)))
        return not any(map(path.is_relative_to, (self._scratch, *_DEVICES)))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED:
            return
        if threading.current_thread() in self._free:
            if event in _THREADS and hasattr(arguments[0], "__self__"):
                self._free.add(arguments[0].__self__)
        elif event in _NETWORK:  # not an OSError, after which a client would try for minutes
            raise RuntimeError("the check lets no callback use the network")
        elif event in _PROGRAMS and not self._programs_allowed:
            raise PermissionError("the check lets no callback start a program")
        elif event in ("os.remove", "os.rmdir") and arguments[-1] not in (None, -1):
            pass  # a name within a folder, as from an rmtree that has been let through
        elif any(self._is_users(arguments[i]) for i in _CHANGED_PATHS.get(event, ())):
            raise PermissionError("the check lets no callback change your files")


def _mode_writes(mode: str = "r", *_: Any, **__: Any) -> bool:
    return bool(set(mode) & set("wax+"))


def _restrict_native_code(writable: list[str]) -> None:
    """Landlock, of Linux 5.13 and later, binds this thread and whatever it starts."""
    if sys.platform != "linux":
        return
    create, add_rule, restrict, no_new_privileges = 444, 445, 446, 38
    libc = ctypes.CDLL(None)
    version = libc.syscall(create, None, ctypes.c_size_t(0), 1)
    if version < 1:
        return
    # Writing, and removing or making any kind of file. Later versions add moving, truncating, TCP.
    files = 0x1FF2 | (version >= 2) << 13 | (version >= 3) << 14
    handled = struct.pack("QQ", files, 0b11 if version >= 4 else 0)
    ruleset = libc.syscall(create, handled, ctypes.c_size_t(len(handled)), 0)
    for folder in writable:
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(add_rule, ruleset, 1, struct.pack("=Qi", files, descriptor), 0)
        os.close(descriptor)
    libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(restrict, ruleset, 0)
    os.close(ruleset)
