"""Follow a config file, and hand on each save once it is whole. Imports no Ray."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from policyserve.errors import InputError, ServerError, summarize
from policyserve.serving.launcher.config import Config, as_config
from policyserve.serving.launcher.decision_logs import logging_to
from policyserve.storage.yaml_file import Document, parse_yaml, read_bytes

logger = logging.getLogger("policyserve")

_SETTLE_S = 0.4
_DOUBT_S = 10
_READ_AT_START = (
    "http_options", "grpc_options", "proxy_location", "tracing_config", "controller_options",
)  # fmt: skip


class SupersededError(ServerError):
    """An update was left unfinished, since a newer save is waiting."""


class PartlyUpdatedError(ServerError):
    """An update failed, and could not be undone."""


class ConfigFollower:
    def __init__(
        self,
        path: str,
        http_options: Mapping[str, Any] | None = None,
        clock: Callable[[], float] = time.monotonic,
        log: str | None = None,
    ) -> None:
        """`http_options` and `log` override the file's."""
        self._path, self._clock, self._log = path, clock, log
        self._is_pipe = Path(path).expanduser().is_fifo()  # it can be read only once
        content = read_bytes(path)
        self._first = self._applied = as_config(parse_yaml(content, path).value, path)
        self.config = logging_to(log, self._first) | {
            "http_options": self._first["http_options"] | dict(http_options or {})
        }
        """The config to start from."""
        self._seen: bytes | str = content
        self._seen_at = clock()
        self._handled = True
        self._announced = False
        self._in_step = True
        """False after a failure, when even the old text is worth applying and confirming."""

    def poll(self, apply: Callable[[Config], None]) -> bool:
        """Call `apply` if a new save is whole, and say whether it was applied. Never raises.

        `apply` must leave the server as it was if it raises, or raise one of the two errors here.
        """
        try:
            config = self._whole_save()
            if config is None:
                return False
            self._handled = True
            return self._apply(config, apply)
        except SupersededError:
            self._in_step = False
            logger.info("The config has changed again.")
        except PartlyUpdatedError as error:
            self._handled, self._in_step = True, False
            logger.error("Partly updated. %s", error)
        except (Exception, SystemExit) as error:  # an env's code may call `sys.exit`
            self._handled, self._in_step = True, False
            logger.error("Not updated; what was serving goes on. %s", summarize(error))
        return False

    def has_newer_save(self) -> bool:
        """For an `apply` that waits, and might wait for ever."""
        try:
            return self._whole_save() is not None
        except InputError:
            return False

    def _apply(self, config: Config, apply: Callable[[Config], None]) -> bool:
        edited = [key for key in _READ_AT_START if config.get(key) != self._first.get(key)]
        restart = f"{', '.join(edited)}: a change needs a restart."
        if self._in_step and _changeable(config) == _changeable(self._applied):
            if edited:
                logger.error("Not updated; what was serving goes on. %s", restart)
            return False
        logger.info("The config has changed.")
        if edited:
            logger.warning("%s The rest does not.", restart)
        fixed = {key: self.config[key] for key in _READ_AT_START if key in self.config}
        apply(fixed | _changeable(logging_to(self._log, config)))
        self._applied, self._in_step = config, True
        return True

    def _whole_save(self) -> Config | None:
        if self._is_pipe:
            return None
        try:
            seen: bytes | str = read_bytes(self._path)
        except InputError as error:
            seen = str(error)
        if seen != self._seen:
            self._seen, self._seen_at = seen, self._clock()
            self._handled = self._announced = False
        if self._handled or self._clock() - self._seen_at < _SETTLE_S:
            return None
        if isinstance(seen, str):
            raise InputError(seen)
        document = parse_yaml(seen, self._path)
        config = as_config(document.value, self._path)
        if not document.has_end_marker and (reason := self._reason_to_wait(document, config)):
            if not self._announced:
                logger.info("%s %s.", self._path, reason)
            self._announced = True
            return None
        # The writer may have finished since the file was read.
        return config if read_bytes(self._path) == seen else None

    def _reason_to_wait(self, document: Document, config: Config) -> str | None:
        """The first half of a config is often a valid config, with fewer policies."""
        may_be_cut = not document.ends_its_line or _lacks_part_of(self._applied, config)
        if may_be_cut and self._clock() - self._seen_at < _DOUBT_S:
            return f"may be half written, so it is applied once it has rested for {_DOUBT_S} s"
        if writer := _writer_of(self._path):
            return f"is applied once process {writer} has finished writing it"
        return None


def _changeable(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in _READ_AT_START}


def _lacks_part_of(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return any(
            key not in new or _lacks_part_of(_names(it) if key == "aliases" else it, new[key])
            for key, it in old.items()
        )
    if isinstance(old, list) and isinstance(new, list):
        return any(all(_lacks_part_of(it, other) for other in _namesakes(it, new)) for it in old)
    return new is None and old is not None


def _names(aliases: Any) -> Any:
    """A split that loses a policy is a promotion or a rollback, which must not wait."""
    return dict.fromkeys(aliases, 0) if isinstance(aliases, dict) else aliases


def _namesakes(item: Any, items: list[Any]) -> list[Any]:
    """Applications and deployments are told apart by name, and plain values by themselves."""
    if isinstance(item, dict):
        return [it for it in items if isinstance(it, dict) and it.get("name") == item.get("name")]
    return [it for it in items if it == item]


def _writer_of(path: str) -> int | None:
    """Only Linux tells a file's mode, and only for processes that we may look into."""
    real = os.path.realpath(os.path.expanduser(path))
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.path == real and getattr(file, "mode", "r") != "r":
                    return process.pid
    return None
