"""Cut a PolicyOutput into the Step or Steps that each caller gets."""

from typing import Any

import numpy as np

from policyserve.nests import Nest, row_of
from policyserve.policy.batch import PolicyOutput
from policyserve.policy.state import tokens
from policyserve.policy.state.memory import records_of
from policyserve.wire.steps import Step, Steps


def step_at(output: PolicyOutput, row: int, version: str) -> Step:
    step = Step(row_of(output.actions, row), _token(output, row, version), version)
    for name, values in output.included.items():
        setattr(step, name, row_of(values, row))
    return step


def steps_between(output: PolicyOutput, start: int, stop: int, version: str) -> Steps:
    rows = range(start, stop)

    def cut(values: Nest) -> Any:
        if isinstance(values, np.ndarray):
            return values[start:stop]
        return [row_of(values, row) for row in rows]

    states: list[str | None] = [None] * len(rows)
    if output.memory is not None:
        states = [tokens.encode(version, it) for it in records_of(output.memory[start:stop])]
    included = {name: cut(values) for name, values in output.included.items()}
    return Steps(cut(output.actions), states, version, **included)


def _token(output: PolicyOutput, row: int, version: str) -> str | None:
    if output.memory is None:
        return None
    return tokens.encode(version, output.memory[row : row + 1].tobytes())
