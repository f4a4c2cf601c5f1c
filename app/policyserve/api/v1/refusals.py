"""A refused request's steps go to the decision log too."""

from contextlib import suppress
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any

from policyserve.errors import InputError, PolicyServeError
from policyserve.wire.splits import read_split
from policyserve.wire.step_keys import read_key
from policyserve.wire.tags import Tags, read_tags

if TYPE_CHECKING:
    from policyserve.decisions.writer import DecisionLog


def log_refusal(
    log: "DecisionLog", request: dict[Any, Any], error: Exception, request_id: str, most: int
) -> None:
    """So that its episodes are not lost. Any field may be the wrong one, so each is checked."""
    rows: Any = [(request.get("episode_id"), request.get("step"), request.get("agent_id"))]
    keys, tags, split = [], [], None
    with suppress(TypeError):
        if type(ids := request.get("episode_ids")) is not str and ids is not None:
            agents = request.get("agent_ids")
            steps: Any = request.get("steps")
            rows = zip(ids, steps, repeat(None) if agents is None else agents, strict=False)
    for row, (episode_id, step, agent_id) in enumerate(islice(rows, most)):
        if episode_id is not None and step is not None:
            with suppress(InputError):
                keys.append(read_key(episode_id, step, agent_id))
                tags.append(_sound_tags(request.get("tags"), row))
    if keys:
        with suppress(InputError):
            split = read_split(request["split"]) if "split" in request else None
        code = (error if isinstance(error, PolicyServeError) else PolicyServeError).code
        log.refuse(request_id, keys, code, split, tags)


def _sound_tags(given: Any, row: int) -> Tags | None:
    try:
        return read_tags(given[row] if type(given) is list else given)
    except (InputError, IndexError):
        return None
