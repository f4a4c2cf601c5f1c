"""The server in a terminal: what it prints, its main loop, and its signals."""

import json
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import NoReturn

from policyserve.errors import ServerError
from policyserve.serving.launcher import modes
from policyserve.serving.launcher.config import Config
from policyserve.serving.launcher.following import ConfigFollower
from policyserve.serving.launcher.on_ray import LocalServer, launch

logger = logging.getLogger("policyserve")

_TICK_S = 0.5
_LOG_LINES_A_TICK = 10
_LOG_FIELDS = ("asctime", "event", "request_id", "path", "status", "code", "exception", "stack")
_HEALTH_PERIOD_S = 10


def run_server(
    config: Config,
    *,
    follower: ConfigFollower | None = None,
    on_ready: Callable[[LocalServer], None] = lambda server: None,
) -> int:
    """Serve until a signal comes."""
    try:
        with _stopping_on_signals(), launch(config) as server:
            _print_policies(server)
            if not modes.uses_haproxy():
                logger.warning("HAProxy is not in use, so requests go through a slower proxy.")
            on_ready(server)
            _stay_up(server, follower)
    except KeyboardInterrupt:
        logger.info("Stopped.")
        return 0


def _stay_up(server: LocalServer, follower: ConfigFollower | None) -> NoReturn:
    from policyserve.serving import ray_private

    folder = Path(ray_private.log_folder(), "serve")
    logger.info("Logs are in %s. Press Ctrl-C to stop.", folder)
    logs, checked_at = _LogFollower(folder), time.monotonic()
    while True:
        time.sleep(_TICK_S)
        lines = logs.new_lines()
        for line in lines[:_LOG_LINES_A_TICK]:
            print(_shortened(line), file=sys.stderr, flush=True)
        if len(lines) > _LOG_LINES_A_TICK:
            logger.info("... and %d more in the logs.", len(lines) - _LOG_LINES_A_TICK)
        if follower and follower.poll(lambda it: server.update(it, follower.has_newer_save)):
            _print_policies(server)
        if time.monotonic() - checked_at > _HEALTH_PERIOD_S:
            checked_at = time.monotonic()
            if not ray_private.node_is_alive():
                raise ServerError(f"Ray has stopped. Its logs are in {folder.parent}.")


def _print_policies(server: LocalServer) -> None:
    width = max(map(len, server.policies), default=0)
    lines = [f"Ready at {server.url} (API docs: {server.url}/docs)"]
    lines += [
        f"  {name:<{width}}  version {it.pinned.source.version}  "
        f"POST {server.url}/v1/policies/{name}/act"
        for name, it in server.policies.items()
    ]
    print("\n".join(lines), flush=True)


class _LogFollower:
    """Our own records among those that replicas write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets = {path: path.stat().st_size for path in folder.glob("replica_*.log")}

    def new_lines(self) -> list[str]:
        lines = []
        for path in self._folder.glob("replica_*.log"):
            try:
                size, offset = path.stat().st_size, self._offsets.get(path, 0)
                if size == offset:
                    continue
                with path.open("rb") as file:
                    file.seek(offset if size > offset else 0)  # it shrinks when it is rotated
                    whole, _, unfinished = file.read().rpartition(b"\n")
                    self._offsets[path] = file.tell() - len(unfinished)
            except OSError:
                continue
            lines += [line for line in whole.splitlines() if b'"event": "request_failed"' in line]
        return [line.decode(errors="replace") for line in lines]


def _shortened(line: str) -> str:
    try:
        record = json.loads(line)
    except ValueError:
        return line
    return json.dumps({field: record[field] for field in _LOG_FIELDS if field in record})


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    names = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
    # `nohup` has asked for hang-ups to be ignored.
    names = [n for n in names if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]

    def stop(number: int, frame: FrameType | None) -> None:
        for name in names:  # a second Ctrl-C must not cut the clean-up short
            signal.signal(name, signal.SIG_IGN)
        raise KeyboardInterrupt

    previous = {name: signal.signal(name, stop) for name in names}
    try:
        yield
    finally:
        for name, handler in previous.items():
            signal.signal(name, handler)
