"""Spell out, as whole commands, the options that a refusal names as its cure."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from policyserve.checkpoints.source_options import SourceOptions
from policyserve.envs.redaction import redacted
from policyserve.errors import CheckpointError, UnsupportedError

_PLACEHOLDERS = {"--import": "MODULE", "--training-config": "FILE", "--env": "ENV"}
_HERE = "\nTo load it here: "
_THERE = "\nTo export it with the Python that trained it, whose path is PATH: "


class IncurableError(UnsupportedError):
    """The checkpoint lacks something, or its actions do not repeat, in any environment."""


@contextmanager
def with_remedies(
    source: object, options: SourceOptions, module_id: str | None = None
) -> Iterator[None]:
    """Whatever is unsupported here may still run with --python. Other cures are named by flag."""
    try:
        yield
    except CheckpointError as error:
        message = str(error)
        if not (isinstance(error, IncurableError) or has_remedy(error)):
            unsupported = isinstance(error, UnsupportedError)
            error.args = (message + _commands(message, unsupported, source, options, module_id),)
        raise


def has_remedy(error: CheckpointError) -> bool:
    return _HERE in str(error) or _THERE in str(error)


def _commands(
    message: str, unsupported: bool, source: object, options: SourceOptions, module_id: str | None
) -> str:
    named = set(re.findall(r"(?<![\w/-])--[a-z-]+", message))
    words = [str(source), *flags(options.given() | {"module_id": module_id})]
    added = [
        word
        for flag, placeholder in _PLACEHOLDERS.items()
        if flag in named and (flag == "--import" or flag not in words)
        for word in (flag, placeholder)
    ]
    commands = ""
    if added and "--python" not in named:
        commands += _HERE + shlex.join(["policyserve", "inspect", *words, *added, "--load"])
    if unsupported or named & {"--python", "--import"}:
        ending = ["--python", "PATH", "--out", "bundle"]
        commands += _THERE + shlex.join(["policyserve", "export", *words, *added, *ending])
    return commands


def flags(given: dict[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        flag = "--" + name.replace("_", "-")
        if name == "imports":
            for module in [value] if isinstance(value, str) else value:
                yield from ("--import", module)
        elif value is True:
            yield flag
        elif value is not None:
            yield from (
                flag,
                value if isinstance(value, str) else json.dumps(redacted(value), default=str),
            )
