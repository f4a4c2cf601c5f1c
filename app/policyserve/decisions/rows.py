"""What a replica holds of each decision, refusal and reward, and how they become columns."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve import nests, spaces
from policyserve.decisions.columns import spread, to_column
from policyserve.decisions.files import INFO, TAGS, LoggedPolicy
from policyserve.nests import Array, Nest
from policyserve.spaces import Space
from policyserve.wire.splits import Split
from policyserve.wire.step_keys import StepKey
from policyserve.wire.tags import Tags

KINDS = {"bounds": 1, "change": 2}
_NO_KEY = None, None, None
_INTERVENTIONS = pa.array(
    ",".join(kind for kind, bit in KINDS.items() if bits & bit) or None
    for bits in range(2 ** len(KINDS))
)


class Decided(NamedTuple):
    """One batch. A field that is None is so for every row."""

    time_us: int
    size: int
    request_ids: Sequence[str] | None
    keys: Sequence[StepKey | None] | None
    agents: Sequence[str] | None
    observations: Nest
    prev_rewards: Array | None
    explored: bool
    seeds: Array | None
    log_probs: Array | None
    actions: Nest
    module_actions: Nest
    own_actions: Nest
    interventions: Array | None
    splits: Sequence[Split | None] | None
    tags: Sequence[Tags | None] | None
    prev_actions: Sequence[Nest] | None
    steps_seen: Array | None
    module_id: str | None
    """Only for `act_agents`."""


class Refused(NamedTuple):
    time_us: int
    size: int
    request_id: str
    keys: Sequence[StepKey]
    refusal: str
    split: Split | None
    tags: Sequence[Tags | None]


class Rewarded(NamedTuple):
    time_us: int
    request_id: str
    episode_id: str
    step: int
    agent_id: str | None
    reward: float
    terminated: bool = False
    truncated: bool = False
    observation: Nest = None
    """A batch of one row, at an episode's end only."""
    info: dict[str, float] | None = None
    applied_action: Nest = None
    module_id: str | None = None
    """Of a policy with several, one that has the agent's spaces."""


def decision_columns(held: Sequence[Decided], origin: LoggedPolicy) -> dict[str, Any]:
    every: Any = Decided._make(zip(*held, strict=True))
    sizes = every.size

    def listed(parts: Sequence[Sequence[Any] | None]) -> list[Any]:
        pairs = zip(parts, sizes, strict=True)
        return list(chain.from_iterable(part or [None] * size for part, size in pairs))

    def numbers(parts: Sequence[Array | None]) -> pa.Array:
        if not (given := [part for part in parts if part is not None]):
            return pa.nulls(sum(sizes))
        known = pa.array(np.concatenate(given), from_pandas=True)  # NaN becomes null
        return spread(known, np.repeat(_are_given(parts), sizes))

    episode_ids = steps = agent_ids = pa.nulls(sum(sizes))
    if any(every.keys):
        keys = [key or _NO_KEY for key in listed(every.keys)]
        episode_ids, steps, agent_ids = ([key[part] for key in keys] for part in range(3))
    if any(every.agents):
        named = (
            pa.array(agent_ids, pa.string()) if any(every.keys) else pa.scalar(None, pa.string())
        )
        agent_ids = pc.coalesce(pa.array(listed(every.agents), pa.string()), named)
    actions = own_actions = to_column(nests.concatenate(every.actions))
    if every.own_actions[0] is not None:
        own_actions = to_column(nests.concatenate(every.own_actions))
    sparse = _routing(listed(every.splits), origin.policy) if any(every.splits) else {}
    if any(every.tags):
        sparse["tags"] = _tag_column(listed(every.tags))
    if any(every.prev_actions):
        sparse["prev_action"] = _members(listed(every.prev_actions), origin.action_space)
    if any(every.module_id):
        sparse["module_id"] = pa.array(every.module_id).take(np.arange(len(held)).repeat(sizes))
    return sparse | {
        "time": np.repeat(every.time_us, sizes),
        "request_id": listed(every.request_ids),
        "episode_id": episode_ids,
        "step": steps,
        "agent_id": agent_ids,
        "observation": to_column(nests.concatenate(every.observations)),
        "action": actions,
        "log_prob": numbers(every.log_probs),
        "own_action": own_actions,
        "intervention": _INTERVENTIONS.take(numbers(every.interventions).cast(pa.uint8())),
        "module_action": to_column(nests.concatenate(every.module_actions)),
        "explored": np.repeat(every.explored, sizes),
        "seed": numbers(every.seeds),
        "prev_reward": numbers(every.prev_rewards),
        "steps_seen": numbers(every.steps_seen),
    }


def _routing(splits: list[Split | None], policy: str) -> dict[str, Any]:
    """A split that gives this policy no share did not choose it."""
    own = [it if it and it.shares.get(policy) else None for it in splits]
    return {
        "alias": [it and it.alias for it in own],
        "probability": [it and it.shares[policy] for it in own],
        "split": [it and it.text for it in own],
    }


def refusal_columns(held: Sequence[Refused], policy: str) -> dict[str, Any]:
    names = "time", "request_id", "refusal", "episode_id", "step", "agent_id"
    rows = [(it.time_us, it.request_id, it.refusal, *key) for it in held for key in it.keys]
    # An alias chooses only at an episode's start.
    splits = [None if step else it.split for it in held for _, step, _ in it.keys]
    columns: dict[str, Any] = dict(zip(names, zip(*rows, strict=True), strict=True))
    columns["tags"] = _tag_column([tags for it in held for tags in it.tags])
    return columns | _routing(splits, policy)


def reward_columns(held: Sequence[Rewarded], origin: LoggedPolicy) -> dict[str, Any]:
    columns = dict(zip(("time", *Rewarded._fields[1:]), zip(*held, strict=True), strict=True))
    members = {
        it: _members(columns[it], origin.space_of(it)) for it in ("observation", "applied_action")
    }
    infos = [info and list(info.items()) for info in columns["info"]]
    return columns | members | {"info": pa.array(infos, INFO)}


def _members(rows: Sequence[Nest], space: Space) -> pa.Array:
    """Each is a batch of one row, or None."""
    given = [nest for nest in rows if nest is not None]
    # With none, an example that no row points to gives the column its type.
    column = to_column(nests.concatenate(given or [spaces.examples(space, 1)]))
    return spread(column, _are_given(rows))


def _tag_column(rows: Sequence[Tags | None]) -> pa.Array:
    """Rows mostly share their tags, and converting each row's takes ten times as long."""
    places = {tags: place for place, tags in enumerate(dict.fromkeys(rows))}
    distinct = pa.array([tags and list(tags.pairs) for tags in places], TAGS)
    return distinct.take(np.fromiter(map(places.__getitem__, rows), np.int64, len(rows)))


def _are_given(parts: Sequence[Any]) -> Array:
    return np.array([part is not None for part in parts])
