"""How a server's jobs grow with their workers, and what each shard costs the driver."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import psutil
from harness.processes import replicas, running

import policyserve
from policyserve.jobs.spec import MOST_SHARDS, MOST_SIDE_BY_SIDE
from policyserve.jobs.store.folder import FAILURE, SUMMARY
from policyserve.serving.arguments import JobsArgs, PolicyArgs
from policyserve.serving.launcher.config import build_config, dump_config
from policyserve.serving.launcher.modes import free_port
from policyserve.storage import Location

JOBS: dict[str, tuple[int, dict[str, Any]]] = {
    "cartpole": (16, {}),
    "waiting": (32, {"env": "waiting", "max_steps": 1}),
    "tiny": (MOST_SHARDS, {"max_steps": 1}),
}
"""How many shards each has, and its options. In `tiny`, the driver's fixed costs count least."""


class Waiting(gymnasium.Wrapper):
    """Like a simulator on another machine: it takes time, and none of this machine's CPU."""

    def __init__(self, config: Any = None) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.015)
        return super().step(action)


class Server:
    def __init__(self, process: psutil.Process, port: int) -> None:
        self._jobs = policyserve.Client(f"http://127.0.0.1:{port}").jobs
        [self._driver] = (
            it for it in replicas(process, "_jobs") if "RolloutDriver" in " ".join(it.cmdline())
        )

    def run(self, shards: int, **options: Any) -> tuple[float, float]:
        """The job's seconds, and the driver's CPU seconds."""
        start, cpu = time.monotonic(), sum(self._driver.cpu_times()[:2])
        job = self._jobs.submit("demo", episodes=shards * MOST_SIDE_BY_SIDE, check=False, **options)
        folder = Location.parse(job["uri"])
        while not folder.listing().keys() & {SUMMARY, FAILURE}:  # asking would cost the driver
            time.sleep(0.1)
        figures = time.monotonic() - start, sum(self._driver.cpu_times()[:2]) - cpu
        self._jobs.wait(job)
        return figures


@contextmanager
def serving(workers: int, storage: str | None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        envs = {"waiting": "job_scaling:Waiting"}
        jobs = JobsArgs(storage=storage or f"{folder}/jobs", envs=envs, max_workers=workers)
        config = build_config(
            {"demo": PolicyArgs(source="demo")}, jobs=jobs, port=(port := free_port())
        )
        size = dict.fromkeys(("min_replicas", "initial_replicas", "max_replicas"), workers)
        fixed = {"name": "RolloutWorker", "autoscaling_config": size}
        config["applications"][-1]["deployments"] = [fixed]
        (path := Path(folder, "serve.yaml")).write_text(dump_config(config))
        with running(
            [sys.executable, "-m", "policyserve", "serve", "--config", path], {}
        ) as process:
            server = Server(process, port)
            server.run(4 * workers, env="waiting", max_steps=1)  # every worker imports its code
            yield server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--storage", help="a folder or bucket; default: a temporary folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=list(JOBS), help="repeatable")
    args = parser.parse_args()
    first: dict[str, float] = {}
    for workers in args.workers:
        with serving(workers, args.storage) as server:
            for name in args.only or JOBS:
                shards, options = JOBS[name]
                runs = [server.run(shards, **options) for _ in range(args.rounds)]
                seconds, cpu = map(statistics.median, zip(*runs, strict=True))
                print(
                    f"{workers} workers, {name}: {shards / seconds:.1f} shards a second, "
                    f"{first.setdefault(name, seconds) / seconds:.2f} x; "
                    f"the driver takes {1000 * cpu / shards:.1f} ms of CPU a shard",
                    flush=True,
                )


if __name__ == "__main__":
    main()
