"""A Serve config on a private Ray cluster on this machine. Import Ray only after it has begun."""

import copy
import http.client
import logging
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from policyserve.decisions import rescue
from policyserve.errors import InputError, ServerError, summarize
from policyserve.process.signals import keeping_handlers
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher import modes
from policyserve.serving.launcher.config import (
    Config,
    check_config,
    check_jobs,
    policy_applications,
)
from policyserve.serving.launcher.decision_logs import keeps_a_log
from policyserve.serving.launcher.following import PartlyUpdatedError, SupersededError
from policyserve.serving.launcher.local_server import (
    LocalServer,
    give_back_memory,
    refuse_no_capacity,
)
from policyserve.serving.launcher.ray_logs import LogFollower
from policyserve.serving.pinning import CACHE_VARIABLE, cache_pin, evict_all_but

logger = logging.getLogger("policyserve")

_DRAIN_S = 60
_POLL_S = 0.1
_LOG_LINES_A_TICK = 10
_LOGICAL_CPUS = 4 * (os.cpu_count() or 1) + 32
_SLOW_START_S = 60
_RESOURCE_KEYS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


class RayServer(LocalServer):
    """Made by `launch`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._running: Config | None = None
        self._submitted: Config | None = None
        self._logs: LogFollower | None = None

    def _prepare(
        self, config: Config, meanwhile: Callable[[Config], None] = lambda it: None
    ) -> Config:
        """Check a config, load what is new in it, and give it with each version pinned."""
        check_config(config)
        refuse_no_capacity(config)
        running = self._running["applications"] if self._running else []
        # Only if they have changed, or a storage outage would hold up a rollback.
        check_jobs({"applications": [it for it in config["applications"] if it not in running]})
        config = copy.deepcopy(config)
        config["http_options"]["host"] = self.bind_address
        for app in config["applications"]:
            app.setdefault("name", "default")  # as Serve does
        # A runtime_env may bring the code that the checkpoint needs, and only Ray can set it up.
        apps = {a["name"]: a for a in policy_applications(config) if not a.get("runtime_env")}
        wanted = {name: PolicyArgs(**app["args"]) for name, app in apps.items()}
        self.policies = self._load(wanted, lambda: meanwhile(config))
        for name, it in self.policies.items():
            cache_pin(it.args, it.pinned)
            apps[name]["args"] = apps[name]["args"] | {"version": it.pinned.source.version}
        return config

    def update(self, config: Config, superseded: Callable[[], bool] = lambda: False) -> None:
        assert self._running is not None
        running, policies = self._running, self.policies
        try:
            prepared = self._prepare(config)
            # What the new config drops goes last, once all else is known to work.
            both = _with_dropped(prepared, running)
            if both != prepared and not _shortage(both):
                self._deploy(both, superseded)
                # It works now, so a newer save must start from it, and not revive the old one.
                with suppress(SupersededError):
                    self._deploy(prepared, superseded)
            else:
                self._deploy(prepared, superseded)
        except SupersededError:
            self.policies = policies
            raise
        except (Exception, SystemExit) as error:
            self.policies = policies
            self._restore(running, error, superseded)
            raise
        self._running = prepared
        evict_all_but((it.args, it.pinned) for it in self.policies.values())
        give_back_memory()

    def start(self, config: Config, node_address: str | None) -> None:
        prepared = self._prepare(config, meanwhile=lambda it: _start_ray(it, node_address))
        self._deploy(prepared, lambda: False)
        self._running, self._logs = prepared, LogFollower(_log_folder() / "serve")

    def remarks(self) -> list[str]:
        slower = "HAProxy is not in use, so requests go through a slower proxy."
        return [slower] * (not modes.uses_haproxy()) + [f"Logs are in {_log_folder() / 'serve'}."]

    def watch(self) -> None:
        from policyserve.serving import ray_private

        lines = self._logs.new_lines() if self._logs else []
        for line in lines[:_LOG_LINES_A_TICK]:
            print(line, file=sys.stderr, flush=True)
        if len(lines) > _LOG_LINES_A_TICK:
            logger.info("... and %d more in the logs.", len(lines) - _LOG_LINES_A_TICK)
        if not ray_private.node_is_alive():
            raise ServerError(f"Ray has stopped. Its logs are in {_log_folder()}.")

    def drain(self) -> None:
        """A replica stores the rest of its decision log only if Serve stops it in good order."""
        if not (self._running and any(map(keeps_a_log, [self._running, self._submitted or {}]))):
            return
        from policyserve.serving import ray_private

        logger.info("Storing the rest of the decision log.")
        ends, has_stopped = time.monotonic() + _DRAIN_S, False
        with suppress(Exception):
            if ray_private.node_is_alive():
                ray_private.deploy(self._running | {"applications": []})
            while not has_stopped and ray_private.node_is_alive() and time.monotonic() < ends:
                time.sleep(_POLL_S)
                has_stopped = not ray_private.applications(_DRAIN_S)
        if self._logs:
            self._logs.new_lines()  # which tells of rows that replicas could not store
        if not has_stopped:
            rescue.logger.error(
                "Replicas did not stop in good order, so the log may lack its last rows."
            )

    def _restore(
        self, running: Config, cause: BaseException, superseded: Callable[[], bool]
    ) -> None:
        """Serve applies each application by itself, and heals none whose update has failed."""
        if self._submitted == running:
            return
        logger.warning("%s Going back to the last config that worked.", summarize(cause))
        try:
            self._deploy(running, superseded)
        except SupersededError:
            raise
        except Exception as error:
            raise PartlyUpdatedError(f"Going back failed too. {summarize(error)}") from error

    def _deploy(self, prepared: Config, superseded: Callable[[], bool]) -> None:
        """Submit what `_prepare` gave, and wait until it all answers."""
        from policyserve.serving import ray_private

        if shortage := _shortage(prepared):
            raise InputError(shortage)
        self._submitted = prepared
        with _explaining_serve():
            ray_private.deploy(prepared)
        names, remind_at = {app["name"] for app in prepared["applications"]}, _later()
        waiting = sorted(names)
        while True:
            time.sleep(_POLL_S)
            with suppress(TimeoutError):  # on a busy machine, Serve is slow and no more
                states = ray_private.applications()
                for name in sorted(names & states.keys()):
                    if states[name].failed:
                        reason = _last_error(states[name].message)
                        raise ServerError(f"{name} did not start: {reason}")
                waiting = [name for name, state in states.items() if state.status != "RUNNING"]
                if states.keys() == names and not waiting:
                    ray_private.wait_for_routes()
                    if self._is_ready():
                        return
            if superseded():
                raise SupersededError
            self.watch()
            if time.monotonic() > remind_at:
                remind_at = _later()
                logger.warning(
                    "Still waiting for %s. Logs are in %s.",
                    ", ".join(waiting) or "/readyz",
                    _log_folder(),
                )

    def _is_ready(self) -> bool:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=10)
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


@contextmanager
def launch(config: Config) -> Iterator[RayServer]:
    """Serve `config` until the block ends, and then leave no process behind.

    It sets Ray's flags in this process's environment, so call it once, before Ray is imported.
    """
    server = RayServer(config)
    host = server.bind_address
    # HAProxy dials the node's address, and replicas listen on `host`.
    node_address = None if host in ("0.0.0.0", "127.0.0.1") else host
    # Short, because HAProxy's socket paths go in it and must fit in about 100 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="ps-", dir="/tmp" if sys.platform == "linux" else None))
    earlier_children = set(psutil.Process().children(recursive=True))
    try:
        modes.set_local_flags(scratch, loopback_node=node_address is None)
        os.environ[CACHE_VARIABLE] = str(scratch)
        server.start(config, node_address)
        yield server
    finally:
        server.drain()
        stop_ray(earlier_children)
        shutil.rmtree(scratch, ignore_errors=True)


def _start_ray(config: Config, node_address: str | None) -> None:
    """With Serve's controller and proxy."""
    import ray

    from policyserve.serving import ray_private
    from policyserve.serving.launcher import cluster_private

    logger.info("Starting Ray ...")
    ray_private.silence_cluster_messages()
    for name in ("ray", "ray.serve"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    setup = cluster_private.worker_setup(loopback=node_address is None)
    try:
        with cluster_private.ignoring_sigterm(), keeping_handlers("SIGTERM"):
            ray.init(
                address="local",
                namespace="serve",
                # Here replicas share the cores, and none waits for a reservation during an update.
                num_cpus=_LOGICAL_CPUS,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"worker_process_setup_hook": setup},
                **({"_node_ip_address": node_address} if node_address else {}),
            )
    except Exception as error:
        raise ServerError(f"Ray did not start: {summarize(error)}") from error
    ray_private.stop_log_monitor()
    with _explaining_serve():
        ray_private.start_serve(config)


