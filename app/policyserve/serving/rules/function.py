"""From `module:rule` and a pair of spaces to a policy function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from policyserve import spaces
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.envs import EnvSpec
from policyserve.errors import InputError
from policyserve.policy.code_files import hash_file
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.transforms import Transform, Turn
from policyserve.policy.unsquashing import squash
from policyserve.rollouts.players.baselines import RULE, Baseline, BaselineActor
from policyserve.serving.arguments import SpacePair
from policyserve.serving.rules.network import RuleNetwork
from policyserve.spaces import Space

_as_imported: dict[str, str] = {}
"""The hash of each rule's modules. Python runs a module as it first was, whatever is saved."""


def build_rule(source: str, options: SourceOptions, pair: SpacePair) -> PolicyFunction:
    baseline = _open(source, options)
    seen, done = map(spaces.from_json, pair)
    function = PolicyFunction(
        observation_space=seen,
        action_space=done,
        input_transforms=[],
        network=RuleNetwork(BaselineActor(baseline, source, seen, done), source),
        distribution=None,
        action_transforms=[_AsLearnt(done)],
        version=fingerprint([baseline.version, *map(spaces.to_json, (seen, done))]),
        algorithm=RULE,
    )
    return function.guarded(options.guards) if options.guards else function


def find_spaces(source: str, options: SourceOptions, beside: Mapping[str, SpacePair]) -> SpacePair:
    """Those of its env, or else those that it declares, or else those of the policies beside it."""
    baseline = _open(source, options)
    if options.env:
        env = EnvSpec(options.env, options.env_config or {}).make()
        try:
            actor, *others = baseline.for_env(source, env).actors.values()
        finally:
            getattr(env, "close", lambda: None)()
        if others:
            raise InputError(
                f"The agents of {options.env} have different spaces, and a served rule has one "
                f"pair. Set {source}'s attributes observation_space and action_space instead."
            )
        return spaces_of(actor)
    declared = (getattr(baseline.target, f"{it}_space", None) for it in ("observation", "action"))
    if all(isinstance(it, gymnasium.Space) for it in declared):
        return spaces_of(baseline.target)
    first = next(iter(beside.values()), None)
    if first and all(_serve_one_env(first, other) for other in beside.values()):
        return first
    why = f"{', '.join(beside)} have different ones" if beside else "no policy is served beside it"
    raise InputError(
        f"The rule {source} needs spaces, and {why}. Name an env with --env ENV (`env` in a "
        "config), or set the rule's attributes observation_space and action_space."
    )


def spaces_of(holder: Any) -> SpacePair:
    return spaces.to_json(holder.observation_space), spaces.to_json(holder.action_space)


def _serve_one_env(one: SpacePair, other: SpacePair) -> bool:
    """Only an action's bounds matter, since an observation may lie outside its own."""
    return one[1] == other[1] and spaces.same_layout(*map(spaces.from_json, (one[0], other[0])))


def _open(source: str, options: SourceOptions) -> Baseline:
    import_modules(options.imports)
    baseline = Baseline.of(source)
    for module in (source.partition(":")[0], *baseline.modules):
        if _as_imported.setdefault(module, now := hash_file(module)) != now:
            raise InputError(
                f"{module} was edited after this server imported it. Restart the server, or save "
                "the new rule under another file name."
            )
    return baseline


@dataclass(frozen=True, eq=False)
class _AsLearnt(Transform):
    """Logs a rule's actions as `rollout` records them, at the scale that RLlib learns from."""

    name = "as_learnt"
    space: Space

    @property
    def unsquashes_to(self) -> Space:
        return self.space

    def apply(self, turn: Turn) -> None:
        turn.actions = turn.module_actions
        turn.module_actions = squash(self.space, turn.actions)

    def describe(self) -> str:
        return "give the rule's action as it is"
