"""`policyserve.export`."""

import os
from typing import Any, Unpack

from policyserve.checkpoints.bundle.writer import bundle_files
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.errors import InputError
from policyserve.storage import Location


@spelling_out_options
def export(
    source: Any,
    *,
    out: str | os.PathLike[str],
    module_id: str | None = None,
    **options: Unpack[SourceKeywords],
) -> str:
    """Write a bundle to the folder or URI `out`, and return where it is.

    Nothing is overwritten. `env` and `env_config` become the bundle's own.
    """
    if not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(f"out (--out): expected a folder or a URI, received {out!r}.")
    folder = Location.parse(out)
    checkpoint = open_checkpoint(source, SourceOptions.of(options))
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
