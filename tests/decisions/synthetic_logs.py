"""Write a log straight from arrays, with no policy: a million decisions take about a second."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box, Discrete

from policyserve import nests, spaces
from policyserve.decisions import files
from policyserve.decisions.columns import spread, to_column

START = datetime(2026, 1, 1, tzinfo=UTC)
OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (4,)), Discrete(2)


def write_episodes(
    uri,
    policy,
    rewards,
    *,
    starts=None,
    step_s=0.001,
    ids=None,
    tags=None,
    info=None,
    observations=None,
    actions=None,
    applied_actions=None,
    overridden=None,
    interventions=None,
    split=None,
    observation_space=OBSERVATIONS,
    action_space=ACTIONS,
    version="0" * 16,
):
    """Writes whole episodes of one length, as a file of decisions and one of rewards.

    Args:
        rewards: (episodes, steps). So are `overridden`, `interventions` and each of `info`, where
            NaN leaves a measure out. The leaves of `observations` and of both kinds of action
            begin with those two axes.
        starts: Each episode's start, in seconds after START. By default they are a second apart.
        tags: By name, one text for all the episodes or one for each.
        overridden: Where `applied_actions` are reported. The default is everywhere.
        split: A `Split` by which an alias chose the policy.

    Returns:
        The episodes' IDs.
    """
    count, length = np.shape(rewards)
    size, episode = count * length, np.repeat(np.arange(count), length)
    step = np.tile(np.arange(length), count)
    starts = np.arange(count) if starts is None else np.asarray(starts)
    times = ((START.timestamp() + starts[episode] + step * step_s) * 1e6).round().astype(np.int64)
    ids = [f"{policy}-{i}-{start}" for i, start in enumerate(starts)] if ids is None else list(ids)

    def members(given, space):
        if given is None:
            return to_column(nests.take(spaces.examples(space, 1), np.zeros(size, int)))
        return to_column(nests.map_leaves(lambda it: it.reshape(size, *it.shape[2:]), given))

    def only(column, present):
        return spread(column.filter(present), present)

    seen, done = members(observations, observation_space), members(actions, action_space)
    last, nulls = step == length - 1, pa.nulls(size)
    shared = {"time": times, "episode_id": pa.array(ids).take(episode), "step": step}
    shared |= {"request_id": nulls, "agent_id": nulls}
    decided = dict.fromkeys(["action", "own_action", "module_action"], done)
    decided |= dict.fromkeys(["log_prob", "intervention", "seed", "prev_reward"], nulls)
    decided |= {"observation": seen, "explored": np.zeros(size, bool)}
    if interventions is not None:
        decided["intervention"] = only(pa.repeat("bounds", size), np.ravel(interventions))
    if tags:
        texts = np.stack([np.broadcast_to(it, count) for it in tags.values()], axis=1)
        decided["tags"] = _maps(list(tags), texts, np.ones(texts.shape, bool)).take(episode)
    if split:
        routing = {"alias": split.alias, "probability": split.shares[policy], "split": split.text}
        decided |= {name: only(pa.repeat(it, size), step == 0) for name, it in routing.items()}
    rewarded = {"reward": np.ravel(rewards).astype(float), "observation": only(seen, last)}
    rewarded |= {"terminated": last, "truncated": np.zeros(size, bool)}
    if info:
        numbers = np.stack([np.ravel(it) for it in info.values()], axis=1).astype(float)
        rewarded["info"] = _maps(list(info), numbers, ~np.isnan(numbers))
    if applied_actions is not None:
        present = np.ones(size, bool) if overridden is None else np.ravel(overridden)
        rewarded["applied_action"] = only(members(applied_actions, action_space), present)
    origin = files.LoggedPolicy(policy, version, observation_space, action_space)
    latest = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(times.max()))
    for kind, columns in ((files.DECISIONS, decided), (files.REWARDS, rewarded)):
        path = Path(uri, files.file_name(kind, policy, latest))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files.encode(kind, origin, shared | columns))
    return ids


def _maps(names, values, present):
    offsets = np.concatenate([[0], present.sum(axis=1).cumsum()]).astype(np.int32)
    keys = pa.array(names).take(np.nonzero(present)[1])
    return pa.MapArray.from_arrays(offsets, keys, pa.array(values[present]))
