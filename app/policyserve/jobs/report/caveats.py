"""Notes on how a job differs from the training of its policies."""

import json
from collections.abc import Iterator, Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

from policyserve import nests
from policyserve.checkpoints.pickles.inert import Inert
from policyserve.checkpoints.training.run import Evaluation
from policyserve.envs import EnvSpec, redaction
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.policy.fingerprint import fingerprint

_LONGEST_CONFIG = 200

WHOLE_GAMES = (
    "The env's wrappers end an episode at each lost life. Each episode here is a whole game "
    "instead, so returns are higher than those that training logs for a life. A policy that has "
    "a memory keeps it from one life to the next."
)


def of_the_sampler(rules: SamplerRules, sub_envs: int) -> Iterator[str]:
    if rules.horizon:
        going_on = ", and the next goes on from there (soft_horizon)" * rules.soft_horizon
        yield f"As in training, the horizon ends an episode after {rules.horizon} steps{going_on}."
    if sub_envs > 1:
        yield (
            f"The env reads its worker_index or vector_index, so the {sub_envs} sub-envs of "
            "training take turns at the episodes."
        )


def other_env(name: str, trained: EnvSpec, played: EnvSpec) -> Iterator[str]:
    if trained.name and trained.name != played.name:
        yield f"{name} was trained on the env {trained.name}, and plays {played.name} here."
    if (trained.name or trained.config) and not _same(trained.config, played.config):
        yield (
            f"{name} was trained with the env_config {_show(trained.config)}, and plays with "
            f"{_show(played.config)} here."
        )
        yield from dropped_keys(name, trained.config, played.config)


def dropped_keys(name: str, saved: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    if dropped := list(_missing(saved, given)):
        yield (
            f"--env-config replaces the saved config of {name}, and so dropped the keys {dropped}. "
            "To change some keys and keep the rest, use --scenario."
        )


def unused_evaluation(
    name: str, evaluation: Evaluation, trained: EnvSpec, played: EnvSpec, explore: bool
) -> Iterator[str]:
    """Says nothing of a setting that the user has chosen for themselves."""
    unused = list(evaluation.others)
    if evaluation.explore and not explore:
        unused.insert(0, "explore (--explore)")
    if evaluation.env_config is not None and _same(trained.config, played.config):
        unused.insert(0, f"the env_config {_show(evaluation.env_config)} (--env-config)")
    if evaluation.env not in (None, played.name):
        unused.insert(0, f"the env {evaluation.env} (--env)")
    if unused:
        yield (
            f"The evaluation_config of {name} is not applied, so this is not the score that "
            f"RLlib's evaluation gave. It sets {', and '.join(unused)}."
        )


def every_agent(name: str, module: str) -> str:
    return (
        f"{name} gives only the module {module!r} of a multi-agent run. It plays every agent "
        "here, any opponent included."
    )


def varying_sides(name: str, modules: list[str]) -> str:
    return (
        f"The agent mapping of {name} may give its side any of {modules}, from one episode to the "
        "next. To play one of them, use --module-id or --agent."
    )


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON can hold it."""
    text = json.dumps(nests.to_plain(dict(config)), default=_describe)
    return dict(json.loads(text, parse_constant=str))


def _describe(value: Any) -> str:
    """For what JSON cannot hold. Most objects' own text would have an address in it."""
    if isinstance(value, PurePath | date | Enum | Decimal):
        return f"<{type(value).__name__} {value}>"
    return repr(value) if isinstance(value, Inert) else f"<{type(value).__name__}>"


def _missing(saved: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    for key, value in saved.items():
        if key not in given:
            yield str(key)
        elif isinstance(value, Mapping) and isinstance(given[key], Mapping):
            yield from (f"{key}.{inner}" for inner in _missing(value, given[key]))


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first is second or fingerprint(first) == fingerprint(second)


def _show(config: Mapping[str, Any]) -> str:
    text = json.dumps(redaction.redacted(plain_config(config)))
    return text if len(text) <= _LONGEST_CONFIG else f"{text[:_LONGEST_CONFIG]}..."
