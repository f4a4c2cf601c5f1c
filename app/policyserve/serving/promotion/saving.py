"""Replace a file that other commands may be replacing, and that a server may be following."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from policyserve.errors import InputError
from policyserve.storage.yaml_file import read_bytes

_PATIENCE_S = 30


def read_saved(path: str) -> bytes:
    with _locked(path):
        return read_bytes(path)


def replace_if_unchanged(path: str, old: bytes, new: bytes) -> bool:
    with _locked(path) as target:
        if read_bytes(path) != old:
            return False
        try:
            if new != old:
                _replace(target, new)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
        return True


def _replace(target: Path, content: bytes) -> None:
    """In one step, with its owner, group, mode and ACL."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as drafts:
        draft = Path(drafts, target.name)
        _write(draft, "wb", content)
        if not _took_owner(draft, target.stat()):
            # A follower waits for the file to rest, and the draft has shown that there is room.
            draft.unlink()
            return _write(target, "r+b", content)
        shutil.copystat(target, draft)
        os.utime(draft)
        draft.replace(target)
    return None


def _took_owner(draft: Path, wanted: os.stat_result) -> bool:
    """Only root may give a file away."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(draft, wanted.st_uid, wanted.st_gid)
    found = draft.stat()
    return (found.st_uid, found.st_gid) == (wanted.st_uid, wanted.st_gid)


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())


@contextmanager
def _locked(path: str) -> Iterator[Path]:
    """The lock is on the folder, since a save makes the file another one."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if sys.platform == "win32":
        yield target
        return
    try:
        folder = os.open(target.parent, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        _lock(folder, path)
        yield target
    finally:
        os.close(folder)


def _lock(folder: int, path: str) -> None:
    import fcntl

    ends = time.monotonic() + _PATIENCE_S
    while time.monotonic() < ends:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
        except OSError as error:
            raise InputError(f"Cannot lock the folder of {path}: {error.strerror}.") from None
    raise InputError(f"Another process has held the folder of {path} locked for {_PATIENCE_S} s.")
