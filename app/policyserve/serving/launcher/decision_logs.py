"""The decision logs that a config names, and whether they got all their rows."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from policyserve.decisions.rescue import EVENT
from policyserve.serving.launcher.config import Config, policy_applications
from policyserve.serving.logs import check_log, logger


def logging_to(uri: str | None, config: Config) -> Config:
    """The config as `--log` changes it."""
    if uri is not None:
        config = copy.deepcopy(config)
        for args in _policy_args(config):
            args["log"] = uri
    return config


def keeps_a_log(config: Config) -> bool:
    return any(args.get("log") for args in _policy_args(config))


def check_logs(config: Config) -> None:
    """Of the config that a server starts from."""
    given = (args.get("log") for args in _policy_args(config))
    for uri in {uri for uri in given if uri and isinstance(uri, str)}:
        check_log(uri, is_update=False)


@contextmanager
def noting_unstored_rows() -> Iterator[list[logging.LogRecord]]:
    """Gives a list that gains each report of rows that have not reached a log."""
    reports: list[logging.LogRecord] = []

    def note(record: logging.LogRecord) -> bool:
        if getattr(record, "event", None) == EVENT and record.levelno >= logging.ERROR:
            reports.append(record)
        return True

    logger.addFilter(note)
    try:
        yield reports
    finally:
        logger.removeFilter(note)


def _policy_args(config: Config) -> Iterator[dict[str, Any]]:
    """Of a config that has yet to be checked, which is what reports a wrong shape."""
    with suppress(LookupError, TypeError, AttributeError):
        yield from (app["args"] for app in policy_applications(config) if app["args"].keys())
