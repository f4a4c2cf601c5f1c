"""Find out, before any work, whether an env repeats itself and can be stepped beside its like.

Two episodes are played one after the other and taped. Their actions are then fed to the env again,
without the policy, whose rounding varies with the batch: first side by side and amid another env's
resets, and if that goes differently or draws from a global generator, one at a time.
"""

import copy
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyserve import envs
from policyserve.envs import global_rng
from policyserve.envs.lives import WholeGame
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.envs.simulators.simulator import Simulator
from policyserve.errors import EnvError
from policyserve.rollouts.envs import running_statistics, sub_envs
from policyserve.rollouts.envs.horizon import Horizon
from policyserve.rollouts.envs.pool import EnvFault, EnvPool, SharedEnvError
from policyserve.rollouts.episodes import EpisodeResult
from policyserve.rollouts.players.baselines import RULE
from policyserve.rollouts.players.lineup import Lineup
from policyserve.rollouts.playing import make_alike

_MOST_STEPS = 1000
_STEPS_OF_A_KNOWN_ENV = 20
_STEPS_OF_A_SIMULATOR = 50
"""It shares no memory with its like, and each step may be slow."""
_MOST_RESETS = 16


@dataclass(frozen=True)
class Findings:
    side_by_side: bool
    repeatable: bool
    multi_agent: bool
    own_step_limit: int | None
    whole_games: bool
    sub_envs_differ: bool
    starts_over: bool
    """A simulator that ignores the seed, and gives the same episodes each time that it starts."""


@dataclass
class _Tape:
    seed: int
    actions: list[Any] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)


class TapingPool(EnvPool):
    """Keeps what went into and came out of each episode, when they are played one at a time."""

    tapes: list[_Tape] | None = None

    def reset(self, env: Any, seed: int) -> Any:
        observation = super().reset(env, seed)
        if self.tapes is not None:
            self.tapes.append(_Tape(seed, [], [_digest(observation)]))
        return observation

    def step(self, stepping: Any, actions: Any, seeds: Any, steps: Any) -> list[Any]:
        if self.tapes is None:
            return super().step(stepping, actions, seeds, steps)
        self.tapes[-1].actions.append(copy.deepcopy(actions[0]))
        columns = super().step(stepping, actions, seeds, steps)
        self.tapes[-1].digests.append(_digest([column[0] for column in columns[:4]]))
        return columns


def probe(
    lineups: list[Lineup],
    pool: TapingPool,
    play_with: Callable[..., None],
    seeds: range,
    *,
    max_steps: int | None,
    only_one_env: bool,
    rules: SamplerRules,
) -> Findings:
    """Also raises whatever shows that a policy does not fit the env.

    The pool holds one env. `play_with` takes a lineup, and the rest of a `Play` as keywords.
    """
    first = pool.envs[0]
    for lineup in lineups:
        lineup.check_assigned(first)
    at_first = running_statistics.snapshot(first)

    def play(lineup: Lineup, count: int, steps: int) -> None:
        play_with(lineup, indices=range(count), max_steps=steps, width=1, on_episode=played.append)

    played: list[EpisodeResult] = []

    def steps_for(lineup: Lineup, least: int) -> int:
        """A rule can go wrong at any step, where a network that fits the env does not."""
        has_rule = any(side.algorithm == RULE for side in (lineup, *lineup.opponents.values()))
        return min(max_steps or _MOST_STEPS, _MOST_STEPS if has_rule else least)

    has_twin = not only_one_env and _add_twin(pool)
    for lineup in lineups[1:]:
        play(lineup, 1, steps_for(lineup, 1))
    tapes = pool.tapes = []
    taped = _STEPS_OF_A_KNOWN_ENV if envs.forgets_at_reset(first) else _MOST_STEPS
    taped = _STEPS_OF_A_SIMULATOR if pool.simulated else taped
    play(lineups[0], min(2, len(seeds)), steps_for(lineups[0], taped))
    pool.tapes = None
    if lineups[0].opponents:
        lineups[0].check_sides(first, {agent for it in played for agent in it.agent_returns or ()})
    if not envs.is_multi_agent(first):
        for lineup in lineups:
            lineup.warn_of_unused_actions(first)
    # Whatever the env, the policy or the agent mapping drew since the last episode was seeded.
    after = global_rng.snapshot()
    global_rng.seed(tapes[-1].seed)
    side_by_side = (
        has_twin
        and not rules.soft_horizon
        and after == global_rng.snapshot()
        and _repeats(pool, tapes)
        and (
            pool.simulated
            or envs.forgets_at_reset(first)
            or _ignores_resets(pool, tapes[0], seeds[2:])
        )
    )
    repeatable = side_by_side or all(_repeats(pool, [tape]) for tape in tapes)
    running_statistics.check_none_learnt(
        first, at_first, lambda: pool.reset(first, seeds[0]), repeatable=repeatable
    )
    reads_sub_env, starts_over = sub_envs.differ(first), False
    if pool.simulated and not repeatable:
        tapes = pool.tapes = []
        _renew(pool)
        play(lineups[0], 1, steps_for(lineups[0], taped))
        pool.tapes = None
        _renew(pool)
        starts_over = _repeats(pool, tapes)
    return Findings(
        side_by_side=side_by_side,
        repeatable=repeatable and not rules.soft_horizon,
        multi_agent=envs.is_multi_agent(first),
        own_step_limit=_own_step_limit(first),
        whole_games=any(isinstance(layer, WholeGame) for layer in envs.layers(first)),
        sub_envs_differ=reads_sub_env,
        starts_over=starts_over,
    )


