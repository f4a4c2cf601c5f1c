"""Watch an RLModule's calls, and make those of one that samples when greedy repeatable."""

from __future__ import annotations

import random
from functools import partial
from typing import Any

import numpy as np
import tree

from ..envs.recorder import EnvRecorder
from .run import Calls

# In some releases a MultiRLModule calls the second directly.
_METHODS = ("forward_inference", "_forward_inference")


def seed_when_random(module_id: str, module: Any, recorder: EnvRecorder, calls: Calls) -> None:
    """Once the module is seen to draw, it runs row by row under the recorded seed of the step."""
    inside: Any = []

    def outermost(forward: Any, batch: Any, **keywords: Any) -> Any:
        if inside:
            return forward(batch, **keywords)
        inside.append(forward)
        try:
            return watched(forward, batch, **keywords)
        finally:
            inside.pop()

    def watched(forward: Any, batch: Any, **keywords: Any) -> Any:
        if module_id not in recorder.random_modules:
            before, inputs = _generators(module), _copy(batch) if calls.wanted() else None
            outputs = forward(tree.map_structure(lambda leaf: leaf, batch), **keywords)
            if _generators(module) == before:
                if inputs is not None:
                    calls.kept.append((inputs, _copy(outputs)))
                return outputs
            recorder.random_modules.add(module_id)
        rows, kept = [], (random.getstate(), np.random.get_state())
        for row in range(len(tree.flatten(batch["obs"])[0])):
            _seed(module, recorder.step_seed)
            one = tree.map_structure(lambda leaf, row=row: leaf[row : row + 1], batch)
            rows.append(forward(one, **keywords))
        random.setstate(kept[0])  # the env may draw from these two
        np.random.set_state(kept[1])
        return rows[0] if len(rows) == 1 else tree.map_structure(_join, *rows)

    for name in _METHODS:
        vars(module)[name] = partial(outermost, getattr(module, name))


def unwatch(module: Any) -> None:
    for name in _METHODS:
        del vars(module)[name]


def _generators(module: Any) -> Any:
    import torch
    from ray.rllib.utils.spaces.space_utils import flatten_space

    space = getattr(module, "action_space", None)
    own = [p.np_random.bit_generator.state for p in flatten_space(space)] if space else []
    _, keys, *position = np.random.get_state()
    return (
        own,
        np.asarray(keys).tobytes(),
        position,
        random.getstate(),
        torch.get_rng_state().numpy().tobytes(),
    )


def _seed(module: Any, seed: int) -> None:
    import torch

    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32])
    torch.default_generator.manual_seed(seed)
    module.action_space.seed(seed)


def _join(*rows: Any) -> Any:
    import torch

    return torch.cat(rows) if torch.is_tensor(rows[0]) else np.concatenate(rows)


def _copy(nest: Any) -> Any:
    """Modules may write into their batch."""
    return tree.map_structure(
        lambda leaf: leaf.detach().cpu().numpy().copy() if hasattr(leaf, "detach") else leaf,
        dict(nest),
    )
