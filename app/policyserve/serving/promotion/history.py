"""An alias's earlier splits: comments at the end of YAML, and a key of a config in JSON."""

import json
import re
from typing import Any

from policyserve.errors import InputError
from policyserve.serving.launcher.config import HISTORY_KEY
from policyserve.serving.promotion.json_edits import is_json, with_value
from policyserve.storage.yaml_file import parse_yaml

_FORMAT = 1
_START = "# For `policyserve rollback`: "
_COMMENT = re.compile(rf"^{re.escape(_START)}(\S+) was (.*)\n", re.MULTILINE)


def push(text: str, alias: str, split: Any) -> str:
    if is_json(text):
        return _with_records(text, [*_records(text), {"alias": alias, "was": split}])
    return text.removesuffix("\n") + f"\n{_START}{alias} was {json.dumps(split)}\n"


def pop(text: str, alias: str) -> tuple[str, Any]:
    """The text without the alias's last split, and that split, or None if it has none."""
    if is_json(text):
        records = _records(text)
        if not (places := [at for at, it in enumerate(records) if it["alias"] == alias]):
            return text, None
        split = records.pop(places[-1])["was"]
        return _with_records(text, records), split
    if not (comments := [it for it in _COMMENT.finditer(text) if it[1] == alias]):
        return text, None
    last = comments[-1]
    return text[: last.start()] + text[last.end() :], _split_in(last)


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
        rest = push(rest, comment[1], _split_in(comment))
    return rest


def _split_in(comment: re.Match[str]) -> Any:
    return parse_yaml(comment[2].encode(), f"The record of {comment[1]}'s earlier split").value


def _records(text: str) -> list[dict[str, Any]]:
    match json.loads(text).get(HISTORY_KEY):
        case None:
            return []
        case {"format_version": version, "splits": list(records)} if version == _FORMAT and all(
            isinstance(it, dict) and it.keys() == {"alias", "was"} for it in records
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
