"""The server in a terminal: what it prints, and its main loop."""

import atexit
import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from policyserve.process.signals import stopping_on
from policyserve.serving.launcher.config import Config
from policyserve.serving.launcher.decision_logs import noting_unstored_rows
from policyserve.serving.launcher.following import ConfigFollower
from policyserve.serving.launcher.local_server import LocalServer

logger = logging.getLogger("policyserve")

_TICK_S = 0.5


def run_server(
    config: Config,
    *,
    on_ray: bool = True,
    follower: ConfigFollower | None = None,
    on_ready: Callable[[LocalServer], None] = lambda server: None,
) -> int:
    """Serve until a signal comes."""
    try:
        with (
            noting_unstored_rows() as unstored,
            stopping_on("SIGINT", "SIGTERM", "SIGHUP"),
            _launch(config, on_ray) as server,
        ):
            _print_policies(server)
            on_ready(server)
            logger.info(" ".join([*server.remarks(), "Press Ctrl-C to stop."]))
            while True:
                time.sleep(_TICK_S)
                server.watch()
                if follower and follower.poll(
                    partial(server.update, superseded=follower.has_newer_save)
                ):
                    _print_policies(server)
    except KeyboardInterrupt:
        if unstored:
            logger.error("Stopped, and the decision log is not whole. See above.")
            # On its way out, pyarrow would wait minutes for an upload that gets no answer.
            atexit.register(os._exit, 1)
            return 1
        logger.info("Stopped.")
        return 0


def _launch(config: Config, on_ray: bool) -> AbstractContextManager[LocalServer]:
    if on_ray:
        from policyserve.serving.launcher.on_ray import launch as launch_on_ray

        return launch_on_ray(config)
    from policyserve.serving.launcher.on_uvicorn import launch

    return launch(config)


def _print_policies(server: LocalServer) -> None:
    width = max(map(len, server.policies), default=0)
    lines = [f"Ready at {server.url} (API docs: {server.url}/docs)"]
    lines += [
        f"  {name:<{width}}  version {it.pinned.source.version}  "
        f"POST {server.url}/v1/policies/{name}/"
        + ("act" if it.pinned.source.module_id else "act_agents")
        for name, it in server.policies.items()
    ]
    print("\n".join(lines), flush=True)
