"""Read the tensors in a `torch.save` file as arrays, without torch and without running its code."""

import io
import math
import zipfile
from typing import Any

import numpy as np

from policyserve.checkpoints.pickles.inert import (
    Inert,
    InertUnpickler,
    damaged,
    name_of,
    parse_inert,
    read_part,
    short_name,
)
from policyserve.errors import PolicyServeError, summarize
from policyserve.storage import Location

_DTYPES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


def read_torch_file(file: Location) -> dict[str, Any]:
    """Some releases give a plain pickle of arrays the name `.pt`."""
    data = read_part(file)
    try:
        state = _read_archive(data) if data.startswith(b"PK") else parse_inert(data, str(file))
        return dict(state.items())
    except PolicyServeError:
        raise
    except Exception as error:
        raise damaged(file, summarize(error)) from error


def _read_archive(data: bytes) -> dict[str, Any]:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if any(part.compress_type != zipfile.ZIP_STORED for part in archive.infolist()):
        raise ValueError("torch does not compress its files")
    folder = archive.namelist()[0].partition("/")[0]

    class Unpickler(InertUnpickler):
        def persistent_load(self, storage: Any) -> Any:
            _, kind, key, _device, _size = storage
            return np.frombuffer(archive.read(f"{folder}/data/{key}"), _DTYPES[short_name(kind)])

    state = Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()
    return {key: _as_array(value) for key, value in state.items()}


def _as_array(value: Any) -> Any:
    if not (isinstance(value, Inert) and name_of(value) == "torch._utils:_rebuild_tensor_v2"):
        return value
    storage, offset, shape, strides = value.args[:4]
    if math.prod(shape) > storage.size:
        raise ValueError("a tensor is larger than its storage")
    # This constructor checks that the strides stay inside the buffer.
    steps = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, steps).copy()
