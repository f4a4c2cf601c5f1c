"""RLlib's rules for choosing an action from the network's logits, in NumPy and as a graph.

`name` and the dataclass fields of a rule are hashed into the policy's version.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from policyserve import nests, spaces
from policyserve.errors import ActionError
from policyserve.nests import Array, Nest
from policyserve.policy.graph.symbols import Symbol, join
from policyserve.policy.noise import Noise
from policyserve.spaces import Space

_RLLIB_FLOAT_MIN = np.float32(-3.4e38)


class Distribution(ABC):
    name: ClassVar[str]

    @abstractmethod
    def greedy(self, logits: Array) -> Nest: ...

    @abstractmethod
    def greedy_in_graph(self, logits: Symbol) -> Nest: ...

    @abstractmethod
    def sample(self, logits: Array, noise: Noise) -> tuple[Nest, Array]:
        """Actions and their log-probabilities."""

    def settings(self) -> dict[str, Any]:
        return {"name": self.name} | {f.name: getattr(self, f.name) for f in fields(self)}  # type: ignore[arg-type]


@dataclass(frozen=True)
class Categorical(Distribution):
    name = "categorical"

    def greedy(self, logits: Array) -> Array:
        return np.asarray(logits.argmax(axis=1))

    def greedy_in_graph(self, logits: Symbol) -> Symbol:
        return logits.argmax()

    def sample(self, logits: Array, noise: Noise) -> tuple[Array, Array]:
        log_probs = self.sampling_log_probs(logits)
        actions = noise.choice(log_probs)
        return actions, log_probs[np.arange(len(actions)), actions]

    def sampling_log_probs(self, logits: Array) -> Array:
        return log_softmax(logits)


@dataclass(frozen=True)
class EpsilonGreedy(Categorical):
    """DQN's rule. `epsilon` is None where the checkpoint does not tell it."""

    name = "epsilon_greedy"
    epsilon: float | None
    old_stack: bool = False
    """Follows from the source's format, so neither a version nor a bundle's rule holds it."""

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "epsilon": self.epsilon}

    def sampling_log_probs(self, logits: Array) -> Array:
        assert self.epsilon is not None
        # RLlib never tries a masked action, and each of its stacks knows one by other Q-values.
        if self.old_stack:
            allowed = logits > _RLLIB_FLOAT_MIN
        else:
            allowed = (logits != 0) & (logits != -np.inf)
        allowed |= ~allowed.any(axis=1, keepdims=True)
        probabilities = self.epsilon * allowed / allowed.sum(axis=1, keepdims=True)
        probabilities[np.arange(len(logits)), self.greedy(logits)] += 1 - self.epsilon
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(probabilities))


@dataclass(frozen=True)
class MultiCategorical(Distribution):
    name = "multi_categorical"
    sizes: tuple[int, ...]

    def greedy(self, logits: Array) -> Array:
        return np.stack([part.argmax(axis=1) for part in split(logits, self.sizes)], axis=1)

    def greedy_in_graph(self, logits: Symbol) -> Symbol:
        return join([part.argmax().reshape(1) for part in logits.split(self.sizes)])

    def sample(self, logits: Array, noise: Noise) -> tuple[Array, Array]:
        draws = [Categorical().sample(part, noise) for part in split(logits, self.sizes)]
        actions, log_probs = zip(*draws, strict=True)
        return np.stack(actions, axis=1), np.sum(log_probs, axis=0)


