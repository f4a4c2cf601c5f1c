"""Read YAML or JSON that a person wrote. Whatever it holds, the only error is an InputError."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from policyserve.errors import InputError, summarize

_MOST_BYTES = 2**20
_MOST_VALUES = 200_000

_TAG = "tag:yaml.org,2002:"
_NEWER_NUMBER = re.compile(r"[-+]?(\.[0-9]+|([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+)\Z")
_OLDER_NUMBER = re.compile(r"[-+]?0[0-9_]+|.*:.*")  # octal, or base 60
_UNCHECKED_KEYS = ("env_config", "scenarios")  # what is under them goes to the user's env as it is


@dataclass(frozen=True)
class Document:
    value: Any
    has_end_marker: bool
    """It ends in `...`, so none of it is missing."""
    ends_its_line: bool


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is too large for a config.")
    return content


def parse_yaml(content: bytes, path: str | os.PathLike[str], *, many: bool = False) -> Document:
    """As Ray reads a config, in YAML 1.1. With `many`, the value is a list of all its documents."""
    return _parse(_Loader if many else _ConfigLoader, content, path, many=many)


def parse_settings(content: bytes, path: str | os.PathLike[str]) -> Any:
    """A file that Ray does not read: YAML, unless its name says JSON, where tabs are allowed."""
    if not os.fspath(path).lower().endswith(".json"):
        return _parse(_SettingsLoader, content, path, many=False).value
    try:
        return parse_json(content)
    except InputError as error:
        raise InputError(f"{path} is not valid JSON ({error}).") from None


def parse_json(content: str | bytes) -> Any:
    """Python keeps the last of two equal keys and says nothing."""

    def read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {}
        for key, value in pairs:
            if key in fields:
                raise InputError(f"the key {key!r:.80} is repeated")
            fields[key] = value
        return fields

    try:
        return json.loads(content, object_pairs_hook=read_object)
    except (ValueError, RecursionError) as error:
        raise InputError(summarize(error)) from None


def as_number(value: Any) -> Any:
    """YAML 1.1 reads `-.5` and `1e-3` as text. Those become numbers, and all else is kept."""
    return float(value) if isinstance(value, str) and _NEWER_NUMBER.match(value) else value


def _parse(
    kind: type["_Loader"], content: bytes, path: str | os.PathLike[str], *, many: bool
) -> Document:
    try:
        loader = kind(content)
        value = list(_documents(loader)) if many else loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{path} is not valid YAML: {error.reason} at position {error.position}. "
            "Save it as UTF-8."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None
    except Exception as error:  # PyYAML lets Python's own errors out, as for "\U99999999"
        raise InputError(f"{path} is not valid YAML: {summarize(error)}") from None
    return Document(value, loader.has_end_marker, ends_its_line=loader.column == 0)


def _documents(loader: Any) -> Iterator[Any]:
    while loader.check_data():
        yield loader.get_data()


class _Loader(yaml.SafeLoader):
    has_end_marker = False

    def get_event(self) -> Any:
        event = super().get_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.DocumentEndEvent):
            self.has_end_marker = bool(event.explicit)
        return event

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML keeps the last of two equal keys and says nothing."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _problem(key, f"the key {key.value!r} is repeated")
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """A few anchors that repeat one another can stand for more values than memory holds."""
        waiting = [node]
        for _ in range(_MOST_VALUES):
            if not waiting:
                return super().construct_document(node)
            if isinstance(it := waiting.pop(), yaml.MappingNode):
                waiting += [part for pair in it.value for part in pair]
            elif isinstance(it, yaml.SequenceNode):
                waiting += it.value
            if len(waiting) > _MOST_VALUES:
                break
        raise _problem(it, f"with its anchors written out, it has over {_MOST_VALUES:,} values")

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            kind = node.tag.rpartition(":")[2]
            problem = f"{node.value!r:.80} is not a valid {kind}. If it is text, put it in quotes"
            raise _problem(node, problem) from None


class _PlainLoader(_Loader):
    """Refuses the numbers that YAML 1.1 would read as other numbers than they look."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        is_older = type(value) in (int, float) and _OLDER_NUMBER.fullmatch(node.value)
        if is_older and abs(value) >= 8:  # below 8, octal and decimal agree
            problem = f"{node.value:.80} would be read as {value}. Write the number plainly"
            raise _problem(node, f"{problem} or, if it is text, put it in quotes")
        return value


class _SettingsLoader(_PlainLoader):
    """It also takes the numbers of YAML 1.2."""


class _ConfigLoader(_PlainLoader):
    """Under `serve run` Ray reads the file itself, so no value may mean more here than there."""

    def construct_document(self, node: yaml.Node) -> Any:
        value = super().construct_document(node)  # first, since it bounds the walk below
        waiting = [(node, False)]
        while waiting:
            it, unchecked = waiting.pop()
            if isinstance(it, yaml.MappingNode):
                waiting += [(v, unchecked or k.value in _UNCHECKED_KEYS) for k, v in it.value]
            elif isinstance(it, yaml.SequenceNode):
                waiting += [(part, unchecked) for part in it.value]
            elif unchecked and _is_number_read_as_text(it):
                number = yaml.safe_dump(float(it.value)).split()[0]
                problem = f"Ray would read {it.value:.80} as text. Write {number}, or use quotes"
                raise _problem(it, problem)
        return value


def _is_number_read_as_text(node: Any) -> bool:
    return node.tag == f"{_TAG}str" and not node.style and bool(_NEWER_NUMBER.match(node.value))


def _problem(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


# As `yaml.dump` writes a tuple.
_Loader.add_constructor(f"{_TAG}python/tuple", _Loader.construct_yaml_seq)  # type: ignore[type-var]
_SettingsLoader.add_implicit_resolver(f"{_TAG}float", _NEWER_NUMBER, "+-.0123456789")
