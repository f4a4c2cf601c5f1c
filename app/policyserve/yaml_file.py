"""Read a YAML file that a person wrote. Whatever it holds, the only error is an InputError."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from policyserve.errors import InputError, summarize

_MOST_BYTES = 2**20
_MOST_VALUES = 200_000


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
    """With `many`, the value is a list of all its documents."""
    try:
        loader = _Loader(content)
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


def parse_settings(content: bytes, path: str | os.PathLike[str]) -> Any:
    """YAML, unless its name says JSON, whose tabs and exponents YAML 1.1 does not take."""
    if not os.fspath(path).lower().endswith(".json"):
        return parse_yaml(content, path).value
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({summarize(error)}).") from None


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


def _problem(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


# As `yaml.dump` writes a tuple.
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_yaml_seq)  # type: ignore[type-var]
