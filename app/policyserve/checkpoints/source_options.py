"""How to open a source, as one value that the API, the commands, servers and workers all pass on.

A new option is a line in each of the two classes here, and a flag in `cli/options.py`.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict, TypeVar

from policyserve.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Options for opening the source:
    imports: Modules or `.py` files to import first, for the envs and models that they register.
    training_config: A `params.json`, `params.pkl` or YAML file, for a checkpoint without a config.
    env: A Gymnasium ID, `module:name`, a class or a factory. Default: the checkpoint's own.
    env_config: Replaces the checkpoint's.
    assume_default_connectors: Accept a module that was copied out without its connectors.
    metric, mode: Which checkpoint of a Tune folder is the best.
    guards: Limits on actions and observations, as a dict or a YAML or JSON file.
    """

    imports: str | Sequence[str] = ()
    training_config: str | None = None
    env: str | None = None
    env_config: Mapping[str, Any] | None = None
    assume_default_connectors: bool = False
    metric: str | None = None
    mode: Literal["max", "min"] | None = None
    guards: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "SourceOptions":
        """From what a caller typed. Paths become absolute, since workers start elsewhere."""
        given = {name: value for name, value in keywords.items() if value is not None}
        if unknown := sorted(keywords.keys() - OPTION_NAMES):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        if "env" in given:
            given["env"] = _env_name(given["env"])
        if "training_config" in given:
            given["training_config"] = _absolute("training_config", given["training_config"])
        if "guards" in given:
            from policyserve.policy.guards import read_guards

            given["guards"] = read_guards(given["guards"])
        names = given.get("imports", ())
        names = names if isinstance(names, list | tuple) else [names]
        given["imports"] = tuple(_absolute("imports", name, suffix=".py") for name in names)
        return cls(**given)

    def given(self) -> dict[str, Any]:
        """Those that are not at their default: what `of` takes, and what is stored as JSON."""
        values = {field.name: (getattr(self, field.name), field.default) for field in fields(self)}
        return {name: value for name, (value, default) in values.items() if value != default}


class SourceKeywords(TypedDict, total=False):
    """The same options as the Python API takes them, for editors and type checkers."""

    imports: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    training_config: str | os.PathLike[str] | None
    env: str | Callable[..., Any] | None
    env_config: Mapping[str, Any] | None
    assume_default_connectors: bool
    metric: str | None
    mode: str | None
    guards: Mapping[str, Any] | str | os.PathLike[str] | None


OPTION_NAMES = frozenset(field.name for field in fields(SourceOptions))


def spelling_out_options(function: Function) -> Function:
    """Make `help` and `inspect.signature` show each option in place of `**options`."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    options = inspect.signature(SourceOptions).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    described = (SourceOptions.__doc__ or "").rstrip()
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{described}"
    return function


def _env_name(env: Any) -> str:
    from policyserve.envs import name_of
    from policyserve.envs.simulators.addresses import is_simulator

    if is_simulator(name := env if isinstance(env, str) else name_of(env)):
        raise InputError(
            "env (--env): a simulator is played only by `evaluate` and `rollout`. Here the env "
            "is one that Python can make, so leave it out."
        )
    return name


def _absolute(option: str, value: Any, suffix: str = "") -> str:
    if not (isinstance(value, str | os.PathLike) and (text := os.fspath(value))):
        raise InputError(f"{option}: expected a name or a path, received {value!r}.")
    path = os.path.expanduser(text)
    return os.path.abspath(path) if text.endswith(suffix) and os.path.isfile(path) else str(text)
