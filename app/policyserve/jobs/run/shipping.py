"""Carry the user's own code to workers, whose machines may never have seen it."""

import importlib
import io
import logging
import os
import site
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger("policyserve")

_LARGEST_DATA_FILE = 10 * 2**20
_LARGEST_ARCHIVE = 200 * 2**20


@dataclass(frozen=True)
class UserCode:
    node: str
    search_path: list[str]
    folder: str
    archive: bytes | None
    """Every imported module and package that is not installed, for other nodes."""

    @classmethod
    def gather(cls, node: str, *, for_other_nodes: bool) -> "UserCode":
        search_path = [os.path.abspath(entry) for entry in sys.path]
        return cls(node, search_path, os.getcwd(), _archive() if for_other_nodes else None)

    def install(self, node: str) -> None:
        """Beside the driver the originals are used, with whatever files lie around them."""
        if node == self.node or self.archive is None:
            sys.path[:] = dict.fromkeys([*self.search_path, *sys.path])
            os.chdir(self.folder)
        else:
            folder = tempfile.mkdtemp(prefix="policyserve-code-")
            zipfile.ZipFile(io.BytesIO(self.archive)).extractall(folder)
            sys.path.insert(0, folder)
        importlib.invalidate_caches()


def _archive() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for root in sorted(_user_roots()):
            for file in _files_in(root):
                room = min(_LARGEST_DATA_FILE, _LARGEST_ARCHIVE - buffer.tell())
                if file.suffix == ".py" or file.stat().st_size <= room:
                    archive.write(file, file.relative_to(root.parent))
                else:
                    logger.warning("%s is too large to send to other nodes.", file)
    return buffer.getvalue()


def _user_roots() -> set[Path]:
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    prefixes = [Path(folder).resolve() for folder in installed]
    roots = set()
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("__main__", "__mp_main__", "policyserve"):
            continue
        known = getattr(module, "__dict__", {})
        for place in known.get("__path__") or [known.get("__file__")]:
            if isinstance(place, str) and os.path.exists(place):
                path = Path(place).absolute()
                if not any(path.resolve().is_relative_to(prefix) for prefix in prefixes):
                    roots.add(path)
    return roots


def _files_in(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name[0] != "." and name != "__pycache__"]
        files = (Path(folder, name) for name in names if name[0] != ".")
        yield from (file for file in files if file.is_file())
