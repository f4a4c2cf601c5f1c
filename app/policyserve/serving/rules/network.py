"""A rule in the place of a network. An instance's attributes travel in the state token."""

import copy
import logging
import re
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from policyserve import nests, spaces
from policyserve.errors import ActionError, InputError
from policyserve.nests import Array, Nest
from policyserve.policy.networks.network import ACTIONS, STATE_IN, STATE_OUT
from policyserve.policy.transforms import OBSERVATIONS
from policyserve.rollouts.envs.pool import blame
from policyserve.rollouts.players.baselines import BaselineActor, BaselineFault
from policyserve.rollouts.players.rule_state import shared_state
from policyserve.serving.rules import attributes

logger = logging.getLogger("policyserve")

STATE_BYTES = 1024
_LENGTH_BYTES = 2
_TRIAL_STEPS = 512
_GROWTH_BYTES = 128
_KEEP_IT_PLAIN = (
    "A served rule keeps its state in its own instance's attributes, as numbers, text, arrays, "
    f"lists, dicts or a deque, of at most {STATE_BYTES:,} bytes in all."
)


class RuleNetwork:
    """Making one plays a made-up episode, and raises InputError if a server cannot play it right.

    Each step gets a shallow copy of one instance, with the attributes that its episode has changed.
    Those that are large, or are not plain data, are shared, and must stay as they are.
    """

    runtime, device = "python", "cpu"
    extras: frozenset[str] = frozenset()

    def __init__(self, actor: BaselineActor, name: str) -> None:
        self._actor, self._name = actor, name
        try:
            self._rule = actor.begin()
        except (Exception, SystemExit) as error:
            raise InputError(f"The rule {name} {blame(error)} as it was made.") from error
        self._instance = _instance_of(self._rule, name)
        self._initial: dict[str, bytes] = {}
        for key, value in getattr(self._instance, "__dict__", {}).items():
            with suppress(TypeError, OverflowError, RecursionError):
                if len(data := attributes.encode(value)) <= STATE_BYTES:
                    self._initial[key] = data
        self.initial_state: dict[str, Nest] = {}
        if self._instance is not None:
            self.initial_state = {"attributes": self._record({})}
        self._shared, self._calls = shared_state(self._rule), 0
        self._try_an_episode()

    def on_cpu(self) -> "RuleNetwork":
        return self

    def run(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        """A rule has one way to act, so it takes no notice of `seeds`."""
        outputs = self._play(inputs[OBSERVATIONS], inputs.get(STATE_IN))
        self._calls += 1
        # Ever more seldom. To refuse now would stop the policy that a rollback returns to.
        if self._calls.bit_count() == 1 and (fault := self._shared_fault()):
            logger.error(f"{fault} Until then, episodes and replicas sway one another.")
        return outputs

    def _play(self, observations: Nest, state: Nest) -> dict[str, Nest]:
        actions, records = [], []
        for row in range(len(nests.leaves(observations)[0])):
            rule = self._rule
            if self._instance is not None:
                own = self._restored(state["attributes"][row])
                rule = own if rule is self._instance else MethodType(rule.__func__, own)  # type: ignore[attr-defined]
            try:
                actions.append(self._actor.act(rule, nests.row_of(observations, row), row))
            except BaselineFault as fault:
                raise ActionError(f"The rule {fault.what}") from fault
            if self._instance is not None:
                records.append(self._record(self._changed(own)))
        outputs = {ACTIONS: nests.concatenate(actions)}
        return outputs | {STATE_OUT: {"attributes": np.stack(records)}} if records else outputs

    def _restored(self, record: Array) -> Any:
        own = copy.copy(self._instance)
        try:
            changed = attributes.decode(_content(record))
            for key, data in self._initial.items():
                vars(own)[key] = attributes.decode(data)
            vars(own).update(changed)
        except (InputError, ValueError, TypeError, LookupError, RecursionError):
            raise InputError(f"state: expected a token that {self._name} gave.") from None
        return own

    def _changed(self, own: Any) -> dict[str, Any]:
        changed, first = {}, vars(self._instance)
        for key, value in vars(own).items():
            if key in first and value is first[key]:
                continue
            try:
                if attributes.encode(value) != self._initial.get(key):
                    changed[key] = value
            except (TypeError, OverflowError, RecursionError) as error:
                raise ActionError(
                    f"The rule {self._name} set self.{key} to what a state token cannot hold "
                    f"({error}). {_KEEP_IT_PLAIN}"
                ) from None
        if gone := first.keys() - vars(own).keys():
            raise ActionError(f"The rule {self._name} deleted self.{min(gone)}. Set it to None.")
        return changed

    def _record(self, changed: dict[str, Any]) -> Array:
        if len(data := attributes.encode(changed)) > STATE_BYTES:
            raise ActionError(
                f"The rule {self._name} has {len(data):,} bytes of state, most of it in "
                f"self.{_largest(changed)}. {_KEEP_IT_PLAIN}"
            )
        padded = len(data).to_bytes(_LENGTH_BYTES, "little") + data.ljust(STATE_BYTES, b"\0")
        return np.frombuffer(padded, np.uint8)

    def _try_an_episode(self) -> None:
        observations = spaces.examples(self._actor.observation_space, 16)
        state = nests.map_leaves(lambda leaf: leaf[None], self.initial_state)
        held = []
        for step in range(_TRIAL_STEPS if state else 16):
            row = slice(step % 16, step % 16 + 1)
            seen = nests.map_leaves(np.ndarray.copy, nests.take(observations, row))
            try:
                state = self._play(seen, state).get(STATE_OUT)
            except ActionError as error:
                space = spaces.shorthand(self._actor.observation_space)
                raise InputError(
                    f"{error} It was tried on made-up observations of {space}."
                ) from None
            if state:
                held.append(_content(state["attributes"][0]))
        if held and len(held[-1]) > max(map(len, held[: len(held) // 2])) + _GROWTH_BYTES:
            raise InputError(
                f"The rule {self._name} adds to self.{_largest(attributes.decode(held[-1]))} "
                f"without end, so a long episode would fail. {_KEEP_IT_PLAIN}"
            )
        if fault := self._shared_fault():
            raise InputError(fault)

    def _shared_fault(self) -> str | None:
        now = shared_state(self._rule)
        if not (changed := [it for it in now if now[it] != self._shared.get(it, now[it])]):
            return None
        names = [
            re.sub(r"^its attributes(\.__self__)?\.(?!__self__)", "self.", it) for it in changed
        ]
        name = min(names, key=lambda it: (it.startswith("its "), len(it)))
        return (
            f"The rule {self._name} changes {name} as it plays, which all episodes share. "
            f"{_KEEP_IT_PLAIN} For a cache, use functools.cache."
        )


def _instance_of(rule: Any, name: str) -> Any:
    """The object that may hold a state, or None for a function."""
    owner = getattr(rule, "__self__", rule)
    is_code = isinstance(owner, FunctionType | partial | type | ModuleType | np.ufunc)
    if is_code or owner is None or hasattr(owner, "__wrapped__"):
        return None
    if not hasattr(owner, "__dict__") or any(vars(it).get("__slots__") for it in type(owner).mro()):
        raise InputError(f"The rule {name} has __slots__, which hide its state. Remove them.")
    return owner


def _content(record: Array) -> bytes:
    data = record.tobytes()
    return data[_LENGTH_BYTES:][: int.from_bytes(data[:_LENGTH_BYTES], "little")]


def _largest(changed: dict[str, Any]) -> str:
    return max(changed, key=lambda key: len(attributes.encode(changed[key])))
