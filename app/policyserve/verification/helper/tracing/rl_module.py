"""Trace an RLModule, with RLlib's own connectors around it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tree

from ..envs.spaces import to_plain
from ..failures import Refusal
from ..restoring.env_runner import EnvRunnerRun
from ..restoring.random_modules import unwatch
from .filters import describe_filter, is_rllibs
from .passes import (
    LOGITS,
    ForwardPass,
    action_rule,
    has_stock_rule,
    named,
    renested,
    rows_of,
    state_name,
)

_NEED_NO_TRANSFORM = (
    *("AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch", "AgentToModuleMapping"),
    *("BatchIndividualItems", "NumpyToTensor", "GetActions", "TensorToNumpy"),
    *("UnBatchToIndividualItems", "ModuleToAgentUnmapping", "RemoveSingleTsTimeRankFromBatch"),
    *("ListifyDataForVectorEnv", "NormalizeAndClipActions", "WriteObservationsToEpisodes"),
)


def trace_module(run: EnvRunnerRun, module_id: str, steps: list[dict[str, Any]]) -> dict[str, Any]:
    module, calls = run.modules[module_id], run.calls[module_id].kept
    unwatch(module)
    if getattr(module, "framework", None) != "torch":
        raise Refusal(f"{type(module).__name__} is not a torch module")
    if any(step["seed"] is not None for step in steps):
        raise Refusal("its module draws random numbers even when it does not explore")
    if not calls:
        raise Refusal("its modules share one forward pass")
    agents = list(dict.fromkeys([*(step["agent"] for step in steps), *run.mapped_to(module_id)]))
    connectors = [each for pipeline in run.pipelines for each in pipeline.connectors]
    before = {agent: [s for c in connectors for s in _steps(c, agent)] for agent in agents}
    scaling = next((c for c in connectors if type(c).__name__ == "NormalizeAndClipActions"), None)
    sides = run.raw_observation_space, run.pipelines[0].input_action_space
    spaces = {a: [to_plain(side if a is None else side[a]) for side in sides] for a in agents}
    return {
        **_network(module, calls),
        "network": type(module).__name__,
        "agents": {agent: {"before": before[agent], "spaces": spaces[agent]} for agent in agents},
        "scaling": {
            key: bool(getattr(scaling, key, False)) for key in ("normalize_actions", "clip_actions")
        },
    }


def _steps(connector: Any, agent: Any) -> list[dict[str, Any]]:
    name = type(connector).__name__.lstrip("_") if is_rllibs(connector) else None
    if name in _NEED_NO_TRANSFORM:
        return []
    if name == "AddObservationsFromEpisodesToBatch":
        return [{"name": "fix_input"}]
    if name == "MeanStdFilter":
        return describe_filter(connector._filters[agent])
    if name == "FlattenObservations":
        chosen = getattr(connector, "_agent_ids", None)
        drop = tuple(getattr(connector, "_keys_to_remove", None) or ())
        return [] if chosen and agent not in chosen else [{"name": "flatten", "drop": drop}]
    if name == "FrameStacking":
        return [{"name": "stack_frames", "count": connector.num_frames}]
    if name in ("PrevActionsPrevRewards", "PrevActionsPrevRewardsConnector"):
        counts = {"actions": connector.n_prev_actions, "rewards": connector.n_prev_rewards}
        return [{"name": "add_previous", **counts}]
    raise Refusal(
        f"its connector {type(connector).__name__} is code, which a bundle cannot hold. Move that "
        "step into the RLModule or an env wrapper"
    )


def _network(module: Any, calls: list[tuple[Any, Any]]) -> dict[str, Any]:
    import torch

    from . import torch_graphs

    batch = rows_of([{k: v[k] for k in ("obs", "state_in") if k in v} for v, _ in calls])
    state, stateful = batch.get("state_in"), "state_in" in batch
    observations = tree.map_structure(lambda x: x[:, 0] if stateful else x, batch["obs"])
    rows = named(observations, "obs")
    state_names = [state_name("in", i) for i in range(len(tree.flatten(state)) if stateful else 0)]
    for name, leaf in zip(state_names, tree.flatten(state)):
        rows.update(named(leaf, name))
    chooses = "actions" in calls[0][1]
    rule = None if chooses else module.get_inference_action_dist_cls()
    stock = has_stock_rule(rule, module.action_space if rule else None)

    def inputs(tensors: dict[str, Any]) -> dict[str, Any]:
        obs = renested(observations, "obs", tensors)
        if not stateful:
            return {"obs": obs}
        return {
            "obs": tree.map_structure(lambda leaf: leaf[:, None], obs),
            "state_in": tree.unflatten_as(state, [tensors[name] for name in state_names]),
        }

    def answer(outputs: dict[str, Any]) -> Any:
        """The logits under a stock rule, and the greedy action under any other."""
        given = outputs["actions" if chooses else LOGITS]
        if rule and not stock:
            given = rule.from_logits(given).to_deterministic().sample()
        return tree.map_structure(lambda leaf: leaf[:, 0] if stateful else leaf, given)

    def compute(tensors: dict[str, Any]) -> dict[str, Any]:
        outputs = module.forward_inference(inputs(tensors))
        given = answer(outputs)
        states = tree.flatten(outputs["state_out"]) if stateful else []
        return {
            LOGITS: given if stock else torch_graphs.joined(tree.flatten(given)),
            **{state_name("out", index): leaf for index, leaf in enumerate(states)},
        }

    with torch.no_grad():
        key = "actions" if chooses else LOGITS
        seen = answer({key: tree.map_structure(torch.tensor, rows_of([o[key] for _, o in calls]))})
        seen = tree.map_structure(lambda leaf: leaf.numpy(), seen)
        same = stock and has_stock_rule(
            module.get_exploration_action_dist_cls(), module.action_space
        )
        if same:
            first = inputs({name: torch.tensor(leaf[:1]) for name, leaf in rows.items()})
            exploring = module.forward_exploration(first)
            same = "actions" not in exploring and np.allclose(
                answer(exploring), seen[:1], atol=1e-4
            )
    return {
        **action_rule(stock, seen, seen),
        **torch_graphs.graphs(ForwardPass(rows, compute)),
        "rows": rows,
        "cannot_explore": None if same else "This module explores in a way of its own.",
    }
