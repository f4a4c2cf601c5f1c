"""What a place that holds files must do. `Disk` and `Bucket` are the two kinds."""

from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol


class Entry(NamedTuple):
    is_dir: bool
    size: int
    mtime_ns: int | None


class Store(Protocol):
    @property
    def errors(self) -> tuple[type[Exception], ...]:
        """What its methods raise when the storage refuses or cannot be reached."""

    def entry(self, path: str) -> Entry | None: ...

    def listing(self, path: str, recursive: bool) -> dict[str, Entry]:
        """By path from the folder. A folder that does not exist is empty."""

    def open(self, path: str) -> BinaryIO: ...

    def write(self, path: str, content: bytes | Path, drafts: str) -> None:
        """Returns only once the whole file is stored. A failure leaves no part of it."""

    def remove(self, path: str) -> None: ...
