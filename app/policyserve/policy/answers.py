"""Cut an Outcome into the Step or Steps that each caller gets."""

from typing import Any

import numpy as np

from policyserve.nests import Nest, row_of
from policyserve.policy.batch import Outcome
from policyserve.policy.state import tokens
from policyserve.wire.steps import Step, Steps


def step_at(outcome: Outcome, row: int, version: str) -> Step:
    step = Step(row_of(outcome.actions, row), _token(outcome, row, version), version)
    for name, values in outcome.included.items():
        setattr(step, name, row_of(values, row))
    return step


def steps_between(outcome: Outcome, start: int, stop: int, version: str) -> Steps:
    rows = range(start, stop)

    def cut(values: Nest) -> Any:
        if isinstance(values, np.ndarray):
            return values[start:stop]
        return [row_of(values, row) for row in rows]

    states: list[str | None] = [None] * len(rows)
    if outcome.memory is not None:
        states = [_token(outcome, row, version) for row in rows]
    included = {name: cut(values) for name, values in outcome.included.items()}
    return Steps(cut(outcome.actions), states, version, **included)


def _token(outcome: Outcome, row: int, version: str) -> str | None:
    if outcome.memory is None:
        return None
    return tokens.encode(version, outcome.memory[row : row + 1].tobytes())
