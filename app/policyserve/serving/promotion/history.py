"""An alias's earlier splits, and the step that it is at.

They are comments at the end of YAML, and a key of a config in JSON.
"""

import json
import re
from typing import Any

from policyserve.errors import InputError
from policyserve.serving.launcher.config import HISTORY_KEY
from policyserve.serving.promotion.json_edits import is_json, with_value
from policyserve.storage.yaml_file import parse_yaml

_FORMAT = 1
WAS, AT = "was", "at"
_READERS = {WAS: "rollback", AT: "promote --steps"}
_COMMENT = re.compile(
    rf"^# For `policyserve (?:{'|'.join(_READERS.values())})`: (\S+) ({WAS}|{AT}) (.*)\n",
    re.MULTILINE,
)


def push(text: str, alias: str, value: Any, kind: str = WAS) -> str:
    if is_json(text):
        return _with_records(text, [*_records(text), {"alias": alias, kind: value}])
    comment = f"# For `policyserve {_READERS[kind]}`: {alias} {kind} {json.dumps(value)}"
    return text.removesuffix("\n") + f"\n{comment}\n"


def pop(text: str, alias: str, kind: str = WAS) -> tuple[str, Any]:
    """The text without the alias's last record of a kind, and its value, or None if it has none."""
    if is_json(text):
        records = _records(text)
        places = [at for at, it in enumerate(records) if it["alias"] == alias and kind in it]
        if not places:
            return text, None
        value = records.pop(places[-1])[kind]
        return _with_records(text, records), value
    if not (comments := [it for it in _COMMENT.finditer(text) if it.group(1, 2) == (alias, kind)]):
        return text, None
    last = comments[-1]
    return text[: last.start()] + text[last.end() :], _value_in(last)


def as_json(text: str) -> str:
    """Mend a JSON config that has the history as comments, as YAML would. Other text stays."""
    comments, rest = list(_COMMENT.finditer(text)), _COMMENT.sub("", text)
    if not comments or "#" in rest:
        return text
    if not is_json(rest):
        rest = json.dumps(parse_yaml(rest.encode(), "The config").value, indent=2) + "\n"
        # Such as 1e-05, which is no number in Ray's YAML.
        if parse_yaml(rest.encode(), "The config").value != json.loads(rest):
            return text
    for comment in comments:
        rest = push(rest, comment[1], _value_in(comment), comment[2])
    return rest


def _value_in(comment: re.Match[str]) -> Any:
    return parse_yaml(comment[3].encode(), f"The record of {comment[1]}'s earlier split").value


def _records(text: str) -> list[dict[str, Any]]:
    match json.loads(text).get(HISTORY_KEY):
        case None:
            return []
        case {"format_version": version, "splits": list(records)} if version == _FORMAT and all(
            isinstance(it, dict) and it.keys() in ({"alias", WAS}, {"alias", AT}) for it in records
        ):
            return records
    raise InputError(
        f"{HISTORY_KEY}: it was edited, or a newer policyserve wrote it. Upgrade, or remove it."
    )


def _with_records(text: str, records: list[dict[str, Any]]) -> str:
    config = json.loads(text) | {HISTORY_KEY: {"format_version": _FORMAT, "splits": records}}
    if not records:
        del config[HISTORY_KEY]
    return with_value(text, config)
