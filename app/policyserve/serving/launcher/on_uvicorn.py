"""A Serve config in this process, with no Ray. uvicorn has a thread, so no load stops it."""

import asyncio
import gc
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from policyserve.api.aliases import Aliases, mixes_spaces
from policyserve.api.front.install import put_in_front
from policyserve.api.front.listener import BoundedServer, raise_file_limit
from policyserve.api.metrics import Meter
from policyserve.errors import InputError, ServerError, summarize
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.exposure import listen
from policyserve.serving.hosting import MOST_ONGOING, MOST_QUEUED, HostedPolicy
from policyserve.serving.launcher.config import (
    GATEWAY,
    POLICY,
    Config,
    aliases_of,
    builder_of,
    check_config,
    policy_applications,
)
from policyserve.serving.launcher.local_server import (
    LocalServer,
    give_back_memory,
    refuse_no_capacity,
)
from policyserve.serving.local_fleet import LocalFleet

logger = logging.getLogger("policyserve")

_STOP_S = 10
_KEEP_ALIVE_S = 90  # as on Ray Serve
_SHARE_OF_FILES = 0.75  # for connections; the rest are for the decision log and for updates
_TLS_OPTIONS = ("ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs")


class UvicornServer(LocalServer):
    """Made by `launch`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        check_config(config, on_ray=False)
        options = config["http_options"]
        self._fleet = LocalFleet()
        self._hosted: dict[str, HostedPolicy] = {}
        self._placements: dict[str, tuple[str, float]] = {}
        settings = uvicorn.Config(
            self._fleet,
            root_path=options.get("root_path") or "",
            timeout_keep_alive=options.get("keep_alive_timeout_s") or _KEEP_ALIVE_S,
            timeout_graceful_shutdown=_STOP_S,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            **{name: options[name] for name in _TLS_OPTIONS if options.get(name)},
        )
        try:
            settings.load()
        except OSError as error:
            problem = f"http_options: cannot use the TLS key and certificate ({summarize(error)})."
            raise InputError(problem) from None
        put_in_front(settings, self._fleet.taker, self._fleet.app)
        if settings.is_ssl:
            self.url = self.url.replace("http", "https", 1)
        self._uvicorn = BoundedServer(settings, int(_SHARE_OF_FILES * raise_file_limit()))
        self._loop = (settings.get_loop_factory() or asyncio.new_event_loop)()
        self._listeners: list[socket.socket] = []
        self._thread = threading.Thread(target=self._run, name="uvicorn", daemon=True)

    def update(self, config: Config, superseded: Callable[[], bool] = lambda: False) -> None:
        check_config(config, on_ray=False)
        refuse_no_capacity(config)
        _check_what_needs_ray(config)
        apps = {app["name"]: app for app in policy_applications(config)}
        policies = self._load({name: PolicyArgs(**app["args"]) for name, app in apps.items()})
        placements = {name: _placement(policies[name].args, app) for name, app in apps.items()}
        hosted: dict[str, HostedPolicy] = {}
        aliases = aliases_of(config)
        try:
            for name, it in policies.items():
                if it is self.policies.get(name) and placements[name] == self._placements[name]:
                    hosted[name] = self._hosted[name]
                else:
                    meter, placement = Meter(policy=name), placements[name]
                    hosted[name] = HostedPolicy(name, it.args, it.pinned, meter, *placement)
            _check_splits(aliases, hosted)
        except BaseException:
            self._call(self._fleet.retire(set(hosted.values()) - set(self._hosted.values())))
            raise
        for name, app in apps.items():
            hosted[name].lane.limit(_most_requests(app))
        self._call(self._fleet.switch(hosted, aliases))
        self.policies, self._hosted, self._placements = policies, hosted, placements
        # A long queue sets off full collections, and with torch loaded each takes 300 ms.
        gc.freeze()

    def start(self) -> None:
        self._listeners.append(listen(self.bind_address, self.port))
        self._thread.start()
        while not self._uvicorn.started:
            self.watch()
            time.sleep(0.005)

    def watch(self) -> None:
        if not self._thread.is_alive():
            raise ServerError(f"The server at {self.url} has stopped.")
        if self._fleet.has_garbage:
            self._fleet.has_garbage = False
            gc.unfreeze()
            give_back_memory()
            gc.freeze()

    def stop(self) -> None:
        """Requests that have begun are answered first."""
        gc.unfreeze()
        self._uvicorn.should_exit = True
        if self._thread.ident is not None:
            self._thread.join()
        self._call(self._fleet.close())
        self._loop.close()

    def _run(self) -> None:
        self._loop.run_until_complete(self._uvicorn.serve(self._listeners))

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(work, self._loop).result()
        else:
            self._loop.run_until_complete(work)


@contextmanager
def launch(config: Config) -> Iterator[UvicornServer]:
    """Serve `config` until the block ends."""
    server = UvicornServer(config)
    try:
        server.update(config)
        server.start()
        yield server
    finally:
        server.stop()


def _check_splits(aliases: Aliases, hosted: dict[str, HostedPolicy]) -> None:
    for alias, weights in aliases.items():
        sharing = [name for name, weight in weights.items() if weight]
        if mixes_spaces(hosted[name].app.policy_description for name in sharing):
            raise InputError(
                f"aliases.{alias}: the spaces of {sharing} differ. Give weight only to "
                "policies of one env."
            )


def _check_what_needs_ray(config: Config) -> None:
    for app in config["applications"]:
        name, deployment = app.get("name", "default"), _deployment(app)
        options = deployment.get("ray_actor_options") or {}
        if builder_of(app) not in (GATEWAY, POLICY):
            logger.warning("%s is left out: without Ray, only policies are served.", name)
        elif app.get("runtime_env") or options.get("runtime_env"):  # it could change the actions
            raise InputError(
                f"{name}: a runtime_env needs Ray. Remove it, and give this process what it "
                "would set up."
            )
        elif builder_of(app) == POLICY and (
            deployment.get("num_replicas") not in (None, 1) or deployment.get("autoscaling_config")
        ):
            logger.warning("%s has one replica: more need Ray.", name)


def _deployment(app: Config) -> Config:
    return next(iter(app.get("deployments", ())), {})


def _placement(args: PolicyArgs, app: Config) -> tuple[str, float]:
    """The device and the cores that a replica on Ray would have."""
    options = _deployment(app).get("ray_actor_options") or {}
    on_gpu = options.get("num_gpus") and args.device != "cpu"
    return "cuda" if on_gpu else "cpu", options.get("num_cpus") or 0


def _most_requests(app: Config) -> float:
    deployment = _deployment(app)
    queued: int = deployment.get("max_queued_requests") or MOST_QUEUED
    ongoing: int = deployment.get("max_ongoing_requests") or MOST_ONGOING
    return math.inf if queued < 0 else ongoing + queued
