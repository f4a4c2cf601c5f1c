"""Find a log's files, and fetch them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime

from policyserve.decisions import files
from policyserve.errors import InputError, StorageError
from policyserve.storage import Location

Folders = dict[str, list[str]]
"""The files of each `KIND/POLICY/DAY`, oldest first. All are paths from the log's root."""

_AT_ONCE = 4


def list_log(root: Location, since: datetime | None) -> Folders:
    """The files that may have rows from `since` on. No earlier day is listed."""
    first_day, earliest = (files.day(since), files.stamp(since)) if since else ("", "")
    folders: Folders = defaultdict(list)
    is_a_log = False
    # Rewards first: then none is listed whose decision a running server had yet to store.
    for kind in (files.REWARDS, files.DECISIONS):
        places = [kind]
        if since and root.lists_folders:
            days = [
                f"{kind}/{policy.name}/{day.name}"
                for policy in (root / kind).folders()
                for day in policy.folders()
            ]
            places = [day for day in days if day.rpartition("/")[2] >= first_day]
            is_a_log |= bool(days)
        for name in (name for place in places for name in list_files(root, place)):
            is_a_log = True
            if files.identity(name) >= earliest:
                folders[name.rpartition("/")[0]].append(name)
    if not is_a_log:
        raise InputError(
            f"{root} holds no decision log. Give the URI that `serve --log` was given. A "
            "server stores its first rows a few seconds after it answers."
        )
    return dict(sorted(folders.items(), key=lambda item: item[0].split("/")[::-1]))


def list_files(root: Location, folder: str) -> list[str]:
    return sorted(
        f"{folder}/{path}"
        for path, entry in (root / folder).listing(recursive=True).items()
        if path.endswith(".parquet") and not entry.is_dir and "/." not in f"/{folder}/{path}"
    )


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
