"""Store an export's files. Nothing is overwritten, and a failure leaves none of them."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from policyserve.errors import InputError, StorageError
from policyserve.storage import Location

_DRAFT = re.compile(r"\.[0-9a-f]{32}")  # what a kill in the middle of a write leaves on a disk


def refuse_in_the_way(found: Iterable[Location], expected: str) -> None:
    if (first := next(iter(found), None)) is not None:
        raise InputError(
            f"out (--out): expected {expected}, but {first} is in the way. Nothing was written."
        )


def write_folder(
    folder: Location, files: Mapping[str, bytes], varying: Collection[str] = ()
) -> None:
    """The same export may be repeated, which also finishes one that was killed."""
    others = (it for it in folder.files() if it.name not in files and not _DRAFT.fullmatch(it.name))
    refuse_in_the_way(others, "a new or empty folder")
    write_files(folder, files, "a new or empty folder", varying)


def write_files(
    folder: Location, files: Mapping[str, bytes], expected: str, varying: Collection[str] = ()
) -> None:
    """In order, so the last marks the export as whole.

    An env that ignores its seed gives another proof each time, so a file in `varying` may differ.
    """
    there = {name: data for name in files if (data := (folder / name).read_if_there()) is not None}
    is_whole = [*files][-1] in there
    unlike = [name for name, data in there.items() if data != files[name] and name not in varying]
    refuse_in_the_way((folder / name for name in unlike), expected)
    missing = [name for name in files if name not in there or (name in varying and not is_whole)]
    new_folders, above = [], folder
    while not above.scheme and not above.entry():
        new_folders.append(above)
        above = above.parent
    try:
        for name in missing:
            (folder / name).write_bytes(files[name])
    except BaseException:
        for made in (*(folder / name for name in missing), *new_folders):
            with suppress(StorageError):
                made.remove()
        raise
