"""Functions that another Python pickled. Their bytecode would crash this one, or mean other things.

A code object is pickled as the arguments of `types.CodeType`, here called its fields.
"""

from __future__ import annotations

import functools
import ntpath
import opcode
import re
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .patching import replaced

_HERE = sys.version_info[1]
_MINORS_OF_RESUME = {151: [11, 12], 149: [13], 128: [14]}
_NEW_IN_3_9, _GONE_IN_3_9 = {48, 49, 74, 117, 118, 121, 164, 165}, {53, 81, 88, *range(149, 154)}
_COMPARE_OP, _LOAD_METHOD, _PRECALL, _RETURN_CONST = 107, 160, 166, 121
# The function that is built around the code has a cell for each of its free variables.
_STAND_IN = """
def enclosing({cells}):
    def stand_in(*_, **__):
        [{cells}]
        raise RuntimeError({message!r})
    return stand_in.__code__
"""


@contextmanager
def checking_code() -> Iterator[None]:
    """In every pickle that is opened meanwhile, also by RLlib itself. Ray must be imported."""
    original = sys.modules["ray.cloudpickle.cloudpickle"]._builtin_type
    checked = functools.wraps(original)(lambda n: checked_code if n == "CodeType" else original(n))
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("ray.cloudpickle.") and hasattr(module, "_builtin_type"):
                stack.enter_context(replaced(module, _builtin_type=checked))
        yield


def checked_code(*fields: Any) -> types.CodeType:
    """Foreign code raises only when it is called, since acting may never need it."""
    bytecode, lines = [field for field in fields if isinstance(field, bytes)][:2]
    minors = _possible_minors(len(fields), bytecode, lines)
    if (len(fields) > 16 and _has_our_opcodes(bytecode)) if _HERE >= 11 else _HERE in minors:
        return types.CodeType(*fields)
    file, name = [field for field in fields if isinstance(field, str)][:2]
    installed_in = [n for n in minors if re.search(rf"[/\\]python3\.?{n}[/\\]", file, re.I)]
    wrote = " or ".join(f"3.{n}" for n in installed_in or minors if n != _HERE)
    message = (
        f"{name} of {ntpath.basename(file)} was pickled as bytecode by another version of Python"
        f"{wrote and ', ' + wrote}, which Python 3.{_HERE} cannot run. Export the checkpoint with "
        "--python, from an environment that has that Python and the Ray that wrote it"
    )
    cells = ", ".join(f"cell_{n}" for n in range(len(fields[-2])))
    scope: dict[str, Any] = {}
    exec(_STAND_IN.format(cells=cells, message=message), scope)
    code: types.CodeType = scope["enclosing"](*fields[-2])
    return code


def _possible_minors(field_count: int, bytecode: bytes, lines: bytes) -> list[int]:
    """Of Python 3. No pickle names its Python, but the layout of code has changed with most."""
    opcodes = set(bytecode[::2])
    instructions = [(bytecode[i], bytecode[i + 1]) for i in range(0, len(bytecode), 2)]
    if field_count == 15:
        return [7] if _LOAD_METHOD in opcodes else [6, 7]
    if field_count == 16:
        if sum(lines[::2]) == len(bytecode):  # an earlier table ends where the last line begins
            return [10]
        tests_membership = any(op == _COMPARE_OP and kind > 5 for op, kind in instructions)
        if tests_membership or opcodes & _GONE_IN_3_9:
            return [8]
        return [9] if opcodes & _NEW_IN_3_9 else [8, 9]
    without_argument = (op for op, argument in instructions if not argument)
    minors = next((_MINORS_OF_RESUME[op] for op in without_argument if op in _MINORS_OF_RESUME), [])
    if minors == [11, 12] and opcodes & {_PRECALL, _RETURN_CONST}:
        return [11] if _PRECALL in opcodes else [12]
    return minors


def _has_our_opcodes(bytecode: bytes) -> bool:
    """From 3.11, releases differ in their opcodes and in how many blank cache slots follow each."""
    cache_sizes = opcode._inline_cache_entries  # type: ignore[attr-defined]
    names, position = set(), 0
    while position < len(bytecode):
        number = bytecode[position]
        name = opcode.opname[number]
        if name == "CACHE" or name not in opcode.opmap or name.startswith("INSTRUMENTED"):
            return False
        names.add(name)
        slots = cache_sizes.get(name, 0) if isinstance(cache_sizes, dict) else cache_sizes[number]
        cache = bytecode[position + 2 : position + 2 + 2 * slots]
        if cache != bytes(2 * slots):
            return False
        position += 2 + 2 * slots
    return "RESUME" in names
