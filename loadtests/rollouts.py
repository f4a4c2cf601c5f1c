"""How fast `policyserve rollout` records, how it scales to two workers, and how much it holds.

python loadtests/rollouts.py [overhead|speed|workers|memory|check] [--source CHECKPOINT]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pyarrow.parquet as pq

from policyserve.checkpoints.checkpoint import SourceOptions
from policyserve.jobs.loaded import LoadedJob, LoadedPolicy
from policyserve.jobs.run.running import run_job
from policyserve.jobs.settings import read_settings
from policyserve.jobs.store.folder import JobFolder
from policyserve.storage import Location

HERE = Path(__file__).parent
VECTOR_SIZES = (16, 64, 256, 1024)

Contender = Callable[[], int]
"""Does some work and gives the number of env steps in it."""


class Camera(gymnasium.Env):
    """Frames of noise, which no codec shrinks, and episodes of a set length."""

    observation_space = gymnasium.spaces.Box(0, 1, (84, 84, 1), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, config: dict[str, int]) -> None:
        self.length = config.get("length", 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        self.t = 0
        return self._frame(), {}

    def step(self, action: int) -> tuple[Any, ...]:
        self.t += 1
        return self._frame(), 1.0, self.t == self.length, False, {}

    def _frame(self) -> np.ndarray:
        return self.np_random.random((84, 84, 1), np.float32)


def record(policy: LoadedPolicy, episodes: int, out: str, workers: int = 1) -> int:
    """A whole job but for loading the policy: probe, play, Parquet, summary and report."""
    options = {"episodes": episodes, "record": "columns", "check": False, "workers": workers}
    job = LoadedJob([policy], read_settings(options))
    folder = JobFolder(Location.parse(out))
    summary = run_job(job, folder, progress=False, kept=True)
    return summary["results"][0]["steps"]


def recorder(policy: LoadedPolicy, episodes: int, workers: int = 1) -> Contender:
    def work() -> int:
        with tempfile.TemporaryDirectory() as out:
            return record(policy, episodes, out, workers)

    return work


def bare_env(policy: LoadedPolicy, episodes: int) -> Contender:
    """Replays the policy's own actions, so it resets as seldom and has no action to choose."""
    with tempfile.TemporaryDirectory() as out:
        record(policy, episodes, out)
        steps = pq.read_table(f"{out}/steps", columns=["seed", "actions"]).to_pandas()
    tapes = {int(seed): rows.actions.tolist() for seed, rows in steps.groupby("seed")}
    env = policy.env.make()

    def work() -> int:
        for seed, actions in tapes.items():
            env.reset(seed=seed)
            for action in actions:
                env.step(action)
        return len(steps)

    return work


def env_runner(source: str, size: int, mode: str) -> Contender:
    """It samples greedily with the same weights, and writes nothing."""
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module import RLModule
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    torch.set_num_threads(1)
    trained = RLModule.from_checkpoint(
        Path(source, "learner_group/learner/rl_module/default_policy")
    )
    config = (
        PPOConfig()
        .environment("CartPole-v1", disable_env_checking=True)
        .env_runners(num_envs_per_env_runner=size, gym_env_vectorize_mode=mode)
        .rl_module(model_config=trained.model_config)
    )
    runner = SingleAgentEnvRunner(config=config)
    runner.module.set_state(trained.get_state())
    runner.sample(num_timesteps=size, explore=False)
    return lambda: sum(map(len, runner.sample(num_timesteps=max(12_000, 50 * size), explore=False)))


def rates(
    contenders: dict[str, Contender], clock: Callable[[], float], rounds: int
) -> dict[str, float]:
    """Medians. Rounds go through all contenders in turn, so that noise falls on all alike."""
    seen: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            start = clock()
            steps = work()
            seen[name].append(steps / (clock() - start))
    return {name: statistics.median(values) for name, values in seen.items()}


