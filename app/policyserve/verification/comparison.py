"""`policyserve.verify`: proof, on the user's own checkpoint, that we act as RLlib does."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from policyserve import nests
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.errors import EnvError, InputError
from policyserve.policy.policy import Policy

TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    seed: int
    step: int
    agent_id: Any
    module_id: str
    observation: Any
    ours: Any
    rllib: Any


@dataclass(frozen=True, kw_only=True)
class Verification:
    """True in a condition if every action agreed."""

    episodes: int
    actions: int
    """How many agreed."""
    largest_difference: float
    runtimes: dict[str, str]
    """Of each module that acted."""
    disagreement: Disagreement | None
    """The first one; the comparison stops there."""

    @property
    def ok(self) -> bool:
        return self.disagreement is None

    def __bool__(self) -> bool:
        return self.ok


@spelling_out_options
def verify(
    source: Any,
    *,
    episodes: int = 3,
    max_steps: int = 1000,
    seed: int = 0,
    module_id: str | None = None,
    device: str = "auto",
    runtime: str = "auto",
    **options: Unpack[SourceKeywords],
) -> Verification:
    """Let RLlib's EnvRunner play greedy episodes, and compare our action at each of its steps.

    Episode `i` starts with `env.reset(seed=seed + i)`. The other arguments are those of `load`.
    """
    for name, value, least in (
        ("episodes", episodes, 1),
        ("max_steps", max_steps, 1),
        ("seed", seed, 0),
    ):
        if not isinstance(value, int) or value < least:
            raise InputError(f"{name}: expected a whole number from {least}, received {value!r}.")
    checkpoint = open_checkpoint(source, SourceOptions.of(options))
    seeds = range(seed, seed + episodes)
    reference = checkpoint.play_in_rllib(checkpoint.env.make, seeds, max_steps)
    chosen = checkpoint.module_ids if module_id is None else [module_id]
    policies = {
        m: Policy(checkpoint.build(m, device=device, runtime=runtime, guarded=False))
        for m in chosen
    }
    agreed, largest = 0, 0.0
    runtimes: dict[str, str] = {}

    def result(played_episodes: int, disagreement: Disagreement | None) -> Verification:
        return Verification(
            episodes=played_episodes,
            actions=agreed,
            largest_difference=largest,
            runtimes=runtimes,
            disagreement=disagreement,
        )

    for index, episode in enumerate(reference):
        states: dict[Any, str | None] = {}
        for played in (p for p in episode if p.module_id in policies):
            policy = policies[played.module_id]
            step = policy.act(
                played.observation,
                state=states.get(played.agent),
                prev_reward=played.prev_reward,
                agent_id=played.agent,
            )
            states[played.agent], runtimes[played.module_id] = step.state, policy.runtime
            difference = _difference(step.action, played.action)
            if not difference <= TOLERANCE:
                disagreement = Disagreement(
                    seed=seeds[index],
                    step=played.step,
                    agent_id=played.agent,
                    module_id=played.module_id,
                    observation=played.observation,
                    ours=step.action,
                    rllib=played.action,
                )
                return result(index + 1, disagreement)
            agreed, largest = agreed + 1, max(largest, difference)
    if not agreed:
        raise EnvError(
            f"No agent used {', '.join(chosen)} in {episodes} episodes, so nothing was compared. "
            "Play more episodes, or pick another module."
        )
    return result(episodes, None)


def _difference(ours: Any, theirs: Any) -> float:
    """Absolute up to 1, and relative for larger floats, where float32 has no fourth decimal."""
    mine, reference = (nests.named_leaves(action, "") for action in (ours, theirs))
    if mine.keys() != reference.keys():
        return np.inf
    gaps = []
    for name, leaf in mine.items():
        a, b = np.asarray(leaf), np.asarray(reference[name])
        if a.size != b.size:
            return np.inf
        scale = np.maximum(1, np.abs(b.ravel())) if b.dtype.kind == "f" else 1
        gaps.append(np.max(np.abs(a.ravel().astype(float) - b.ravel()) / scale))
    return float(np.max(gaps))
