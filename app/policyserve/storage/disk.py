"""Local files."""

import os
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from policyserve.storage.store import Entry


class Disk:
    errors = (OSError,)

    def entry(self, path: str) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            found = os.stat(path)
            is_dir = stat.S_ISDIR(found.st_mode)
            if is_dir or stat.S_ISREG(found.st_mode):  # reading a pipe would wait for ever
                return Entry(is_dir, found.st_size, found.st_mtime_ns)
        return None

    def listing(self, path: str, recursive: bool) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        try:
            names = os.listdir(path) if self.entry(path) else []
        except FileNotFoundError:  # it was removed just now
            names = []
        for name in names:
            with suppress(OSError):  # a link that leads nowhere that we may go
                if entry := self.entry(f"{path}/{name}"):
                    entries[name] = entry
            if recursive and name in entries and entries[name].is_dir:
                below = self.listing(f"{path}/{name}", recursive)
                entries |= {f"{name}/{rest}": found for rest, found in below.items()}
        return entries

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: str, content: bytes | Path, drafts: str) -> None:
        draft, target = Path(drafts, f".{uuid.uuid4().hex}"), Path(path)
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    with content.open("rb") as source:
                        shutil.copyfileobj(source, file)
                file.flush()
                os.fsync(file.fileno())  # or the rename may reach the disk before the data
            os.replace(draft, target)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise

    def remove(self, path: str) -> None:
        (os.rmdir if os.path.isdir(path) else os.remove)(path)  # a folder, only if it is empty
