"""Read the text forms in which RLlib saves arrays and spaces."""

import base64
import io
import math
import zlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from policyserve.nests import Array
from policyserve.spaces import Repeated, Simplex, Space, unsupported_space

_MAX_ARRAY_BYTES = 2**28  # bounds and statistics: far above those of any image


def array_from_text(text: str) -> Array:
    """Base64 of zlib of an `.npy` file. `np.load` would allocate whatever its header asks for."""
    file = io.BytesIO(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_ARRAY_BYTES))
    np.lib.format.read_magic(file)
    shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
    values = np.frombuffer(file.read(), dtype, math.prod(shape))
    return values.reshape(shape, order="F" if by_column else "C")


def env_space(form: dict[str, Any]) -> Space:
    """From RLlib's `space_to_dict`: the env's space, where a preprocessor has replaced it."""
    if "original_space" in form:
        return env_space(form["original_space"])
    # Ray 2.1 and 2.2 wrote the original space bare.
    return space_from_dict(form if isinstance(form["space"], str) else form["space"])


def space_from_dict(form: dict[str, Any]) -> Space:
    match form["space"]:
        case "box":
            low, high = array_from_text(form["low"]), array_from_text(form["high"])
            return Box(low, high, low.shape, np.dtype(form["dtype"]).type)
        case "discrete":
            return Discrete(int(form["n"]), start=int(form.get("start", 0)))
        case "multi-discrete":
            return MultiDiscrete(array_from_text(form["nvec"]))
        case "multi-binary":
            return MultiBinary(form["n"])
        case "tuple":
            return Tuple([space_from_dict(part) for part in form["spaces"]])
        case "dict":
            return Dict([(key, space_from_dict(part)) for key, part in form["spaces"].items()])
        case "simplex":
            return Simplex(form["shape"], form["dtype"])
        case "repeated":
            return Repeated(space_from_dict(form["child_space"]), int(form["max_len"]))
    raise unsupported_space(str(form["space"]).title())


def filter_moments(fields: dict[str, Any]) -> tuple[int, Array, Array]:
    """The count, the mean and the sum of squared deviations, under any release's names."""

    def field(*names: str) -> Any:
        return fields[next((name for name in names if name in fields), names[0])]

    arrays = field("mean_array", "_M"), field("sum_sq_diff_array", "std_array", "_S")
    mean, squares = (array_from_text(a) if isinstance(a, str) else a for a in arrays)
    return int(field("num_pushes", "_n")), np.asarray(mean, float), np.asarray(squares, float)
