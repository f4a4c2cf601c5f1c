"""Players that are no network: `random`, and the user's own rules."""

import copy
import importlib
import inspect
import os
import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from policyserve import envs, nests, spaces
from policyserve.checkpoints.agent_map import DEFAULT_MODULE
from policyserve.errors import EnvError, InputError, summarize
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.code_files import code_files, hash_file
from policyserve.policy.fingerprint import fingerprint, names_in
from policyserve.policy.unsquashing import is_squashed, squash
from policyserve.policy.versions import Versions
from policyserve.rollouts.envs.pool import blame
from policyserve.rollouts.players.lineup import Lineup, PolicyActor
from policyserve.rollouts.players.rule_state import shared_state
from policyserve.spaces import MASK_KEY, Space
from policyserve.wire.observations import describe_value, read_observation

RANDOM = "random"
RULE = "rule"

Rule = Callable[[Any], Any]
Trained = Callable[[Any], PolicyActor | None]
"""A policy that can play an agent, whose spaces stand in where the env declares none."""

_PLAIN = (int, float, str, tuple, list, dict, np.ndarray, np.generic)
_SCHEMES = ("s3:", "gs:", "gcs:")
_IMPORT_PATH = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def is_baseline(source: Any) -> bool:
    """A path that exists is a checkpoint's, whatever it is called."""
    if isinstance(source, str):
        named = source == RANDOM or bool(_IMPORT_PATH.fullmatch(source))
        return named and not (os.path.exists(source) or source.lower().startswith(_SCHEMES))
    return callable(source)


def is_rule(source: str) -> bool:
    return source != RANDOM and is_baseline(source)


class BaselineFault(Exception):
    """A rule raised, or gave an action that the env does not take."""

    def __init__(self, row: int, what: str) -> None:
        """`what` begins with the rule's name."""
        super().__init__(f"the baseline {what}")
        self.row, self.what = row, what


@dataclass(frozen=True)
class Baseline:
    """It has no spaces until it meets an env."""

    source: str
    version: str
    target: Any
    """A function, a class or a callable object. None for `random`."""
    modules: tuple[str, ...] = ()
    """Those of its code."""
    earlier_versions: tuple[str, ...] = ()
    agents, guarded = None, False

    @classmethod
    def of(cls, source: Any) -> "Baseline":
        if isinstance(source, str) and source == RANDOM:
            return cls(RANDOM, fingerprint(RANDOM), None)
        target = _imported(source) if isinstance(source, str) else source
        code = _code_of(target)
        module = str(getattr(code, "__module__", None))
        name = source if isinstance(source, str) else f"{module}:{code.__qualname__}"
        # Plain values may be loaded from a file, or set later. Other objects vary by process.
        settings = {k: v for k, v in _read_by(code).items() if isinstance(v, _PLAIN)}
        identity = [target, hash_file(module), settings]
        # What cannot be read is like nothing else, so that its job is never taken for another.
        version = fingerprint(identity, unreadable=uuid.uuid4().hex)
        files = code_files([module, name.partition(":")[0]], [target, settings])
        known = Versions.of_code(version, {} if files.keys() <= {module, "__main__"} else files)
        return cls(name, known.current, target, tuple(files), known.earlier)

    @property
    def algorithm(self) -> str:
        return RANDOM if self.target is None else RULE

    @property
    def versions(self) -> dict[str, str]:
        return {DEFAULT_MODULE: self.version}

    def for_env(self, name: str, env: Any, trained: Trained = lambda _: None) -> Lineup:
        """Agents that have the same spaces are one module, which is named for the first of them."""
        if not envs.is_multi_agent(env):
            return Lineup.alone(DEFAULT_MODULE, self._actor(name, env, None, trained))
        actors: dict[str, PolicyActor] = {}
        modules: dict[str, str] = {}
        by_spaces: dict[str, str] = {}
        for agent in envs.declared_agents(env) or [DEFAULT_MODULE]:
            actor = self._actor(name, env, agent, trained)
            kind = fingerprint([actor.observation_space, actor.action_space])
            modules[str(agent)] = by_spaces.setdefault(kind, str(agent))
            actors.setdefault(modules[str(agent)], actor)
        first = next(iter(actors))
        return Lineup(actors, lambda agent, _: modules.get(str(agent), first))

    def _actor(self, name: str, env: Any, agent: Any, trained: Trained) -> "BaselineActor":
        called = name if name == self.source else f"{name} ({self.source})"
        observation_space, action_space = envs.spaces_of(env, agent)
        if observation_space is None or action_space is None:
            if (actor := trained(agent)) is None:
                whose = "" if agent is None else f" for the agent {agent!r}"
                raise EnvError(
                    f"The baseline {called} needs spaces, and the env has none{whose}. Have it "
                    "declare observation_space and action_space, or add a policy that has them."
                )
            observation_space, action_space = actor.observation_space, actor.action_space
        return BaselineActor(self, called, observation_space, action_space)


