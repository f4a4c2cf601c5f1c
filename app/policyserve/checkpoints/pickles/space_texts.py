"""Read a space as Gym prints it, which is all that `params.json` keeps of one."""

import ast
import re
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from policyserve.spaces import Space


def space_from_text(text: str, *, exact_bounds: bool) -> Space | None:
    """None if the text does not tell. Gym prints only the widest of a Box's bounds."""
    code = re.sub(r"""(?<=[(,])\s*['"]?(\w+)['"]?:""", r"\1=", text.strip())
    code = re.sub(r"(?<=[\d.f\]])\s+(?=[-\di\[])", ",", code)  # NumPy prints no commas
    code = re.sub(r"\binf\b", "1e999", code)
    try:
        return _space(ast.parse(code, mode="eval").body, exact_bounds)
    except (SyntaxError, ValueError, TypeError, AssertionError, MemoryError, RecursionError):
        return None


def _space(node: ast.expr, exact_bounds: bool) -> Space:
    match node:
        case ast.Call(ast.Name("Dict"), [], parts):
            return Dict([(str(part.arg), _space(part.value, exact_bounds)) for part in parts])
        case ast.Call(ast.Name("Tuple"), members, []):
            return Tuple([_space(member, exact_bounds) for member in members])
        case ast.Call(ast.Name("Box"), [low, high, shape, ast.Name(dtype)], []):
            values = [ast.literal_eval(part) for part in (low, high, shape)]
            return _box(values[0], values[1], values[2], dtype, exact_bounds)
        case ast.Call(ast.Name("Discrete" | "MultiDiscrete" | "MultiBinary" as kind), [size], []):
            build = {"Discrete": Discrete, "MultiDiscrete": MultiDiscrete}.get(kind, MultiBinary)
            space: Space = build(ast.literal_eval(size))
            return space
    raise ValueError("not a space")


def _box(low: Any, high: Any, shape: Any, dtype: str, exact_bounds: bool) -> Box:
    if np.prod(shape, dtype=float) > 2**26:
        raise ValueError("too large")
    if exact_bounds and not np.size(low) == np.size(high) == np.prod(shape):
        raise ValueError("the bounds may differ from part to part")
    low, high = (np.full(shape, np.array(bound, dtype)) for bound in (low, high))
    return Box(low, high, dtype=np.dtype(dtype).type)
