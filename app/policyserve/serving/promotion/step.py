"""Where a stepped promotion has got to. The config holds this beside the split that it made."""

from datetime import datetime
from typing import Any, NamedTuple

from policyserve.errors import InputError

_FORMAT = 1


class Step(NamedTuple):
    policy: str
    share: float
    since: datetime

    @classmethod
    def read(cls, record: Any) -> "Step | None":
        if record is None:
            return None
        try:
            since = datetime.fromisoformat(record["since"])
            if record["format_version"] == _FORMAT and since.tzinfo:
                return cls(str(record["policy"]), float(record["share"]), since)
        except (LookupError, TypeError, ValueError):
            pass
        raise InputError(
            "The config's record for `promote --steps` was edited, or a newer policyserve wrote "
            "it. Upgrade, or remove it."
        )

    def record(self) -> dict[str, Any]:
        return self._asdict() | {"since": self.since.isoformat(), "format_version": _FORMAT}
