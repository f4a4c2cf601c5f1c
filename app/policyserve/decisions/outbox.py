"""Files on their way to storage. They wait out an outage in memory."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from policyserve.decisions import files
from policyserve.decisions.rescue import logger, rescue
from policyserve.errors import StorageError, summarize
from policyserve.process.backoff import backoff
from policyserve.storage import Location

STOP_PATIENCE_S = 5.0
"""For how long a stop waits for the next file to be stored."""

_RENAMED_AT, _GIVEN_UP_AT = 3, 10


@dataclass(eq=False)
class PendingFile:
    name: str
    content: bytes
    kind: str
    rows: int
    rejections: int = 0
    """How often it has failed although storage took another file since its last try."""
    others_stored: int | None = None


class Outbox:
    """Stores files in a thread. One that fails goes to the back, so it holds up no other."""

    def __init__(self, uri: str, on_done: Callable[[PendingFile, bool], None]) -> None:
        """`on_done` is told of each file that leaves, and whether it is in the log."""
        self._uri, self._on_done = uri, on_done
        self._root: Location | None = None
        self._new: deque[PendingFile] = deque()
        self._failed: deque[PendingFile] = deque()
        self._stored = 0
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="log outbox", daemon=True)
        self._thread.start()

    def put(self, file: PendingFile) -> None:
        with self._changed:
            self._new.append(file)
            self._changed.notify_all()

    def is_behind(self) -> bool:
        """Whether a file still waits for the end of its first try."""
        return bool(self._new)

    def close(self) -> None:
        """What storage will not take in time is left in the rescue folder."""
        ends = time.monotonic() + longest_stop_s()
        with self._changed:
            while self._new or self._failed:
                if not self._changed.wait(min(STOP_PATIENCE_S, ends - time.monotonic())):
                    break
            self._closed, left = True, [*self._failed, *self._new]
            self._changed.notify_all()
        if left:
            self._rescue(left)

    def _run(self) -> None:
        pause, is_out, error = 0.0, False, None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._new, pause)
                self._changed.wait_for(lambda: self._closed or self._new or self._failed)
                if self._closed:
                    return
                queue = self._new or self._failed
            file, rejections = queue[0], queue[0].rejections
            failed_before, error = error is not None, self._store(file)
            if error and not is_out:
                logger.warning(f"The decision log waits in memory. {summarize(error)}")
            is_out |= error is not None
            # Storage works while files are refused one by one, so those earn no pause.
            is_down = error and failed_before and file.rejections == rejections
            if not pause:
                pauses = backoff(0.1, 2.0)
            pause = next(pauses) if is_down else 0.0
            if error and file.rejections < _GIVEN_UP_AT:
                with self._changed:
                    self._failed.append(queue.popleft())
                continue
            if error:
                logger.warning(f"Storage takes other files, but not this one. {summarize(error)}")
                self._rescue([file])
            self._on_done(file, not error)
            with self._changed:
                queue.popleft()
                self._changed.notify_all()
            if is_out and not (error or self._failed):
                is_out = False
                logger.warning("The decision log is being stored again.")

    def _store(self, file: PendingFile) -> Exception | None:
        """A try whose answer was lost may have stored the file, and a store may refuse to
        overwrite it. Then it is looked for, and a writer that may not look uses another name.
        """
        is_renamed = file.rejections >= _RENAMED_AT
        name = files.second_name(file.name) if is_renamed else file.name
        try:
            self._root = self._root or Location.parse(self._uri)  # which may itself need the store
            try:
                (self._root / name).write_bytes(file.content)
            except StorageError:
                if file.others_stored is None or not _holds(self._root / name, file.content):
                    raise
        except Exception as error:  # whatever it is, later files must get their turn
            file.rejections += file.others_stored not in (None, self._stored)
            file.others_stored = self._stored
            return error
        self._stored += 1
        return None

    def _rescue(self, unstored: list[PendingFile]) -> None:
        rescue(self._uri, {it.name: it.content for it in unstored}, sum(it.rows for it in unstored))


def longest_stop_s() -> float:
    return 3 * STOP_PATIENCE_S


def _holds(file: Location, content: bytes) -> bool:
    try:
        return file.read_if_there() == content
    except StorageError:
        return False
