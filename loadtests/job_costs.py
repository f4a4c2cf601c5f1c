"""How a job scales to two workers, how much memory it holds, and what its check adds."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from policyserve.checkpoints.checkpoint import SourceOptions
from policyserve.jobs.loaded import LoadedPolicy

HERE = Path(__file__).parent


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


def workers(source: str, rounds: int) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    from rollouts import record

    policy = LoadedPolicy.open(None, source, SourceOptions())
    start = time.monotonic()
    ray.init("local", num_cpus=2, include_dashboard=False, logging_level="ERROR")
    record(policy, 8, workers=2)
    print(f"starting Ray and two workers, not counted below: {time.monotonic() - start:.1f} s")

    def rate(count: int) -> float:
        start = time.monotonic()
        return record(policy, 2048, workers=count)[0] / (time.monotonic() - start)

    pairs = [(rate(1), rate(2)) for _ in range(rounds)]
    one, two = (statistics.median(each) for each in zip(*pairs, strict=True))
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
        camera = [save_camera_policy(Path(folder)), "--env", "job_costs:Camera", "--env-config"]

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
    parts = {part.__name__: part for part in (workers, memory, check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--source", default=HERE.parent / "examples" / "cartpole", type=Path)
    parser.add_argument("--rounds", default=3, type=int)
    args = parser.parse_args()
    for name in [args.part] if args.part else parts:
        parts[name](str(args.source.resolve()), args.rounds)


if __name__ == "__main__":
    main()