@contextmanager
def _explaining_serve() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ServerError(
            f"Ray Serve did not start: {_last_error(str(error))} (logs are in {_log_folder()})."
        ) from error


def stop_ray(spared: set[psutil.Process]) -> None:
    """With every process that it started, HAProxy too."""
    started = set(psutil.Process().children(recursive=True)) - spared
    if "ray" in sys.modules:
        with suppress(Exception):
            from policyserve.serving.launcher import cluster_private

            cluster_private.disconnect()
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, timeout=3)


def _with_dropped(new: Config, old: Config) -> Config:
    """`new`, and those applications of `old` whose name and route it leaves free."""
    names = {app["name"] for app in new["applications"]}
    routes = {app.get("route_prefix", "/") for app in new["applications"]} - {None}
    dropped = [
        app
        for app in old["applications"]
        if app["name"] not in names and app.get("route_prefix", "/") not in routes
    ]
    return new | {"applications": new["applications"] + dropped}


def _shortage(config: Config) -> str | None:
    """Serve would wait for ever for a machine that cannot come."""
    import ray

    offered = ray.cluster_resources()
    for resource, amount in _demand(config).items():
        if amount > offered.get(resource, 0) + 1e-6:
            return (
                f"The config's replicas need {amount:g} {resource}, and this machine has "
                f"{offered.get(resource, 0):g}. Lower num_replicas or ray_actor_options."
            )
    return None


def _demand(config: Config) -> dict[str, float]:
    demand: dict[str, float] = defaultdict(float)
    for application in config["applications"]:
        for deployment in application.get("deployments", []):
            options = deployment.get("ray_actor_options") or {}
            replicas = deployment.get("num_replicas")
            if not isinstance(replicas, int):
                replicas = max(
                    1, (deployment.get("autoscaling_config") or {}).get("min_replicas", 1)
                )
            asked = {kind: options.get(key) for kind, key in _RESOURCE_KEYS.items()}
            for resource, amount in (asked | (options.get("resources") or {})).items():
                demand[resource] += (amount or 0) * replicas
    return demand


def _last_error(message: str) -> str:
    """Serve's messages are tracebacks inside tracebacks."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    ours = [line.partition(": ")[2] for line in lines if line.startswith("policyserve.errors.")]
    return (ours or lines or ["no reason was given"])[-1]


def _log_folder() -> Path:
    from policyserve.serving import ray_private

    return Path(ray_private.log_folder())


def _later() -> float:
    return time.monotonic() + _SLOW_START_S
