"""The folder for files that storage would not take, and how an operator hears of it."""

import logging
import os
import tempfile
import threading
from collections.abc import Mapping

from policyserve.errors import StorageError, summarize
from policyserve.storage import Location

RESCUE_VARIABLE = "POLICYSERVE_LOG_RESCUE"
EVENT = "decision_log"

logger = logging.LoggerAdapter(logging.getLogger("policyserve"), {"event": EVENT})
"""What a log's writer says. An error means that rows have not reached the log, and never will."""

_folders: dict[str, Location] = {}
_lock = threading.Lock()


def rescue(uri: str, files: Mapping[str, bytes], rows: int) -> None:
    """The policies of one process that share a log also share a folder."""
    try:
        with _lock:
            if uri not in _folders:
                _folders[uri] = Location.parse(_new_folder())
        for name, content in files.items():
            (_folders[uri] / name).write_bytes(content)
    except (StorageError, OSError) as error:
        logger.error(f"Up to {rows:,} rows of the decision log are lost. {summarize(error)}")
    else:
        logger.error(
            f"Storage did not take {rows:,} rows of the decision log. They are in "
            f"{_folders[uri]}: copy what it holds into the log's folder."
        )


def check_rescue_folder() -> None:
    if place := os.environ.get(RESCUE_VARIABLE):
        try:
            os.rmdir(_new_folder())
        except OSError as error:
            raise StorageError(
                f"{RESCUE_VARIABLE}: cannot write to {place} ({summarize(error)}). A decision log "
                "needs that folder, for a stop during an outage. Make it, or on Kubernetes mount "
                "a volume there, as deploy/overlays/decision-log does."
            ) from error


def _new_folder() -> str:
    return tempfile.mkdtemp(prefix="policyserve-log-", dir=os.environ.get(RESCUE_VARIABLE) or None)
