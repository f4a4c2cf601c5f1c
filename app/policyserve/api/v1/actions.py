"""`act` and `act_batch`: from a decoded body to a batch, and from its output to the answer."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from policyserve.api.limits import Limits
from policyserve.api.problems import unknown_field
from policyserve.errors import InputError, PolicyServeError, StateVersionError
from policyserve.policy.answers import steps_between
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.queries import read_batch_query, read_query, require_alone
from policyserve.policy.state.tokens import version_of
from policyserve.wire.fields import ACT, PLURALS, Document
from policyserve.wire.observations import count_rows, stack_alike
from policyserve.wire.splits import read_split

_FIELDS = {
    "act": ("observation", *(field.name for field in ACT)),
    "act_batch": ("observations", *(field.plural or field.name for field in ACT)),
}
_ACT, _ACT_BATCH = map(frozenset, _FIELDS.values())
_PLURALS = {"observation": "observations", **PLURALS}
_SHARED = _ACT.difference(_PLURALS)
_TEXT = frozenset((str,))


def batching_key(request: Document) -> Hashable:
    """Equal for `act` requests that can be the rows of one batch."""
    if _SHARED.isdisjoint(request):
        return tuple(request)
    shared = []
    for name in _SHARED:
        value = request.get(name)
        if type(value) is list and _TEXT.issuperset(map(type, value)):
            value = tuple(value)
        elif value is not None and type(value) not in (bool, str):  # 1 would pass for true
            return id(request)
        shared.append(value)
    return tuple(request), *shared


class Actions:
    def __init__(self, function: PolicyFunction, limits: Limits) -> None:
        self._function = function
        self._limits = limits

    def read_act(self, request: Document) -> Batch:
        require_alone(self._function)  # first, since no other fields would help
        if "split" in request:
            return _chosen_by_alias(self.read_act, request, [request.get("state")])
        if "observation" not in request or not _ACT.issuperset(request):
            raise _wrong_fields("act", request)
        if "seed" in request:
            request["seed"] = whole_to_int(request["seed"])
        if self._function.memory is None and request.get("state") is not None:
            refuse_token("state", request["state"], self._function.version)
        return read_query(self._function, request)

    def read_acts(self, requests: Sequence[Document]) -> Batch | None:
        """Requests of one `batching_key` as a batch. None if they must be read singly."""
        first = requests[0]
        if "observation" not in first or not _ACT.issuperset(first):
            return None
        merged = {name: first[name] for name in first if name in _SHARED}
        for name in first.keys() - _SHARED:
            merged[_PLURALS[name]] = [request[name] for request in requests]
        stacked = stack_alike(self._function.observation_space, merged["observations"])
        try:
            if stacked is not None:
                return self.read_act_batch(merged | {"observations": stacked})
        except PolicyServeError:
            pass
        return None

    def read_act_batch(self, request: Document) -> Batch:
        require_alone(self._function)
        if "split" in request:
            return _chosen_by_alias(self.read_act_batch, request, request.get("states"))
        if "observations" not in request or not _ACT_BATCH.issuperset(request):
            raise _wrong_fields("act_batch", request)
        space = self._function.observation_space
        self._limits.check_rows(count_rows(space, request["observations"]))
        if type(request.get("seeds")) is list:
            request["seeds"] = [whole_to_int(seed) for seed in request["seeds"]]
        batch = read_batch_query(self._function, request)
        if self._function.memory is None and type(request.get("states")) is list:
            for row, state in enumerate(request["states"]):
                if state is not None:
                    refuse_token(f"states[{row}]", state, self._function.version)
        return batch

    def write_acts(self, batch: Batch, output: PolicyOutput, row: int) -> list[Document]:
        """An answer for each row."""
        version = self._function.version
        steps = steps_between(output, row, row + batch.size, version)
        answers = [
            {"action": action, "state": state, "version": version}
            for action, state in zip(_rows(steps.actions), steps.states, strict=True)
        ]
        for name in batch.include:
            for answer, value in zip(answers, _rows(getattr(steps, name)), strict=True):
                answer[name] = value
        return answers

    def write_act_batch(self, batch: Batch, output: PolicyOutput, row: int) -> list[Document]:
        """One answer for all the rows."""
        steps = steps_between(output, row, row + batch.size, self._function.version)
        answer = {"actions": steps.actions, "states": steps.states, "version": steps.version}
        for name in batch.include:
            answer[name] = getattr(steps, name)
        return [answer]


def refuse_token(field: str, state: Any, own_version: str) -> None:
    """Any other state is ignored. A token shows that this policy replaced a stateful one."""
    if version := version_of(state):
        raise StateVersionError(
            f"{field}: expected null, since policy version {own_version} keeps no "
            f"state, received a token of version {version}. Start a new episode with null."
        )


def _chosen_by_alias(read: Callable[[Document], Batch], request: Document, states: Any) -> Batch:
    """An alias chooses only at an episode's start."""
    batch = read({name: value for name, value in request.items() if name != "split"})
    if request["split"] is not None:
        split, nothing = read_split(request["split"]), [None] * batch.size
        if not (type(states) is list and len(states) == batch.size):
            states = nothing
        rows = zip(states, batch.keys or nothing, strict=True)
        batch.splits = [split if it is None and not (key and key[1]) else None for it, key in rows]
    return batch


def _rows(values: Any) -> Any:
    return values.tolist() if type(values) is np.ndarray and values.ndim == 1 else values


def whole_to_int(number: Any) -> Any:
    """Some languages write every number as 7.0. Past 2**53 digits may have been lost."""
    is_whole = type(number) is float and number.is_integer() and abs(number) < 2**53
    return int(number) if is_whole else number


def _wrong_fields(route: str, request: Document) -> InputError:
    known = _FIELDS[route]
    [other] = _FIELDS.keys() - {route}
    for name in request:
        if name not in known:
            hint = ""
            if name == _FIELDS[other][0]:
                hint = f" Did you mean {known[0]!r}, or the route {other}?"
            elif name == "deterministic":
                hint = " Actions are greedy unless 'explore' is true."
            return unknown_field(name, known, hint)
    return InputError(f"{known[0]}: expected what the env gave, received nothing.")
