"""Trace a policy of the old API stack."""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Any

import numpy as np

from ..envs.spaces import is_a, to_plain
from ..failures import Refusal
from ..restoring.rollout_worker import RolloutWorkerRun
from .filters import describe_filter, is_rllibs
from .passes import LOGITS, action_rule, has_stock_rule, named, rows_of, state_name
from .policy_passes import PolicyPasses, shifts

_CONNECTORS = re.compile(
    r"(ClipRewardAgent|ObsPreprocessor|StateBuffer|ViewRequirementAgent|ConvertToNumpy"
    r"|(Concurrent)?MeanStdObservationFilterAgent|(Normalize|Clip|Immutable)Actions)Connector"
)
_FLATTENERS = ("NoPreprocessor", "OneHotPreprocessor", "MultiBinaryPreprocessor")


def trace_policy(
    run: RolloutWorkerRun, module_id: str, steps: list[dict[str, Any]]
) -> dict[str, Any]:
    policy, calls = run.policies[module_id], run.calls[module_id].kept
    config = policy.config
    if config.get("observation_fn") or (config.get("multiagent") or {}).get("observation_fn"):
        raise Refusal("its observation_fn is code of its own. Move that into an env wrapper")
    connectors = _connectors(policy)
    space = getattr(policy.observation_space, "original_space", policy.observation_space)
    spaces = [to_plain(space), to_plain(policy.action_space)]
    preprocessor = _preprocessor(run, module_id, connectors)
    before = _flattening(preprocessor, space, steps) + describe_filter(run.filter_of(module_id))

    batch = rows_of([_columns(policy, inputs) for inputs, _ in calls])
    rows, feeds = {}, []
    for key, column in batch.items():
        if key.startswith("state_in_"):
            rows.update(named(column, state_name("in", int(key.rpartition("_")[2]))))
        else:
            rows.update(named(column, key))
            feeds += _feed(key, policy.view_requirements.get(key), column, connectors)

    actions = rows_of([outputs[0] for _, outputs in calls])
    extras = {
        key: rows_of([outputs[2][key] for _, outputs in calls])
        for key in (LOGITS, "q_values", "vf_preds")
        if key in calls[0][1][2]
    }
    gives_q_values = "q_values" in extras and is_a(policy.action_space, "Discrete")
    logits = "q_values" if gives_q_values else LOGITS
    stock = gives_q_values or (
        LOGITS in extras and has_stock_rule(policy.dist_class, policy.action_space)
    )
    passes = PolicyPasses(policy, batch, rows, logits if stock else None)
    return {
        **action_rule(stock, extras.get(logits), actions),
        **passes.graphs(),
        "network": f"{type(policy.model).__name__} ({config['framework']})",
        "rows": rows,
        "expected_value": extras.get("vf_preds"),
        "gives_q_values": gives_q_values,
        "cannot_explore": _why_not_explore(policy),
        "agents": {None: {"before": before + feeds, "spaces": spaces}},
        "scaling": {
            "normalize_actions": bool(config.get("normalize_actions")),
            "clip_actions": bool(config.get("clip_actions")),
            "connectors": None if connectors is None else list(connectors),
        },
    }


def _connectors(policy: Any) -> dict[str, Any] | None:
    if getattr(policy, "agent_connectors", None) is None:
        return None
    found = [*policy.agent_connectors.connectors, *policy.action_connectors.connectors]
    for connector in found:
        if not (is_rllibs(connector) and _CONNECTORS.fullmatch(type(connector).__name__)):
            raise Refusal(f"its connector {type(connector).__name__} is code of its own")
    return {type(connector).__name__: connector for connector in found}


def _preprocessor(run: RolloutWorkerRun, module_id: str, connectors: Any) -> Any:
    if connectors is None:
        return run.worker.preprocessors.get(module_id)
    return getattr(connectors.get("ObsPreprocessorConnector"), "_preprocessor", None)


def _flattening(preprocessor: Any, space: Any, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if preprocessor is None or type(preprocessor).__name__ == "NoPreprocessor":
        return []
    parts = _parts(preprocessor, space, steps[0]["observation"], "", steps[0]["drawn"])
    return [{"name": "preprocess", "parts": parts}]


def _parts(preprocessor: Any, space: Any, example: Any, path: str, drawn: bool) -> dict[str, bool]:
    """The dotted paths in the order of joining, and whether each is centred as an Atari's RAM."""
    name = type(preprocessor).__name__ if is_rllibs(preprocessor) else None
    if name in (*_FLATTENERS, "AtariRamPreprocessor") or preprocessor is None:
        return {path: name == "AtariRamPreprocessor"}
    if name == "TupleFlatteningPreprocessor":
        keys = list(range(len(example)))
    elif name == "DictFlatteningPreprocessor":
        keys = list(example) if isinstance(example, OrderedDict) else sorted(example)
        either_fits = all(space[a].shape == space[b].shape for a, b in zip(keys, sorted(keys)))
        if drawn and either_fits and keys != sorted(keys):
            raise Refusal(
                "the order in which RLlib joins its observation's parts depends on the type "
                "of dict that the env gives. Supply the env with --import or --env"
            )
    else:
        raise Refusal(f"its preprocessor {type(preprocessor).__name__} cannot be put in a bundle")
    parts: dict[str, bool] = {}
    for key, inner in zip(keys, preprocessor.preprocessors):
        parts.update(_parts(inner, space[key], example[key], f"{path}.{key}", drawn))
    return parts


def _columns(policy: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Those that hold numbers, so not the infos."""
    return {
        key: column if key == "obs" else np.asarray(column)
        for key, column in inputs.items()
        if key == "obs"
        or (key in policy.view_requirements and np.asarray(column).dtype.kind in "biuf")
        if key != "seq_lens"
    }


def _feed(key: str, view: Any, column: Any, connectors: Any) -> list[dict[str, Any]]:
    """How a column comes from the episode's past. If there is no way, the graph must not use it."""
    source = view and (view.data_col or key)
    if key == "obs" and not (view and np.ndim(shifts(view))):
        return []
    if source not in ("obs", "actions", "rewards") or not isinstance(column, np.ndarray):
        return []
    ages = (-np.atleast_1d(shifts(view))).tolist()
    if min(ages) < (0 if source == "obs" else 1):
        return []
    clip = (connectors or {}).get("ClipRewardAgentConnector") if source == "rewards" else None
    return [
        {
            "name": "feed_past",
            "key": key,
            "source": source,
            "ages": tuple(ages),
            "blank": np.zeros_like(named(column, key)[key][0, ...]),
            "sign": bool(clip and clip.sign),
            "limit": clip and clip.limit,
        }
    ]


def _why_not_explore(policy: Any) -> str | None:
    exploration = policy.exploration or policy.model
    if type(exploration).__name__ in ("Curiosity", "RE3"):  # these only add to the rewards
        exploration = exploration.exploration_submodule
    kind = type(exploration).__name__
    if kind == "StochasticSampling" and not getattr(exploration, "random_timesteps", 0):
        return None
    return f"This policy explored with RLlib's {kind}, which is not reproduced here."
