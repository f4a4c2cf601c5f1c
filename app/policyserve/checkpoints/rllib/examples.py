"""Observations for the probes. A module may fail on made-up ones that no env would give."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve import envs, nests, spaces
from policyserve.checkpoints.rllib.modules.network import TorchNetwork
from policyserve.checkpoints.rllib.process_state import seeded
from policyserve.errors import UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy.networks.network import ACTIONS, LOGITS, STATE_IN, STATE_OUT
from policyserve.policy.state.memory import History
from policyserve.policy.transforms import Transform, Turn
from policyserve.spaces import Space
from policyserve.wire.observations import read_observation

_TRIED = 32
_ENOUGH = 4


@dataclass(frozen=True)
class Examples:
    """Called with a batch size, it gives the network's inputs at some first steps."""

    network: TorchNetwork
    space: Space
    transforms: Sequence[Transform]
    samples: Nest = None

    def __call__(self, count: int) -> dict[str, Nest]:
        inputs = self._inputs(spaces.examples(self.space, count, count, self.samples), count)
        if STATE_IN not in inputs:
            return inputs
        # The first state is all zeros, which would hide a fault in how it is fed back.
        if self.samples is not None:
            rows = (nests.take(inputs, slice(i, i + 1)) for i in range(count))
            states = [self.network.repeatably(row)[STATE_OUT] for row in rows]
            return inputs | {STATE_IN: nests.concatenate(states)}
        rng = np.random.default_rng(count)

        def vary(rows: Array) -> Array:
            noise = rng.uniform(-0.5, 0.5, rows.shape) if rows.dtype.kind == "f" else 0
            return np.asarray(rows + noise, rows.dtype)

        return inputs | {STATE_IN: nests.map_leaves(vary, inputs[STATE_IN])}

    def find_samples(self, env: envs.EnvSpec) -> Nest:
        """Guesses that the module can act on or, failing those, the env's own. None if neither."""
        found = [row for row in _guesses(self.space) if self._works(row)]
        if len({repr(row) for row in found}) < _ENOUGH:
            with suppress(Exception), seeded(0):
                for observation in _observed(env):
                    with suppress(Exception):  # another agent's
                        row = read_observation(self.space, observation)
                        found += [row] * self._works(row)
        return nests.concatenate(found) if found else None

    def _works(self, observation: Nest) -> bool:
        try:
            outputs = self.network.repeatably(self._inputs(observation, 1))
        except UnsupportedError:
            raise
        except Exception:
            return False
        answer = outputs.get(ACTIONS, outputs.get(LOGITS))
        return all(np.isfinite(leaf.max()) for leaf in nests.leaves(answer))

    def _inputs(self, observations: Nest, count: int) -> dict[str, Nest]:
        known = max((transform.agents for transform in self.transforms), key=len, default=())
        agents = [known[row % len(known)] for row in range(count)] if known else None
        turn = Turn(observations, count, History(np.zeros(count, np.int64)), agents, None)
        turn.state = nests.stack([self.network.initial_state] * count)
        for transform in self.transforms:
            transform.apply(turn)
        return turn.network_inputs()


def _guesses(space: Space) -> Iterator[Nest]:
    """Plain, positive (for a logarithm), whole (for an index), and one-hot or with a full mask."""

    def one_hot(rows: Array) -> Array:
        return rows == rows.max(axis=-1, keepdims=True) if rows.ndim > 1 else rows

    changes: list[Callable[[Array], Array]] = [
        np.asarray,
        np.abs,
        lambda x: np.abs(x).round(),
        one_hot,
    ]
    for seed, change in enumerate(changes):
        batch = nests.map_leaves(
            lambda x, change=change: change(x).astype(x.dtype) if x.dtype.kind == "f" else x,
            spaces.examples(space, _TRIED, seed),
        )
        yield from (nests.take(batch, slice(row, row + 1)) for row in range(_TRIED))


def _observed(spec: envs.EnvSpec) -> Iterator[Any]:
    with closing(spec.make()) as env:
        for seed in range(_TRIED):
            observation, _ = env.reset(seed=seed)
            yield from observation.values() if envs.is_multi_agent(env) else [observation]
