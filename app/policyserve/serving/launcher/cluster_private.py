"""The private APIs of Ray that keep the launcher's own cluster to itself."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import ray


@contextmanager
def ignoring_sigterm() -> Iterator[None]:
    """What starts in this block leaves SIGTERM to the launcher, as Ray has it leave Ctrl-C.

    systemd signals every process at once, and replicas need the rest of Ray to stop in good order.
    """
    if sys.platform != "linux":  # elsewhere Ray's reaper ends orphans with it
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def worker_setup(*, loopback: bool) -> Callable[[], None]:
    """Ray's `worker_process_setup_hook`. It is sent by value, for a runtime_env that lacks us."""

    def on_loopback(module_name: str, name: str) -> None:
        module = import_module(module_name)
        add_port = getattr(module, name)

        def add_local_port(server: Any, address: str) -> Any:
            return add_port(server, address.replace("[::]", "127.0.0.1"))

        setattr(module, name, add_local_port)

    def set_up() -> None:
        if sys.platform == "linux":
            # Not blocked or ignored, which an env's own processes would inherit.
            utils: Any = import_module("ray._private.utils")
            utils.set_sigterm_handler = lambda handler: None
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if loopback:  # Serve has no setting for its gRPC ports, or for that of HAProxy's metrics
            metrics = import_module("ray._private.authentication.http_token_authentication")
            metrics.start_metrics_wsgi_server.__defaults__ = ("127.0.0.1", False)
            on_loopback("ray.serve._private.replica", "add_port_to_grpc_server")
            on_loopback("ray.serve._private.default_impl", "add_grpc_address")

    return set_up


def disconnect() -> None:
    """The caller kills the processes. Ray would wait for each to heed a SIGTERM."""
    if node := ray._private.worker._global_node:
        node.all_processes.clear()
    ray.shutdown()
