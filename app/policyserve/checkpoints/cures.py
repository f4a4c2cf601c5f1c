"""Spell out a refusal's cures as whole commands."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from policyserve.checkpoints.source_options import SourceOptions
from policyserve.envs.redaction import redacted
from policyserve.errors import CheckpointError, Cure, IncurableError, UnsupportedError


@contextmanager
def with_commands(
    source: object, options: SourceOptions, module_id: str | None = None
) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if not (isinstance(error, IncurableError) or error.commands):
            given = list(flags(options.given() | {"module_id": module_id}))
            error.commands = tuple(_commands(error, str(source), given))
        raise


def _commands(error: CheckpointError, source: str, given: list[str]) -> Iterator[str]:
    cures = set(error.cures)
    added = [
        word
        for cure in (Cure.IMPORT, Cure.TRAINING_CONFIG, Cure.ENV)
        if cure in cures and (cure is Cure.IMPORT or cure.value[0] not in given)
        for word in cure.value
    ]
    words = [source, *given, *added]
    if added and Cure.PYTHON not in cures:
        yield "To load it here: " + shlex.join(["policyserve", "inspect", *words, "--load"])
    if isinstance(error, UnsupportedError) or cures & {Cure.PYTHON, Cure.IMPORT}:
        command = ["policyserve", "export", *words, *Cure.PYTHON.value, "--out", "bundle"]
        yield "To export it with the Python that trained it, whose path is PATH: " + shlex.join(
            command
        )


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
