"""Turn a policy's `log` argument into a decision log, with its metrics."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from policyserve.api import metrics
from policyserve.decisions.rescue import EVENT, check_rescue_folder
from policyserve.errors import StorageError
from policyserve.policy.function import PolicyFunction
from policyserve.process.installs import explaining_missing
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import policy_applications
from policyserve.storage import Location

if TYPE_CHECKING:
    from policyserve.decisions.writer import DecisionLog

logger = logging.getLogger("policyserve")


def open_log(
    policy_id: str, function: PolicyFunction, args: PolicyArgs, meter: metrics.Meter
) -> "DecisionLog | None":
    if args.log is None:
        return None
    with explaining_missing("The decision log", storage=True):
        from policyserve.decisions.writer import DecisionLog

    def report(log: DecisionLog) -> None:
        """The first call makes every series, so that those from the log's threads add none."""
        meter.set(metrics.LOG_QUEUE, log.queued_bytes)
        for kind in log.written:
            meter.set(metrics.LOG_WRITTEN, log.written[kind], kind=kind)
            meter.set(metrics.LOG_DROPPED, log.dropped[kind], kind=kind)

    meter.set(metrics.LOG_LIMIT, args.log_queue_bytes)
    limits = args.log_flush_s, args.log_queue_bytes
    report(log := DecisionLog(args.log, policy_id, function, *limits, on_change=report))
    return log


def logging_to(uri: str | None, config: dict[str, Any]) -> dict[str, Any]:
    """The config as `--log` changes it."""
    if uri is not None:
        config = copy.deepcopy(config)
        for args in _policy_args(config):
            args["log"] = uri
    return config


def keeps_a_log(config: dict[str, Any]) -> bool:
    return any(args.get("log") for args in _policy_args(config))


def check_logs(config: dict[str, Any]) -> None:
    """Of the config that a server starts from."""
    given = (args.get("log") for args in _policy_args(config))
    for uri in {uri for uri in given if uri and isinstance(uri, str)}:
        check_log(uri, is_update=False)


def check_log(uri: str, *, is_update: bool) -> None:
    """At the start a bucket only earns a warning: a server must be able to start in an outage."""
    check_rescue_folder()
    try:
        Location.parse(uri).check_writable()
    except StorageError as error:
        if is_update or not uri.lower().startswith(("s3://", "gs://", "gcs://")):
            raise StorageError(f"log: {error}") from error
        logger.warning(f"The decision log will wait in memory until it can be stored. {error}")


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


def _policy_args(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Of a config that has yet to be checked, which is what reports a wrong shape."""
    with suppress(LookupError, TypeError, AttributeError):
        yield from (app["args"] for app in policy_applications(config) if app["args"].keys())