class BaselineActor:
    """Stands in for a policy function. An episode's memory is its own copy of the rule."""

    masked = joint = False
    cannot_explore: str | None = None
    agents: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()

    def __init__(self, baseline: Baseline, name: str, observations: Space, actions: Space) -> None:
        self._target, self._name = baseline.target, name
        self.version, self.algorithm = baseline.version, baseline.algorithm
        self.observation_space, self.action_space = observations, actions
        self._parts = spaces.structure(actions)
        self.random_when_greedy = baseline.target is None
        self.memory = self
        self._rescales = any(map(is_squashed, nests.leaves(self._parts)))
        self._calls = 0
        self._shared: dict[str, str] = {}

    def check_shared_state(self) -> None:
        """Nothing could reset such a state, so each episode would sway the next."""
        now = {} if self._target is None else shared_state(self._target)
        self._shared = now | self._shared
        if changed := [name for name in now if now[name] != self._shared[name]]:
            raise InputError(
                f"The baseline {self._name} uses {min(changed, key=len)}, which changed as it "
                "played and which all episodes share, so its score would depend on their order. "
                "Keep its state in the attributes of a class, since each episode gets an instance "
                "of its own. For a cache, use functools.cache."
            )

    def initial(self, count: int) -> Array:
        return np.full(count, None, object)

    def __call__(self, batch: Batch) -> PolicyOutput:
        assert batch.memory is not None
        rules, rows = batch.memory.copy(), []
        seeds = batch.greedy_seeds if batch.seeds is None else batch.seeds
        for row in range(batch.size):
            # Ever more seldom, since it may read a large table. A shard ends with a check too.
            if self._calls.bit_count() <= 1:
                self.check_shared_state()
            self._calls += 1
            if rules[row] is None:
                try:
                    rules[row] = self.begin(0 if seeds is None else int(seeds[row]))
                except (Exception, SystemExit) as error:
                    raise self._fault(row, error) from error
            rows.append(self.act(rules[row], nests.row_of(batch.observations, row), row))
        actions = nests.concatenate(rows)
        if not self._rescales:
            return PolicyOutput(actions, actions, rules, {})
        # RLlib learns from a dataset's actions as they are, and unsquashes what it has learnt.
        learnt = squash(self.action_space, actions)
        return PolicyOutput(actions, learnt, rules, {}, own_actions=actions)

    def act(self, rule: Rule, observation: Any, row: int) -> Nest:
        """Its action, as a batch of one row."""
        try:
            action = rule(observation)
        except (Exception, SystemExit) as error:
            raise self._fault(row, error) from error
        return self._checked(action, row)

    def begin(self, seed: int = 0) -> Rule:
        """The rule as it is at an episode's start."""
        if self._target is None:
            return _Dice(self.action_space, seed)
        rule = self._target
        if isinstance(rule, type):
            wanted = inspect.signature(rule).parameters.keys() & {
                "observation_space",
                "action_space",
            }
            rule = rule(**{name: copy.deepcopy(getattr(self, name)) for name in wanted})
        else:
            with suppress(TypeError):  # it holds a lock or a connection, which episodes then share
                rule = copy.deepcopy(rule)
        owner = getattr(rule, "__self__", rule)
        if callable(getattr(owner, "reset", None)):
            if rule is self._target:
                raise TypeError("it has a state but cannot be copied. Give its class instead")
            owner.reset()
        if not (callable(rule) or hasattr(rule, "act")):
            raise TypeError("its class needs __call__(observation) or act(observation)")
        return rule if callable(rule) else rule.act  # type: ignore[no-any-return]

    def _fault(self, row: int, error: BaseException) -> BaselineFault:
        return BaselineFault(row, f"{self._name} {blame(error)}.")

    def _checked(self, action: Any, row: int) -> Nest:
        try:
            read = read_observation(self.action_space, action, "action")
            pairs = zip(nests.leaves(self._parts), nests.leaves(read), strict=True)
            if not all(_within(space, leaf) for space, leaf in pairs):
                raise InputError(f"it gave {nests.to_plain(action)!r:.200}.")
        except InputError as error:
            raise BaselineFault(
                row,
                f"{self._name} gave an action outside the action space "
                f"{spaces.shorthand(self.action_space)}: {str(error).removeprefix('action: ')}",
            ) from None
        return nests.map_leaves(np.ndarray.copy, read)  # a rule may reuse its array


def check_rules(lineups: Iterable[Lineup]) -> None:
    for lineup in lineups:
        for side in (lineup, *lineup.opponents.values()):
            for actor in side.actors.values():
                if isinstance(actor, BaselineActor):
                    actor.check_shared_state()


class _Dice:
    """Uniform, among the actions that the observation's mask allows if it has one."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space = copy.deepcopy(space)
        self._space.seed(seed)

    def __call__(self, observation: Any) -> Any:
        space = self._space
        if isinstance(observation, dict) and MASK_KEY in observation:
            mask = (np.ravel(observation[MASK_KEY]) > 0).astype(np.int8)
            if isinstance(space, Discrete):
                return space.sample(mask)
            if isinstance(space, MultiDiscrete):
                return space.sample(tuple(np.split(mask, np.cumsum(space.nvec)[:-1])))
        return space.sample()


def _imported(source: str) -> Any:
    module, _, path = source.partition(":")
    try:
        target: Any = importlib.import_module(module)
        for part in path.split("."):
            target = getattr(target, part)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import the rule {source} ({summarize(error)}). Expected module:function "
            "or module:Class, with the module, less its .py, in this folder or on PYTHONPATH."
        ) from error
    if not callable(target):
        raise InputError(
            f"The baseline {source}: expected a function or a class, received "
            f"{describe_value(target)}."
        )
    return target


def _code_of(target: Any) -> Any:
    code = inspect.unwrap(getattr(target, "func", target))  # a partial's, or a decorator's
    return code if hasattr(code, "__qualname__") else type(code)


def _read_by(code: Any) -> dict[str, Any]:
    """A class's attributes, and what its methods or a function take from their module."""
    members = vars(code) if isinstance(code, type) else {"": code}
    found = {name: value for name, value in members.items() if not name.startswith("_")}
    for member in members.values():
        if isinstance(member, FunctionType):
            found |= {name: member.__globals__.get(name) for name in names_in(member.__code__)}
            found[f"{member.__name__} defaults"] = member.__defaults__
    return found


def _within(space: Space, leaf: Array) -> bool:
    return not isinstance(space, Box) or nests.all_true((leaf >= space.low) & (leaf <= space.high))