def _renew(pool: EnvPool) -> None:
    pool.close()
    pool.grow(1)


def _own_step_limit(env: Any) -> int | None:
    """A limit in the env's spec is only a claim, unless a TimeLimit holds the env to it."""
    horizons = [layer.horizon for layer in envs.layers(env) if isinstance(layer, Horizon)]
    declared = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    if not envs.has_time_limit(env):
        declared = (
            core.own_step_limit if isinstance(core := envs.innermost(env), Simulator) else None
        )
    return horizons[0] if horizons else declared


def _add_twin(pool: EnvPool) -> bool:
    try:
        make_alike(pool, 2)
    except SharedEnvError:
        raise
    except EnvError:  # it holds a port, a licence or a device
        return False
    return True


def _ignores_resets(pool: EnvPool, tape: _Tape, seeds: range) -> bool:
    """Two seeds may happen to draw the same goal into state that all instances share."""
    seeds, length = seeds[:_MOST_RESETS], len(tape.actions)
    replays = min(len(seeds), max(1, 2 * _MOST_STEPS // length))

    def resetting(share: range) -> Callable[[int], None]:
        due = {length * i // len(share): seed for i, seed in enumerate(share)}

        def reset_twin(step: int) -> None:
            if step in due:
                with suppress(EnvFault):  # that episode's own shard reports it
                    pool.reset(pool.envs[1], due[step])

        return reset_twin

    return all(_repeats(pool, [tape], resetting(seeds[i::replays])) for i in range(replays))


def _repeats(
    pool: EnvPool, tapes: list[_Tape], before_step: Callable[[int], None] = lambda step: None
) -> bool:
    """Replay tapes in lockstep. The first env has played before; the second is new."""
    players = list(zip(pool.envs, tapes, strict=False))
    global_rng.seed(tapes[0].seed)
    try:
        seen = [pool.reset(env, tape.seed) for env, tape in players]
        if [_digest(observation) for observation in seen] != [tape.digests[0] for tape in tapes]:
            return False
        for step in range(max(len(tape.actions) for tape in tapes)):
            before_step(step)
            going = [(env, tape) for env, tape in players if step < len(tape.actions)]
            columns = pool.step(
                [env for env, _ in going],
                [copy.deepcopy(tape.actions[step]) for _, tape in going],
                np.array([tape.seed for _, tape in going]),
                np.full(len(going), step),
            )
            found = [_digest(list(result)) for result in zip(*columns[:4], strict=True)]
            if found != [tape.digests[step + 1] for _, tape in going]:
                return False
    except EnvFault:  # it did not fail the first time
        return False
    return True


def _digest(value: Any) -> bytes:
    if isinstance(value, Mapping):
        value = [(str(key), value[key]) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        content = b"".join(map(_digest, value))
    elif isinstance(value, np.ndarray):
        content = value.tobytes()
    else:
        return repr(value).encode() + b","
    return hashlib.blake2b(content, digest_size=16).digest()
