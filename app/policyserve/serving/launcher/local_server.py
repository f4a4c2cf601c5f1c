"""A server that this process has started, on Ray or without it."""

import ctypes
import gc
import logging
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from policyserve.errors import InputError
from policyserve.serving import exposure
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import Config
from policyserve.serving.launcher.preflight import Loaded, preflight
from policyserve.serving.logs import check_log

logger = logging.getLogger("policyserve")


class LocalServer(ABC):
    def __init__(self, config: Config) -> None:
        """Raises if the config's address cannot be had, or would be open to anyone."""
        options = config["http_options"]
        self.bind_address, self.port = exposure.resolve_host(options["host"]), options["port"]
        exposure.check_exposure(self.bind_address)
        exposure.check_port(self.bind_address, self.port)
        self.host = "127.0.0.1" if self.bind_address == "0.0.0.0" else self.bind_address
        self.url = f"http://{self.host}:{self.port}"
        self.policies: dict[str, Loaded] = {}
        """Those that were loaded here, which leaves out any with a `runtime_env`."""

    @abstractmethod
    def update(self, config: Config, superseded: Callable[[], bool] = lambda: False) -> None:
        """Serve `config`, or raise and serve what ran before."""

    @abstractmethod
    def watch(self) -> None:
        """Called about twice a second. Raises a ServerError if the server has died."""

    def remarks(self) -> list[str]:
        """What its operator should know once it is up."""
        return []

    def _load(
        self, wanted: Mapping[str, PolicyArgs], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[str, Loaded]:
        """A policy whose arguments have not changed keeps its weights."""
        kept = {name: it for name, it in self.policies.items() if wanted.get(name) == it.args}
        fresh = {name: args for name, args in wanted.items() if name not in kept}
        # Only a new place is tried, or a storage outage would hold up a rollback.
        known = {it.args.log for it in self.policies.values()}
        for uri in {args.log for args in fresh.values()} - known if known else ():
            if uri:
                check_log(uri, is_update=True)
        if fresh:
            logger.info("Loading %s ...", ", ".join(fresh))
        loaded = preflight(fresh, meanwhile, kept)
        for name, it in loaded.items():
            for note in it.pinned.notes:
                logger.warning("%s: %s", name, note)
        return {name: kept.get(name) or loaded[name] for name in wanted}


def refuse_no_capacity(config: Config) -> None:
    if config.get("target_capacity") == 0:
        raise InputError("target_capacity: 0 would stop every policy. Give more, or remove it.")


def give_back_memory() -> None:
    """That of policies that are no longer served."""
    # A policy's parts refer to one another, and Python collects by count of objects, not by size.
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # which keeps freed blocks of under 32 MB for itself
        ctypes.CDLL(None).malloc_trim(0)