def overhead(source: str, rounds: int) -> None:
    """The env runs just before and after each job, since the machine's speed drifts."""
    policy = LoadedPolicy.open(None, source, SourceOptions())
    alone = bare_env(policy, 100)
    for episodes in (1024, 100):
        turn = {"before": alone, "job": recorder(policy, episodes), "after": alone}
        found = [rates(turn, time.process_time, 1).values() for _ in range(rounds)]
        ratios = sorted(2 * job / (before + after) for before, job, after in found)
        print(
            f"rollout, {episodes} episodes: {statistics.median(ratios):.2f} x the env alone "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def speed(source: str, rounds: int) -> None:
    policy = LoadedPolicy.open(None, source, SourceOptions())
    ours = {f"rollout, {n} episodes": recorder(policy, n) for n in (1024, 100)}
    theirs = {
        f"EnvRunner, {size} envs, {mode}": env_runner(source, size, mode)
        for mode in ("sync", "vector_entry_point")
        for size in VECTOR_SIZES
    }
    found = rates(ours | theirs, time.process_time, rounds)
    for name, rate in found.items():
        print(f"{name:42}{rate:9,.0f} steps per CPU-second")
    best = max(found[name] for name in theirs)
    for name in ours:
        print(f"{name}: {found[name] / best:.2f} x the best EnvRunner")


def workers(source: str, rounds: int) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    policy = LoadedPolicy.open(None, source, SourceOptions())
    start = time.monotonic()
    ray.init("local", num_cpus=2, include_dashboard=False, logging_level="ERROR")
    recorder(policy, 8, workers=2)()
    print(f"starting Ray and two workers, not counted below: {time.monotonic() - start:.1f} s")
    contenders = {f"{n} worker(s)": recorder(policy, 2048, n) for n in (1, 2)}
    one, two = rates(contenders, time.monotonic, rounds).values()
    print(f"one worker {one:,.0f}, two workers {two:,.0f} steps a second: {two / one:.2f} x")


def check(source: str, rounds: int) -> None:
    """The whole default command, with the check against RLlib and without it."""

    def seconds(*flags: str) -> float:
        command, start = [sys.executable, "-m", "policyserve", "evaluate", source], time.monotonic()
        printed = subprocess.run([*command, "--json", *flags], capture_output=True, check=True)
        checked = json.loads(printed.stdout)["results"][0]["checked"]
        if checked != (None if flags else "episodes"):
            sys.exit(f"The result's `checked` is {checked}.")
        return time.monotonic() - start

    pairs = [(seconds("--no-check"), seconds()) for _ in range(rounds)]
    without, checked = (statistics.median(each) for each in zip(*pairs, strict=True))
    added = sorted(b - a for a, b in pairs)
    print(
        f"{without:.1f} s without the check and {checked:.1f} s with it: {checked / without:.2f} x"
    )
    print(f"it adds {statistics.median(added):.1f} s ({added[0]:.1f} to {added[-1]:.1f})")


def memory(source: str, rounds: int) -> None:
    """Bundles are used, so that torch's hundreds of megabytes do not hide any growth."""
    import policyserve

    with tempfile.TemporaryDirectory() as folder:
        policyserve.export(source, out=f"{folder}/bundle")
        camera = [save_camera_policy(Path(folder)), "--env", "rollouts:Camera", "--env-config"]

        def filming(episodes: int, length: int) -> list[Any]:
            return [*camera, json.dumps({"length": length}), "--episodes", episodes]

        cases = {
            "CartPole, 200 and 2,000 episodes": [
                [f"{folder}/bundle", "--episodes", n] for n in (200, 2000)
            ],
            "images, 16 and 160 episodes of 100 steps": [filming(n, 100) for n in (16, 160)],
            "images, an episode of 1,000 and of 10,000 steps": [
                filming(1, n) for n in (1000, 10_000)
            ],
        }
        for name, commands in cases.items():
            small, large = map(peak_mebibytes, commands)
            print(f"{name}: {small:.0f} and {large:.0f} MiB, {large / small - 1:+.0%}")


def save_camera_policy(folder: Path) -> Path:
    from ray.rllib.algorithms.ppo import PPOConfig

    import policyserve

    config = PPOConfig().rl_module(model_config={"conv_filters": [[4, 8, 8], [4, 4, 4]]})
    spaces = {"default_policy": (Camera.observation_space, Camera.action_space)}
    module = config.get_rl_module_spec(spaces=spaces).build()
    module.save_to_path(folder / "camera")
    policyserve.export(
        folder / "camera", out=folder / "camera-bundle", assume_default_connectors=True
    )
    return folder / "camera-bundle"


def peak_mebibytes(arguments: list[Any]) -> float:
    """Of a whole command. It reads its own peak: one from `wait4` includes this process's."""
    code = (
        "import sys; from policyserve.cli.main import main; assert not main(sys.argv[1:]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-c", code, "rollout", *map(str, arguments), "--out", out]
        done = subprocess.run(command, cwd=HERE, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return int(done.stdout.split()[-1]) / 1024


def main() -> None:
    parts = {part.__name__: part for part in (overhead, speed, workers, memory, check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--source", default=HERE.parent / "examples" / "cartpole", type=Path)
    parser.add_argument("--rounds", default=3, type=int)
    args = parser.parse_args()
    for name in [args.part] if args.part else parts:
        parts[name](str(args.source.resolve()), args.rounds)


if __name__ == "__main__":
    main()
