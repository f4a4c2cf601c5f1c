"""Find a log's files and read them one by one, passing over those that are damaged."""

import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from policyserve.decisions.files import DECISIONS, REWARDS, LogFile, Origin, stamp
from policyserve.decisions.reading.progress import Report
from policyserve.errors import InputError, summarize
from policyserve.storage import Location

logger = logging.getLogger("policyserve")

T = TypeVar("T")
Uri = str | os.PathLike[str]
Since = datetime | timedelta | str | None

_AT_ONCE = 4
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


class LogReader:
    def __init__(self, uri: Uri, report: Report, since: Since = None) -> None:
        self.root = Location.parse(uri)
        self.since = _read_since(since)
        self.report = report
        self.skipped: list[str] = []
        # Rewards first: then none is listed whose decision a running server had yet to store.
        names = [name for kind in (REWARDS, DECISIONS) for name in self._list(kind)]
        if not names:
            raise InputError(
                f"{self.root} holds no decision log. Give the URI that `serve --log` was given. A "
                "server stores its first rows a few seconds after it answers."
            )
        earliest = stamp(self.since) if self.since else ""
        self._names = sorted((name for name in names if _time(name) >= earliest), key=_time)

    def policies(self) -> list[str]:
        return sorted({name.split("/")[1] for name in self._names if name.startswith(DECISIONS)})

    def newest(self, policy: str, argument: str) -> Origin:
        """Of the last decisions that were logged under an ID."""
        own = [name for name in self._names if name.startswith(f"{DECISIONS}/{policy}/")]
        for name in reversed(own):
            if origin := self._use(name, lambda file: file.origin):
                return origin
        others = [name for name in self.policies() if name != policy]
        raise InputError(
            f"{argument}: expected an ID that has decisions in the log"
            f"{f' since {self.since:%Y-%m-%d %H:%M:%S %Z}' if self.since else ''}, one of "
            f"{others}, received {policy!r}. The log knows no aliases."
        )

    def each(self, use: Callable[[LogFile], T | None]) -> Iterator[T]:
        """What `use` makes of every sound file, oldest first. It is called in threads."""
        names = [name for name in self._names if str(self.root / name) not in self.skipped]
        for done, made in enumerate(_read_ahead(lambda name: self._use(name, use), names), 1):
            self.report("files read", done, len(names))
            if made is not None:
                yield made
        self.skipped.sort()

    def _list(self, kind: str) -> list[str]:
        return [
            f"{kind}/{path}"
            for path, entry in (self.root / kind).listing(recursive=True).items()
            if path.endswith(".parquet") and not entry.is_dir and "/." not in f"/{path}"
        ]

    def _use(self, name: str, use: Callable[[LogFile], T]) -> T | None:
        where = self.root / name
        content = where.read_bytes()  # an outage is no damage, and must not pass for it
        try:
            return use(LogFile(name.partition("/")[0], str(where), content))
        except LogFile.DAMAGE as error:
            logger.warning(f"warning: {where} is damaged and was skipped ({summarize(error)}).")
            self.skipped.append(str(where))
            return None


def _time(name: str) -> str:
    return name.rpartition("/")[2]


def _read_ahead(read: Callable[[str], T], names: Iterable[str]) -> Iterator[T]:
    """`Executor.map` would read them all, however slowly they are used."""
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        pending: deque[Future[T]] = deque()
        for name in names:
            pending.append(threads.submit(read, name))
            if len(pending) > _AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _read_since(since: Since) -> datetime | None:
    try:
        if isinstance(since, str) and (ago := re.fullmatch(r"(\d+)([smhd])", since)):
            since = timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        if isinstance(since, timedelta):
            return datetime.now(UTC) - since
        if since is None:
            return None
        time = since if isinstance(since, datetime) else datetime.fromisoformat(since)
        return time.astimezone(UTC)
    except (ValueError, TypeError, OverflowError):
        raise InputError(
            "since: expected a time such as 2030-01-31T09:00Z, or an age such as 90s, 30m, 12h or "
            f"7d, received {since!r:.80}."
        ) from None
