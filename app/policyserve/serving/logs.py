"""Turn a policy's `log` argument into a decision log, with its metrics."""

import logging
from typing import TYPE_CHECKING

from policyserve.api import metrics
from policyserve.decisions.rescue import check_rescue_folder
from policyserve.errors import StorageError
from policyserve.policy.function import PolicyFunction
from policyserve.process.installs import explaining_missing
from policyserve.serving.arguments import PolicyArgs
from policyserve.storage import Location, is_bucket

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


def check_log(uri: str, *, is_update: bool) -> None:
    """At the start a bucket only earns a warning: a server must be able to start in an outage."""
    check_rescue_folder()
    try:
        Location.parse(uri).check_writable()
    except StorageError as error:
        if is_update or not is_bucket(uri):
            raise StorageError(f"log: {error}") from error
        logger.warning(f"The decision log will wait in memory until it can be stored. {error}")
