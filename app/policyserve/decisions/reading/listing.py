"""Find a log's files, and fetch them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime

from policyserve.decisions import files
from policyserve.errors import InputError, StorageError
from policyserve.storage import Location
from policyserve.storage.store import Entry

Folders = dict[str, list[str]]
"""The files of each `KIND/POLICY/DAY`, oldest first. All are paths from the log's root.

A day that seems empty is there too, since its files may have been merged as it was listed.
"""

_AT_ONCE = 4


def list_log(root: Location, since: datetime | None) -> Folders:
    """The files that may have rows from `since` on. No earlier day is listed."""
    first_day, earliest = (files.day(since), files.stamp(since)) if since else ("", "")
    folders: Folders = defaultdict(list)
    is_a_log = False
    # Decisions last: then no reward is listed whose decision a running server had yet to store.
    for kind in (files.REWARDS, files.REFUSALS, files.DECISIONS):
        places = [kind]
        if since and root.lists_folders:
            days = [
                f"{kind}/{policy.name}/{day.name}"
                for policy in (root / kind).folders()
                for day in policy.folders()
            ]
            places = [day for day in days if day.rpartition("/")[2] >= first_day]
            folders |= {day: [] for day in places}
            is_a_log |= bool(days)
        for name, entry in (it for place in places for it in _entries(root, place)):
            if _is_log_file(name, entry):
                is_a_log = True
                if files.identity(name) >= earliest:
                    folders[name.rpartition("/")[0]].append(name)
            elif entry.is_dir and name.count("/") == 2:
                folders.setdefault(name, [])
    if not is_a_log:
        raise InputError(
            f"{root} holds no decision log. Give the URI that `serve --log` was given. A "
            "server stores its first rows a few seconds after it answers."
        )
    return dict(sorted(folders.items(), key=lambda item: item[0].split("/")[::-1]))


def list_files(root: Location, folder: str) -> list[str]:
    return [name for name, entry in _entries(root, folder) if _is_log_file(name, entry)]


def _entries(root: Location, folder: str) -> list[tuple[str, Entry]]:
    found = (root / folder).listing(recursive=True)
    return [(f"{folder}/{path}", found[path]) for path in sorted(found)]


def _is_log_file(name: str, entry: Entry) -> bool:
    return name.endswith(".parquet") and not entry.is_dir and "/." not in name


def fetch_each(root: Location, names: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
    """Each file's content, or None if it has gone. An outage raises.

    `Executor.map` would fetch them all, however slowly they are used.
    """
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        pending: deque[Future[tuple[str, bytes | None]]] = deque()
        for name in names:
            pending.append(threads.submit(_fetch, root, name))
            if len(pending) > _AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _fetch(root: Location, name: str) -> tuple[str, bytes | None]:
    try:
        return name, (root / name).read_if_there()
    except StorageError:
        if (root / name).entry() is None:  # it went after it was opened
            return name, None
        raise
