"""Read each of a log's rows once, while its files are being written, merged and expired."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from policyserve.decisions.files import (
    DECISIONS,
    REFUSALS,
    LogFile,
    LoggedPolicy,
    identity,
    is_merged,
    stamp,
)
from policyserve.decisions.reading.listing import fetch_each, list_files, list_log
from policyserve.decisions.reading.where import TagFilter, Where
from policyserve.errors import InputError, summarize
from policyserve.process.progress import Report
from policyserve.storage import Location

logger = logging.getLogger("policyserve")

T = TypeVar("T")
Uri = str | os.PathLike[str]
Since = datetime | timedelta | str | None

_FOLDERS_FOR_A_HINT = 4
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


class LogReader:
    def __init__(self, uri: Uri, report: Report, since: Since = None, where: Where = None) -> None:
        self.root = Location.parse(uri)
        self.since = _read_since(since)
        self.where = TagFilter(where)
        self.report = report
        self.folders = list_log(self.root, self.since)
        self._skipped: set[str] = set()

    @property
    def skipped(self) -> list[str]:
        """The files that were damaged, or expired before their turn."""
        return sorted(str(self.root / name) for name in self._skipped)

    def has_skipped(self, name: str) -> bool:
        return name in self._skipped

    def policies(self, kind: str = DECISIONS) -> list[str]:
        filled = (folder for folder, names in self.folders.items() if names)
        return sorted({it.split("/")[1] for it in filled if it.startswith(f"{kind}/")})

    def newest(self, policy: str, argument: str) -> LoggedPolicy:
        """Of the last decisions that were logged under an ID."""
        for folder, names in reversed(self.folders.items()):
            if f"{folder}/".startswith(f"{DECISIONS}/{policy}/"):
                for origin in self._read(folder, names[::-1], lambda file: file.origin):
                    if origin:
                        return origin
        if policy in self.policies(REFUSALS):
            raise InputError(
                f"{argument}: {policy} refused every request that is in the log, so it has no "
                f"decisions. Their error codes are in {self.root / REFUSALS / policy}."
            )
        others = [name for name in self.policies() if name != policy]
        raise InputError(
            f"{argument}: expected an ID that has decisions in the log"
            f"{f' since {self.since:%Y-%m-%d %H:%M:%S %Z}' if self.since else ''}, one of "
            f"{others}, received {policy!r}. A policy is logged by its ID, and not by an alias."
        )

    def keep_tagged_days(self) -> None:
        """`where` for a reader of whole files, in which the rows of all tags are mixed."""
        if not self.where:
            return

        def matches(file: LogFile) -> bool:
            return bool(self.where.accepts(file.read(["tags"])["tags"]).any())

        days = {
            folder.partition("/")[2]
            for folder, names in self.folders.items()
            if folder.startswith(DECISIONS) and any(self._read(folder, names, matches))
        }
        if not days:
            raise self.nothing_matches()
        self.folders = {k: it for k, it in self.folders.items() if k.partition("/")[2] in days}

    def nothing_matches(self) -> InputError:
        """For a `where` that took nothing. It shows some of the newest tags, as a hint."""
        newest = [it for it in reversed(self.folders.items()) if it[0].startswith(DECISIONS)]
        seen: set[str] = set()
        for folder, names in newest[:_FOLDERS_FOR_A_HINT]:
            for rows in self._read(folder, names[-1:], lambda file: file.read(["tags"])):
                for tags in rows["tags"].drop_null()[:1000].to_pylist() if rows else ():
                    seen.update(f"{name}={value}" for name, value in tags)
        hint = f"Its newest decisions have {sorted(seen)[:8]}" if seen else "Callers give them"
        return InputError(
            f"where: no episode in {self.root}{' since that time' if self.since else ''} has "
            f"{self.where}. {hint} as `tags` of `act`."
        )

    def each(self, use: Callable[[LogFile], T | None]) -> Iterator[T]:
        """What `use` makes of every sound file, day by day, and in it module by module."""
        done, total = 0, sum(map(len, self.folders.values()))
        for folder, names in self.folders.items():
            for made in self._read(folder, names, lambda file: [*map(use, file.by_module())]):
                done += 1
                self.report("files read", done, max(done, total))
                yield from (it for it in made or () if it is not None)

    def recent(self, rows: pa.Table) -> pa.Table:
        """A file may begin before `since`."""
        return rows.filter(pc.field("time") >= self.since) if self.since else rows

    def use(
        self, name: str, content: bytes, taken: set[str], use: Callable[[LogFile], T]
    ) -> T | None:
        """Of a file, less its rows that are `taken`, which it adds to. None if it is damaged."""
        try:
            file = LogFile(name.partition("/")[0], str(self.root / name), content, taken)
            made = None if file.is_needless else use(file)
        except LogFile.DAMAGE as error:
            self._skip(name, f"is damaged and was skipped ({summarize(error)})")
            return None
        taken |= file.holds
        return made

    def _read(
        self, folder: str, names: list[str], use: Callable[[LogFile], T | None]
    ) -> Iterator[T | None]:
        """A merged file is stored before those that it replaces are removed. So rows that left
        before their turn, or even while the folder was being listed, are in a later listing.
        """
        earliest = stamp(self.since) if self.since else ""
        taken: set[str] = set()
        tried: set[str] = set()
        gone: list[str] = []
        while True:
            tried.update(names)
            for name, content in fetch_each(
                self.root, [n for n in names if n not in self._skipped]
            ):
                if content is None:
                    gone.append(name)
                yield None if content is None else self.use(name, content, taken, use)
            names = [
                name
                for name in list_files(self.root, folder)
                if name.rpartition("/")[0] == folder
                and is_merged(name)
                and name not in tried
                and identity(name) >= earliest
            ]
            if not names:
                break
        for name in gone:
            if identity(name) not in taken:
                self._skip(name, "was removed while the log was being read, and was skipped")

    def _skip(self, name: str, what: str) -> None:
        logger.warning(f"warning: {self.root / name} {what}.")
        self._skipped.add(name)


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
