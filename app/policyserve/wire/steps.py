"""What a policy answers, in process or through the client."""

import enum
from dataclasses import dataclass
from typing import Any, Final

INCLUDES: Final = ("probabilities", "log_prob", "q_values", "value")


class Omitted(enum.Enum):
    """Marks an argument that was left out, where `None` has a meaning of its own."""

    OMITTED = "omitted"

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED: Final = Omitted.OMITTED


@dataclass(slots=True, eq=False)
class Step:
    """One action. The last four fields are None unless `include` named them."""

    action: Any
    state: str | None
    version: str
    probabilities: Any = None
    log_prob: float | None = None
    q_values: Any = None
    value: float | None = None


@dataclass(slots=True, eq=False)
class Steps:
    """A batch of actions. Item `i` of every field but `version` belongs to observation `i`."""

    actions: Any
    states: list[str | None]
    version: str
    probabilities: Any = None
    log_prob: Any = None
    q_values: Any = None
    value: Any = None


@dataclass(slots=True, eq=False)
class AgentsStep:
    """One env step's actions, by agent, and one state for them all."""

    actions: dict[Any, Any]
    state: str | None
    version: str
