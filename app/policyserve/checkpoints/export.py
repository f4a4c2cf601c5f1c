"""`policyserve.export`."""

import os
from collections.abc import Mapping
from typing import Any

from policyserve.checkpoints.base import SourceOptions
from policyserve.checkpoints.bundle.writer import bundle_files
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.errors import InputError
from policyserve.storage import Location


def export(
    source: Any,
    *,
    out: str | os.PathLike[str],
    module_id: str | None = None,
    assume_default_connectors: bool = False,
    env: str | None = None,
    env_config: Mapping[str, Any] | None = None,
    metric: str | None = None,
    mode: str | None = None,
) -> str:
    """Write a bundle to the folder or URI `out`, and return where it is.

    Nothing is overwritten. `env` and `env_config` become the bundle's own; the other arguments
    are those of `load`.
    """
    options = SourceOptions(
        assume_default_connectors=assume_default_connectors,
        env=env,
        env_config=env_config,
        metric=metric,
        mode=mode,
    )
    if not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(f"out (--out): expected a folder or a URI, received {out!r}.")
    folder = Location.parse(out)
    checkpoint = open_checkpoint(source, options)
    chosen = checkpoint.module_ids if module_id is None else [checkpoint.choose_module(module_id)]
    files = bundle_files(checkpoint, list(chosen))
    _require_room(folder, files)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return str(folder)


def _require_room(folder: Location, files: dict[str, bytes]) -> None:
    """The same export may be repeated, which also finishes one that was interrupted."""
    in_the_way = (
        [folder]
        if folder.is_file()
        else [
            *folder.folders(),
            *(f for f in folder.files() if f.name not in files or f.read_bytes() != files[f.name]),
        ]
    )
    if in_the_way:
        raise InputError(
            f"out (--out): expected a new or empty folder, but {in_the_way[0]} is in the way. "
            "Nothing was written."
        )
