"""How fast `rollout` records, beside the env alone and RLlib's EnvRunner, in CPU time."""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import env_runner
import gymnasium
import mujoco
from harness import report
from harness.trials import progress
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.tune import register_env
from untrained import untrained_policy

from policyserve import Policy, PolicyServeError, envs
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.jobs.loaded import LoadedJob, LoadedPolicy
from policyserve.jobs.run.running import run_job
from policyserve.jobs.settings import read_settings
from policyserve.jobs.spec import DEFAULT_MAX_STEPS, JobSpec
from policyserve.jobs.store.folder import JobFolder
from policyserve.policy.function import PolicyFunction
from policyserve.rollouts.envs.pool import EnvPool
from policyserve.storage import Location

EXAMPLE = Path(__file__).parents[1] / "examples" / "cartpole"
LEAST_SECONDS = 0.4
TAPED_STEPS = 700

Work = Callable[[], int]
"""Gives the number of env steps that it took."""
Tape = tuple[int, list[Any]]
"""An episode's seed and actions."""


@dataclass(frozen=True)
class Case:
    source: Path
    policy: LoadedPolicy
    jobs: dict[int, float | None]
    """By the number of episodes, the target for a job's speed over the env's."""
    vector_sizes: tuple[int, ...]
    """Those that the EnvRunner is tried with."""

    @property
    def function(self) -> PolicyFunction:
        return self.policy.lineup.actors[self.policy.lineup.sole_module()]


def pong(config: Any = None) -> gymnasium.Env:
    """As in RLlib's Atari example: four frames of 64x64 floats."""
    game = gymnasium.make(
        "ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0, disable_env_checker=True
    )
    return wrap_atari_for_new_api_stack(game, dim=64, framestack=4)


def cases(source: Path, folder: Path) -> Iterator[Case]:
    """The given policy, and RLlib's default networks for two heavier envs, untrained."""

    def untrained(name: str, env: Any) -> tuple[Path, LoadedPolicy]:
        untrained_policy(folder / name, seed=0, env=env)
        options = SourceOptions(assume_default_connectors=True)
        return folder / name, LoadedPolicy.open(None, str(folder / name), options).playing(name)

    given = LoadedPolicy.open(None, str(source), SourceOptions())
    if given.env.name and not envs.is_multi_agent(given.env.make()):
        yield Case(source, given, {100: 0.55, 1024: 0.8}, (64, 256, 1024))
    else:
        progress(f"Leaving out {source}, which names no single-agent env")
    mujoco.set_mju_user_warning(lambda _: None)  # or it leaves a log in the working folder
    cheetah = "HalfCheetah-v5"
    yield Case(*untrained(cheetah, gymnasium.make(cheetah)), {100: None}, (16, 64, 256))
    register_env("Pong", pong)
    yield Case(*untrained("Pong", pong()), {8: None}, (4, 8, 16))


def record(policy: LoadedPolicy, episodes: int, **options: Any) -> tuple[int, JobSpec]:
    """A whole job but for loading and the check: probe, play, Parquet, summary and report."""
    options |= {"episodes": episodes, "record": "columns", "check": False}
    with tempfile.TemporaryDirectory() as out:
        job, folder = LoadedJob([policy], read_settings(options)), JobFolder(Location.parse(out))
        summary = run_job(job, folder, progress=False, kept=True)
        return summary["results"][0]["steps"], folder.spec()


def tapes_of(case: Case, env: Any) -> list[Tape]:
    """The policy's own actions, so that a replay resets as seldom as a job does."""
    policy, tapes = Policy(case.function), []
    while sum(len(actions) for _, actions in tapes) < TAPED_STEPS:
        observation, state, reward, actions = env.reset(seed=len(tapes))[0], None, None, []
        for _ in range(DEFAULT_MAX_STEPS):
            step = policy.act(observation, state=state, prev_reward=reward)
            actions.append(copy.deepcopy(step.action))
            observation, reward, terminated, truncated, _ = env.step(step.action)
            state = step.state
            if terminated or truncated:
                break
        tapes.append((len(tapes), actions))
    return tapes


def env_alone(env: Any, tapes: list[Tape]) -> Work:
    def work() -> int:
        for seed, actions in tapes:
            env.reset(seed=seed)
            for action in actions:
                env.step(action)
        return sum(len(actions) for _, actions in tapes)

    return work


def bare_loop(case: Case, tapes: list[Tape], width: int) -> Work:
    """The limit for a job: its envs and its network in turn, with nothing read, chosen or kept."""
    pool, function, turns = EnvPool(case.policy.env.make), case.function, cycle(tapes)
    pool.grow(width)
    turn = function.begin(function.example_batch(width))
    for transform in function.input_transforms:
        transform.apply(turn)
    inputs = turn.network_inputs()

    def work() -> int:
        seed, actions = next(turns)
        for env in pool.envs:
            env.reset(seed=seed)
        for action in actions:
            function.network.run(inputs, None, False)
            for env in pool.envs:
                env.step(action)
        return width * len(actions)

    return work


def best_env_runner(case: Case) -> tuple[str, Work | None]:
    if not env_runner.saved_module(case.source):
        return "It cannot load this source", None
    env = case.policy.env.name
    tried = {
        f"{size} envs, {mode}": env_runner.sampler(case.source, env, size, mode)
        for mode in env_runner.vector_modes(env)
        for size in case.vector_sizes
    }
    return max(tried.items(), key=lambda item: rate(item[1]))


def rate(work: Work) -> float:
    """Steps a CPU-second."""
    steps, start = 0, time.process_time()
    while (spent := time.process_time() - start) < LEAST_SECONDS:
        steps += work()
    return steps / spent


def rows_of(case: Case, rounds: int) -> Iterator[list[str]]:
    """The env runs just before and after each job, since the machine's speed drifts."""
    env = case.policy.env.make()
    tapes = tapes_of(case, env)
    alone, (set_up, peer) = env_alone(env, tapes), best_env_runner(case)
    for episodes, target in case.jobs.items():
        progress(name := f"{case.policy.env.name}, {episodes:,} episodes")
        ours, over_env, over_peer, limits, bare = [], [], [], [], None
        for _ in range(rounds):
            before, start = rate(alone), time.process_time()
            steps, spec = record(case.policy, episodes)
            ours.append(steps / (time.process_time() - start))
            after = rate(alone)
            over_env.append(2 * ours[-1] / (before + after))
            width = min(spec.side_by_side, len(spec.episodes_of(0)))
            bare = bare or bare_loop(case, tapes, width)
            limits.append(rate(bare) / after)
            over_peer += [ours[-1] / rate(peer)] if peer else []
        yield [
            *(name, str(width), f"{median(ours):,.0f}", _with_range(over_env), f"{target or ''}"),
            *(f"{median(limits):.2f}", _with_range(over_peer), set_up),
        ]


def _with_range(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def measure(source: Path, rounds: int) -> str:
    columns = (
        *("Job", "Envs at once", "Steps a CPU-second", "Over the env alone", "Target"),
        *("A bare loop", "Over the EnvRunner", "Its best set-up"),
    )
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for case in cases(source, Path(folder)) for row in rows_of(case, rounds)]
    return report.table(columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--source", default=EXAMPLE, type=Path, help="the policy of the first two jobs")
    add("--rounds", default=3, type=int)
    add("--page", type=Path, metavar="FILE", help="a Markdown page whose table to replace")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(table := measure(args.source.resolve(), args.rounds))
    if args.page:
        report.fill(args.page, "rollouts", table)


if __name__ == "__main__":
    try:
        main()
    except PolicyServeError as error:
        raise SystemExit(f"error: {error}") from None
