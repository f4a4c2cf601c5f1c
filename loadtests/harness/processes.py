"""Servers in child processes, for as long as a `with` block lasts."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import psutil

from harness.trials import Refused

_START_TIMEOUT_S = 600


class DidNotStart(Exception):
    pass


@contextmanager
def running(
    command: Sequence[object], env: Mapping[str, str], ask: Callable[[], object] | None = None
) -> Iterator[psutil.Process]:
    """Waits until `ask` gets an answer or, without one, for a line that starts with `Ready`."""

    def is_ready() -> bool:
        if ask is None:
            return "\nReady" in "\n" + log.read_text()
        with suppress(OSError, HTTPException, Refused):
            ask()
            return True
        return False

    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        child = psutil.Popen(
            [str(part) for part in command],
            env={**os.environ, "PYTHONPATH": path, **env},
            stdout=file,
            stderr=subprocess.STDOUT,
        )
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not is_ready():
                if child.poll() is not None or time.monotonic() > deadline:
                    raise DidNotStart(log.read_text()[-6000:].strip())
                time.sleep(0.05)
            yield child
        finally:
            _stop(child)


def scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))


def replicas(root: psutil.Process, application: str) -> list[psutil.Process]:
    found = []
    for process in root.children(recursive=True):
        with suppress(psutil.Error):
            if f"ServeReplica:{application}:" in " ".join(process.cmdline()):
                found.append(process)
    return found


def resident_mb(processes: Sequence[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 2**20


def _stop(child: psutil.Popen) -> None:
    with suppress(psutil.Error):
        family = [child, *child.children(recursive=True)]
        child.terminate()
        psutil.wait_procs([child], timeout=15)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