@dataclass(frozen=True)
class Gaussian(Distribution):
    """The logits are the means, then the logarithms of the deviations."""

    name = "gaussian"

    def greedy(self, logits: Array) -> Array:
        return logits[:, : logits.shape[1] // 2]

    def greedy_in_graph(self, logits: Symbol) -> Symbol:
        return logits.part(0, logits.size // 2)

    def sample(self, logits: Array, noise: Noise) -> tuple[Array, Array]:
        mean, log_std = np.split(logits, 2, axis=1)
        actions, log_probs = draw_normal(mean, log_std, noise)
        return actions.astype(np.float32), log_probs


@dataclass(frozen=True)
class SquashedGaussian(Gaussian):
    """SAC's rule. Samples pass through tanh; the greedy action, in RLlib, does not."""

    name = "squashed_gaussian"

    def sample(self, logits: Array, noise: Noise) -> tuple[Array, Array]:
        mean, log_std = np.split(logits, 2, axis=1)
        raw, log_probs = draw_normal(mean, log_std.clip(-5, 2), noise)
        log_slope = 2 * (np.log(2) - raw - np.logaddexp(0, -2 * raw))
        return np.tanh(raw).astype(np.float32), log_probs - log_slope.sum(axis=1)


@dataclass(frozen=True)
class Composite(Distribution):
    """For a Dict or Tuple space: one rule a leaf, each with its own run of the logits."""

    name = "composite"
    space: Space
    parts: tuple[Distribution, ...]
    sizes: tuple[int, ...]

    def greedy(self, logits: Array) -> Nest:
        runs = zip(self.parts, split(logits, self.sizes), strict=True)
        return nests.rebuild(spaces.structure(self.space), [p.greedy(run) for p, run in runs])

    def greedy_in_graph(self, logits: Symbol) -> Nest:
        runs = zip(self.parts, logits.split(self.sizes), strict=True)
        leaves = [part.greedy_in_graph(run) for part, run in runs]
        return nests.rebuild(spaces.structure(self.space), leaves)

    def sample(self, logits: Array, noise: Noise) -> tuple[Nest, Array]:
        runs = zip(self.parts, split(logits, self.sizes), strict=True)
        actions, log_probs = zip(*(part.sample(run, noise) for part, run in runs), strict=True)
        return nests.rebuild(spaces.structure(self.space), actions), np.sum(log_probs, axis=0)


@dataclass(frozen=True)
class ReadActions(Distribution):
    """For a graph that picks greedy actions itself, and gives their leaves joined as floats."""

    name = "read_actions"
    space: Space
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    def greedy(self, logits: Array) -> Nest:
        runs = split(logits, tuple(int(np.prod(shape)) for shape in self.shapes))
        forms = zip(runs, self.shapes, self.dtypes, strict=True)
        leaves = [run.reshape(len(run), *shape).astype(dtype) for run, shape, dtype in forms]
        return nests.rebuild(spaces.structure(self.space), leaves)

    def greedy_in_graph(self, logits: Symbol) -> Nest:
        runs = logits.split([int(np.prod(shape)) for shape in self.shapes])
        forms = zip(runs, self.shapes, self.dtypes, strict=True)
        leaves = [run.reshape(*shape).astype(dtype) for run, shape, dtype in forms]
        return nests.rebuild(spaces.structure(self.space), leaves)

    def sample(self, logits: Array, noise: Noise) -> tuple[Nest, Array]:
        raise ActionError("A graph of greedy actions has no distribution to sample.")


def draw_normal(mean: Array, log_std: Array, noise: Noise) -> tuple[Array, Array]:
    deviations = noise.normal(mean.shape[1])
    log_density = -0.5 * deviations**2 - log_std - 0.5 * np.log(2 * np.pi)
    return mean + np.exp(log_std, dtype=np.float64) * deviations, log_density.sum(axis=1)


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def split(logits: Array, sizes: tuple[int, ...]) -> list[Array]:
    return np.split(logits, np.cumsum(sizes)[:-1], axis=1)


@dataclass(frozen=True)
class TanhGaussian(Gaussian):
    """SAC's rule on the old stack, where the greedy action passes through tanh too."""

    name = "tanh_gaussian"
    min_log_std: float

    def greedy(self, logits: Array) -> Array:
        return np.asarray(np.tanh(super().greedy(logits)))

    def greedy_in_graph(self, logits: Symbol) -> Symbol:
        return super().greedy_in_graph(logits).apply("Tanh")

    def sample(self, logits: Array, noise: Noise) -> tuple[Array, Array]:
        mean, log_std = np.split(logits, 2, axis=1)
        raw, log_probs = draw_normal(mean, log_std.clip(self.min_log_std, 2), noise)
        actions = np.tanh(raw)
        return actions.astype(np.float32), log_probs - np.log(1 - actions**2 + 1e-6).sum(axis=1)


@dataclass(frozen=True)
class Deterministic(Distribution):
    """DDPG's and TD3's rule: the network gives the action."""

    name = "deterministic"

    def greedy(self, logits: Array) -> Array:
        return logits

    def greedy_in_graph(self, logits: Symbol) -> Symbol:
        return logits

    def sample(self, logits: Array, noise: Noise) -> tuple[Array, Array]:
        raise ActionError("A deterministic policy has no distribution to sample.")
