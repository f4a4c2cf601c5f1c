"""What a candidate is judged by, checked."""

import math
from dataclasses import dataclass
from typing import Any

from policyserve.errors import InputError
from policyserve.jobs.limits import Limit, read_limits
from policyserve.rollouts.measures import Measure, read_measures
from policyserve.wire.observations import describe_value


@dataclass(frozen=True)
class Criteria:
    max_regression: float = 0.0
    by: str | None = None
    """The tag within whose values policies are compared."""
    limits: tuple[Limit, ...] = ()

    @classmethod
    def of(cls, max_regression: Any, by: Any, limits: Any) -> "Criteria":
        if not (isinstance(max_regression, int | float) and 0 <= max_regression < math.inf):
            raise InputError(
                f"max_regression: expected a number, 0 or more, received {max_regression!r}."
            )
        if by is not None and not (isinstance(by, str) and by and by.isprintable()):
            raise InputError(
                f"by: expected the name of one tag, such as site, received {describe_value(by)}."
            )
        criteria = cls(max_regression, by, read_limits(limits))
        criteria.measures()
        return criteria

    def measures(self) -> list[Measure]:
        """One for each limit."""
        return [read_measures(None, [limit.measure])[0] for limit in self.limits]
