"""Change a value in YAML text, and leave every comment and every other line as it was."""

import io
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from policyserve.errors import InputError
from policyserve.serving.promotion.json_edits import is_json, with_value

_COMMENT = re.compile(r"\s(#.*)")
_LIST_UNDER_KEY = re.compile(r"^( *)\w+:.*\n(?:\s*(?:#.*)?\n)*\1( *)- ", re.MULTILINE)


def edited(text: str, change: Callable[[list[Any]], None]) -> str:
    """`change` alters the list of documents in place. The result is read back as Ray reads it."""
    wanted = _unshared(documents_of(text))
    change(wanted)
    if is_json(text):
        return with_value(text, wanted[0])
    with suppress(YAMLError):
        rewritten = _round_trip(text, change)
        # The first suits any file whose lists are indented alike, and makes the smaller diff.
        for result in (_with_old_lines(text, rewritten), rewritten):
            with suppress(yaml.YAMLError):
                if list(yaml.safe_load_all(result)) == wanted:
                    return result
    raise InputError(
        "This file cannot be edited without changing more than the alias, as when an anchor "
        "shares all of its aliases. Edit it by hand."
    )


def documents_of(text: str) -> list[Any]:
    return [json.loads(text)] if is_json(text) else list(yaml.safe_load_all(text))


def _unshared(value: Any) -> Any:
    """Anchors make one object stand in several places, and a change is meant for only one."""
    if isinstance(value, dict):
        return {key: _unshared(it) for key, it in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list) else value


def _round_trip(text: str, change: Callable[[list[Any]], None]) -> str:
    editor, output = YAML(), io.StringIO()
    editor.preserve_quotes, editor.width = True, 2**20
    offset = len(found[2]) if (found := _LIST_UNDER_KEY.search(text)) else 0
    editor.indent(mapping=offset or 2, sequence=offset + 2, offset=offset)
    with warnings.catch_warnings(action="ignore"):
        documents = list(editor.load_all(text))
    change(documents)
    editor.dump_all(documents, output)
    return output.getvalue()


def _with_old_lines(old_text: str, new_text: str) -> str:
    """ruamel.yaml evens out spaces, and drops or moves the comments beside an edit."""
    lines = old_text.splitlines()
    places = [at for at, line in enumerate(lines) if _has_values(line)]
    new = list(filter(_has_values, new_text.splitlines()))
    old_words, new_words = (
        ["".join(line.split()) for line in side] for side in ([lines[at] for at in places], new)
    )
    steps = SequenceMatcher(None, old_words, new_words, autojunk=False).get_opcodes()
    result = [[line] for line in lines]
    for kind, start, end, new_start, new_end in steps:
        if kind != "equal":
            added = new[new_start:new_end]
            for at in places[start:end]:
                comment = _COMMENT.search(lines[at])
                lost = comment and not any(comment[1] in line for line in added)
                indent = " " * (len(lines[at]) - len(lines[at].lstrip()))
                result[at] = [indent + comment[1]] if comment and lost else []
            result[places[start if end > start else max(start - 1, 0)]] += added
    return "".join(f"{line}\n" for group in result for line in group)


def _has_values(line: str) -> bool:
    return line.strip() not in ("", "---", "...") and not line.lstrip().startswith("#")
