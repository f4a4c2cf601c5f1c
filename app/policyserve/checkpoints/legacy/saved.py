"""What the readers of the older layouts have in common: the contents, with the layout gone."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from policyserve.checkpoints.legacy.serialized import env_space
from policyserve.checkpoints.pickles import attributes, damaged, is_name, name_of
from policyserve.checkpoints.saved_spaces import rebuild_space
from policyserve.errors import CheckpointError, PolicyServeError, summarize
from policyserve.spaces import Space

Release = tuple[int, int]


@dataclass(kw_only=True)
class SavedPolicy:
    release: Release
    config: dict[str, Any]
    """The whole of it, defaults included."""
    weights: dict[str, Any] | list[Any]
    policy_class: str | None = None
    observation_space: Space | None = None
    """The env's own, before any preprocessor. None where the layout stores no spaces."""
    action_space: Space | None = None
    filter: Any = None
    """A pickled filter, or the fields of one."""
    connectors: list[tuple[str, Any]] | None = None
    """Names and parameters; None if it ran without connectors."""
    timestep: int | None = None

    @property
    def torch(self) -> bool:
        return bool(self.config["framework"] == "torch")


@dataclass(kw_only=True)
class SavedRun:
    ray_version: str | None
    algorithm: str | None = None
    policies: Mapping[str, Callable[[], SavedPolicy]] = field(default_factory=dict)
    """Each is read when it is first wanted, since a league can hold hundreds."""


def policy_from_state(
    state: dict[str, Any],
    spec: dict[str, Any],
    config: dict[str, Any],
    release: Release,
    saved_filter: Any,
) -> SavedPolicy:
    """From what `Policy.get_state` gave, and the fields of its PolicySpec."""
    if "framework_str" in config:  # an AlgorithmConfig's attributes, rather than its dict
        config = config | {"framework": config["framework_str"]}
    pipelines = state.get("connector_configs")
    timestep = state.get("global_timestep")
    if not isinstance(state["weights"], dict | list) or "framework" not in config:
        raise ValueError("no weights, or no config")
    return SavedPolicy(
        release=release,
        config=config,
        weights=state["weights"],
        policy_class=class_name(spec["policy_class"]) if spec.get("policy_class") else None,
        observation_space=_space(spec.get("observation_space")),
        action_space=_space(spec.get("action_space")),
        filter=saved_filter,
        connectors=[(str(name), params) for _, side in pipelines.values() for name, params in side]
        if pipelines
        else None,
        timestep=int(timestep) if isinstance(timestep, Real) else None,
    )


def class_name(saved: Any) -> str:
    """Of a class, or of the dotted path that msgpack checkpoints have in its place."""
    return re.split("[.:]", name_of(saved) if is_name(saved) else str(saved))[-1]


def _space(saved: Any) -> Space | None:
    if saved is None:
        return None
    if isinstance(saved, dict):
        return env_space(saved)
    return rebuild_space(attributes(saved).get("original_space", saved))


def release_of(version: str) -> Release:
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if not numbers:
        raise ValueError(f"{version!r} is not a Ray version")
    return int(numbers[1]), int(numbers[2])


@contextmanager
def reading(where: object) -> Iterator[None]:
    """A file that parses may still lack what RLlib always writes. That is damage too."""
    try:
        yield
    except PolicyServeError:
        raise
    except Exception as error:
        raise damaged(where, summarize(error)) from error


@contextmanager
def explaining(subject: str) -> Iterator[None]:
    """Says which policy the clause in an error is about."""
    try:
        with reading(subject):
            yield
    except CheckpointError as error:
        if str(error).startswith(("it ", "its ")):
            raise type(error)(f"Cannot act with {subject}: {error}") from error
        raise
