"""`log compact`: merge each day's small files into a few.

Nothing is locked. A file is removed only once files whose names sort after its own hold all its
rows, so neither a kill nor a second run beside this one can remove the last copy of a row.
"""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from policyserve.decisions import files
from policyserve.decisions.files import COLUMNS, MERGED_FROM, LogFile, LoggedPolicy
from policyserve.decisions.reading.listing import fetch_each
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.errors import StorageError
from policyserve.process.progress import reporting

MERGED_BYTES = 32 * 2**20
"""The most that a merged file's rows take in memory."""

_TABLES_AT_ONCE = 256
_REMOVALS_AT_ONCE = 8


def log_compact(
    uri: Uri, *, since: Since = None, where: Where = None, progress: bool = False
) -> dict[str, Any]:
    """Merge a decision log's small files, so that it is quick to read. No row changes.

    It is safe beside servers, readers and other runs of itself, and may be killed at any moment.

    Args:
        since: Take only the files that were written after this time, or this long ago.
        where: Take only the days on which a policy had a decision with these tags.

    Returns:
        How many files were `read`, `written` and `removed`.
    """
    with reporting(progress) as report:
        log = LogReader(uri, report, since, where)
        log.keep_tagged_days()
        compaction = _Compaction(log)
        for names in log.folders.values():
            compaction.merge_folder(names)
    counts = {name: compaction.counts[name] for name in ("read", "written", "removed")}
    return counts | {"skipped_files": log.skipped}


@dataclass
class _FilesToMerge:
    """Files of one origin and one schema, newest first."""

    origin: LoggedPolicy
    names: list[str] = field(default_factory=list)
    tables: list[pa.Table] = field(default_factory=list)
    replaces: set[str] = field(default_factory=set)
    size: int = 0

    def add(self, name: str, file: LogFile, table: pa.Table) -> None:
        self.names.append(name)
        self.tables.append(table)
        self.replaces.update(filter(files.is_merged, file.holds))
        self.size += table.nbytes
        if len(self.tables) == _TABLES_AT_ONCE:  # even a table of one row takes kilobytes
            self.tables = [self.table()]

    def table(self) -> pa.Table:
        return pa.concat_tables(self.tables[::-1]).combine_chunks()


class _Compaction:
    def __init__(self, log: LogReader) -> None:
        self.counts: Counter[str] = Counter()
        self._log, self._total = log, sum(map(len, log.folders.values()))

    def merge_folder(self, names: list[str]) -> None:
        groups: dict[tuple[LoggedPolicy, pa.Schema], _FilesToMerge] = {}
        taken: set[str] = set()
        needless = []
        for name, content in fetch_each(self._log.root, reversed(names)):
            self.counts["read"] += 1
            self._log.report("files read", self.counts["read"], self._total)
            if content is None:
                continue
            if not (found := self._log.use(name, content, taken, _whole)):
                if not self._log.has_skipped(name):
                    needless.append(name)
                continue
            file, table = found
            key = file.origin, table.schema
            if key in groups and groups[key].size + table.nbytes > MERGED_BYTES:
                self._merge(groups.pop(key))
            groups.setdefault(key, _FilesToMerge(file.origin)).add(name, file, table)
        for group in groups.values():
            self._merge(group)
        self._remove(needless)

    def _merge(self, group: _FilesToMerge) -> None:
        if len(group.names) == 1:
            return
        merged = self._log.root / files.merged_name(group.names[0])
        content = files.encode_table(group.origin, group.table(), group.replaces)
        merged.write_bytes(content)
        if merged.read_if_there() not in (content, None):  # None: another run has merged it
            raise StorageError(
                f"{merged} is not as it was written. Remove it: its rows are still where they were."
            )
        self.counts["written"] += 1
        self._remove(group.names)

    def _remove(self, names: Iterable[str]) -> None:
        threads = ThreadPoolExecutor(_REMOVALS_AT_ONCE)
        try:
            for _ in threads.map(lambda name: (self._log.root / name).remove(), names):
                self.counts["removed"] += 1
        finally:
            threads.shutdown(cancel_futures=True)


def _whole(file: LogFile) -> tuple[LogFile, pa.Table]:
    files.time_of(file.identity)  # a name that no server gave has no place in the order
    return file, file.read([*COLUMNS[file.kind], MERGED_FROM])
