"""The checkpoint behind a job's policy, which RLlib plays for the check."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from policyserve.checkpoints.source_options import SourceOptions
from policyserve.rollouts.players.lineup import Lineup
from policyserve.storage import Location


@dataclass(frozen=True, kw_only=True)
class CheckpointOrigin:
    location: Location
    options: SourceOptions
    has_callbacks: bool
    module_id: str | None = None
    """Of a `Policy` that the caller loaded, which plays under the default ID."""
    has_changed: Callable[[], bool] | None = None
    """Whether the files are no longer those that such a policy was loaded from."""

    def lineup_to_check(self, lineup: Lineup) -> Lineup:
        """Under RLlib's names, and without the guards, which RLlib does not have."""
        actors: dict[str, Any] = dict(lineup.actors)
        actors = {
            name: replace(it, guards=None) if it.guards else it for name, it in actors.items()
        }
        if self.module_id is not None:
            return Lineup.alone(self.module_id, *actors.values())
        return replace(lineup, actors=actors)
