"""Change a value in JSON text, and leave the layout and the spelling of the rest as they were."""

import json
from typing import Any

import yaml


def is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def with_value(text: str, value: Any) -> str:
    """Writing it all anew would turn 0.00001 into 1e-05, which Ray's YAML reads as text."""

    def between(start: yaml.Mark, end: yaml.Mark) -> str:
        return text[start.index : end.index]

    def written(node: yaml.Node, old: Any, new: Any) -> str:
        if old == new:
            return between(node.start_mark, node.end_mark)
        if isinstance(old, dict) and isinstance(new, dict) and old and new:
            first, last = node.value[0][0], node.value[-1][1]
            kept = {
                name: between(key.start_mark, it.start_mark) + written(it, old[name], new[name])
                for name, (key, it) in zip(old, node.value, strict=True)
                if name in new
            }
            items = [kept.get(name) or json.dumps({name: it})[1:-1] for name, it in new.items()]
        elif isinstance(old, list) and isinstance(new, list) and _line_up(old, new):
            first, last = node.value[0], node.value[-1]
            items = [*map(written, node.value, old, new), *map(json.dumps, new[len(old) :])]
        else:
            return json.dumps(new, ensure_ascii=False)
        opening = between(node.start_mark, first.start_mark)
        comma = "," + (opening[1:] or " ")
        return opening + comma.join(items) + between(last.end_mark, node.end_mark)

    root: Any = yaml.compose(text, yaml.SafeLoader)
    whole = written(root, json.loads(text), value)
    return text[: root.start_mark.index] + whole + text[root.end_mark.index :]


def _line_up(old: list[Any], new: list[Any]) -> bool:
    """Whether items kept their places, though some may have been added or removed at the end."""
    return len(old) == len(new) or bool(old and new and old[: len(new)] == new[: len(old)])
