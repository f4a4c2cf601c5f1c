"""Carry the user's own code to workers on other machines, as Ray's `py_modules`."""

import logging
import os
import shutil
import site
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger("policyserve")

_LARGEST_DATA_FILE = 10 * 2**20
_MOST_DATA = 200 * 2**20


@contextmanager
def user_code() -> Iterator[Callable[[], str]]:
    """Packs every imported module that is not installed, and gives a function for its URI.

    Call that for each task: Ray drops a package ten minutes after it was last asked for.
    """
    from policyserve.jobs.run import core_private

    with tempfile.TemporaryDirectory(prefix="policyserve-") as scratch:
        code = Path(scratch, "code")
        _gather(code)
        uri = core_private.package_uri(str(code))

        def upload() -> str:
            core_private.upload_package(uri, scratch, str(code))
            return uri

        yield upload


def _gather(target: Path) -> None:
    target.mkdir()
    room = _MOST_DATA
    for root in sorted(_user_roots()):
        for file in _files_in(root):
            size = 0 if file.suffix == ".py" else file.stat().st_size
            if size > min(_LARGEST_DATA_FILE, room):
                logger.warning("%s is too large to send to other nodes.", file)
                continue
            room -= size
            copy = target / file.relative_to(root.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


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
