"""Read a state file, pickle or msgpack, without running its code."""

import json
from typing import Any

import numpy as np

from policyserve.checkpoints.pickles.inert import damaged, parse_inert, read_inert, read_part
from policyserve.errors import summarize
from policyserve.storage import Location
from policyserve.wire import packing

_MSGPACK_SUFFIXES = (".msgpack", ".msgpck")


def find_state(folder: Location, stem: str) -> Location | None:
    """The folder's state file of this name, in whichever format it was written."""
    files = (folder / (stem + suffix) for suffix in (".pkl", *_MSGPACK_SUFFIXES))
    return next((file for file in files if file.is_file()), None)


def read_state(file: Location) -> Any:
    if not file.name.endswith(_MSGPACK_SUFFIXES):
        return read_inert(file)
    data = read_part(file)
    try:
        return packing.read(data, lambda pairs: _decode_numpy(dict(pairs)))
    except Exception as error:
        raise damaged(file, summarize(error)) from error


def read_json(file: Location) -> dict[str, Any]:
    try:
        content = json.loads(read_part(file))
    except (ValueError, RecursionError) as error:
        raise damaged(file, summarize(error)) from error
    if not isinstance(content, dict):
        raise damaged(file, "it holds no JSON object")
    return content


def _decode_numpy(fields: dict[Any, Any]) -> Any:
    """msgpack-numpy's own decoder would unpickle an array of objects."""
    if b"nd" not in fields:
        return fields
    if fields.get(b"kind") == b"O":
        return parse_inert(fields[b"data"], "an array in it")
    if fields.get(b"kind") == b"V":
        return fields
    values = np.frombuffer(fields[b"data"], np.dtype(fields[b"type"]))
    return values.reshape(fields[b"shape"]) if fields[b"nd"] else values[0]
