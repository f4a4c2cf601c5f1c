"""Files on their way to storage. They wait out an outage in memory."""

import logging
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from policyserve.errors import StorageError
from policyserve.storage import Location

logger = logging.getLogger("policyserve")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0


class Letter(NamedTuple):
    name: str
    content: bytes
    kind: str
    rows: int


class Outbox:
    """Stores files in order, in a thread. A second try has the same name, so it adds no copy."""

    def __init__(self, uri: str, on_stored: Callable[[Letter], None]) -> None:
        self._uri = uri
        self._on_stored = on_stored
        self._waiting: deque[Letter] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="log outbox", daemon=True)
        self._thread.start()

    def put(self, letter: Letter) -> None:
        with self._changed:
            self._waiting.append(letter)
            self._changed.notify_all()

    def close(self, patience_s: float) -> None:
        """What storage will not take in time is left on the local disk."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, patience_s)
            self._closed, left = True, list(self._waiting)
            self._changed.notify_all()
        if not left:
            return
        rows = sum(letter.rows for letter in left)
        try:
            folder = Location.parse(tempfile.mkdtemp(prefix="policyserve-log-"))
            for letter in left:
                (folder / letter.name).write_bytes(letter.content)
        except (StorageError, OSError) as error:
            logger.error(f"The last {rows:,} rows of the decision log are lost. {error}")
        else:
            logger.error(
                f"Storage did not take the last {rows:,} rows of the decision log. They are in "
                f"{folder}: copy what it holds into the log's folder."
            )

    def _run(self) -> None:
        root, pause = None, 0.0
        while True:
            with self._changed:
                if pause:
                    self._changed.wait_for(lambda: self._closed, pause)
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                letter = self._waiting[0]
            try:
                root = root or Location.parse(self._uri)  # which may itself need the store
                (root / letter.name).write_bytes(letter.content)
            except StorageError as error:
                if not pause:
                    logger.warning(f"The decision log waits in memory. {error}")
                pause = min(2 * pause or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
                continue
            if pause:
                logger.warning("The decision log is being stored again.")
            pause = 0.0
            self._on_stored(letter)
            with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()
