"""Break a two-node Ray cluster in seven ways while clients play episodes, and count the harm.

Configs go straight to Serve, as KubeRay sends them. Exits 1 if an action was wrong, or if a call
failed outside overload.
"""

import argparse
import asyncio
import logging
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import psutil
from harness.processes import replicas, resident_mb
from harness.traffic import Players, Tally, flood
from harness.wrk import Request, require_wrk, run_wrk
from rich import box
from rich.console import Console
from rich.table import Table
from untrained import untrained_agents, untrained_policy

import policyserve
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher import modes
from policyserve.serving.launcher.config import build_config, check_config
from policyserve.serving.launcher.on_ray import stop_ray

PLAYERS = [
    *product(("stateless", "production"), ("act", "stream", "v2")),
    ("agents", "act_agents"),
]
AUTOSCALING = {
    "min_replicas": 2,
    "max_replicas": 3,
    "target_ongoing_requests": 4,
    "metrics_interval_s": 1,
    "look_back_period_s": 4,
    "upscale_delay_s": 1,
    "downscale_delay_s": 5,
}


class Rig:
    """The cluster, its config, and the faults. Each fault ends when the cluster has recovered."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = modes.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # Wide, so that one process can send five times what the replicas can compute.
        wide, lstm = {"fcnet_hiddens": [1024, 1024]}, {"use_lstm": True, "lstm_cell_size": 32}
        self.sources = {
            name: untrained_policy(folder / name, seed, **(wide if "less" in name else lstm))
            for seed, name in enumerate(("stateless-1", "stateless-2", "lstm-1", "lstm-2"))
        }
        self.local = {
            name: policyserve.load(args.source, assume_default_connectors=True)
            for name, args in self.sources.items()
        }
        self.sources["agents"] = untrained_agents(folder / "agents")
        self.local["agents"] = policyserve.load_agents(self.sources["agents"].source)
        self.players = Players(self.url, {it.version: it for it in self.local.values()})
        self.served = {"stateless": self.sources["stateless-1"], "lstm-1": self.sources["lstm-1"]}
        self.served["agents"] = self.sources["agents"]
        self.alias = "lstm-1"
        self.autoscaling = False

    def start(self) -> None:
        import ray
        from ray.cluster_utils import Cluster

        from policyserve.serving import ray_private

        ray_private.silence_cluster_messages()
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        self.cluster = Cluster()
        node = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
        self.cluster.add_node(include_dashboard=False, **node)
        self.worker = self.cluster.add_node(**node)
        ray.init(self.cluster.address, log_to_driver=False, logging_level=logging.ERROR)
        self.apply()
        self.settle()

    def apply(self) -> None:
        from policyserve.serving import ray_private

        config = build_config(self.served, port=self.port)
        config["proxy_location"] = "HeadOnly"  # the two nodes share this machine's ports
        gateway, *policies = config["applications"]
        aliases = {"aliases": {"production": self.alias}}
        gateway["deployments"] = [{"name": "Gateway", "num_replicas": 2, "user_config": aliases}]
        for application in policies:
            scales = self.autoscaling and application["name"] == "stateless"
            size = {"autoscaling_config": AUTOSCALING} if scales else {"num_replicas": 2}
            application["deployments"] = [{"name": "Policy", **size}]
        check_config(config)
        ray_private.deploy(config)

    def states(self) -> dict[str, Any]:
        from policyserve.serving import ray_private

        return ray_private.applications()

    def settle(self, gone: frozenset[str] = frozenset()) -> None:
        """Wait for two running replicas of everything, and for the old processes to end."""
        from policyserve.serving import ray_private

        def settled() -> bool:
            states = self.states()
            return states.keys() == {"_gateway", *self.served} and all(
                state.status == "RUNNING"
                and len(state.replicas - gone) == len(self.processes(name)) == 2
                for name, state in states.items()
            )

        wait_until(settled)
        ray_private.wait_for_routes()

    def processes(self, application: str) -> list[psutil.Process]:
        return replicas(psutil.Process(), application)

    def kill_one(self, application: str) -> None:
        before = self.states()[application].replicas
        self.processes(application)[0].kill()
        wait_until(lambda: len(now := self.states()[application].replicas) == 2 and now != before)

    def answers_come_from(self, name: str) -> None:
        seen = len(self.players.tally.versions)
        wait_until(lambda: self.local[name].version in self.players.tally.versions[seen:])

    def replica_killed(self) -> str:
        self.kill_one("stateless")
        self.kill_one(self.alias)
        self.kill_one("agents")
        self.kill_one("_gateway")
        return "SIGKILL to one replica of each policy and of the gateway; all replaced"

    def rolling_update(self) -> str:
        old = self.states()["stateless"].replicas
        self.served["stateless"] = self.sources["stateless-2"]
        self.apply()
        self.settle(gone=old)
        self.answers_come_from("stateless-2")
        return "the stateless policy answers with new weights"

    def alias_move(self) -> str:
        gateways = self.states()["_gateway"].replicas
        self.served["lstm-2"], self.alias = self.sources["lstm-2"], "lstm-2"
        self.apply()
        self.settle()
        self.answers_come_from("lstm-2")
        old = self.local["lstm-1"].version
        wait_until(lambda: old not in self.players.tally.versions[-300:])
        del self.served["lstm-1"]
        self.apply()
        self.settle()
        if self.states()["_gateway"].replicas != gateways:
            raise SystemExit("Moving the alias restarted the gateway.")
        return "new ID added, alias moved, episodes drained, old ID removed"

    def broken_update(self) -> str:
        good = self.served["stateless"]
        broken = shutil.copytree(good.source, self.folder / "broken")
        weights = next(broken.glob("module_state.*"))
        weights.write_bytes(weights.read_bytes()[:1000])
        self.served["stateless"] = PolicyArgs(source=str(broken), assume_default_connectors=True)
        self.apply()
        wait_until(lambda: self.states()["stateless"].failed)
        self.kill_one("stateless")
        self.served["stateless"] = good
        self.apply()
        self.settle()
        return "cut weights refused; the old version replaced a killed replica meanwhile"

    def overload(self) -> str:
        served = self.local[Path(self.served["stateless"].source).name]
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(asyncio.run, flood(self.url, "stateless", served, 5, seconds=12))
            sizes = []
            while not running.done():
                time.sleep(0.5)
                sizes.append(resident_mb(self.processes("stateless")) / 2)
        result = running.result()
        self.players.tally.wrong += ["in the flood"] * result.outcomes["wrong"]
        if not result.outcomes["refused"] or result.outcomes["failed"]:
            raise SystemExit(f"Expected some 503s and no other error: {result.outcomes}")
        start = time.perf_counter()
        with policyserve.Client(self.url, retries=0) as client:
            client.policy("stateless").act([0.0] * 4)
        middle = len(sizes) // 2
        return (
            f"{5 * result.capacity:.0f} batches/s: {result.outcomes['answered']} answered, "
            f"{result.outcomes['refused']} got 503 (median "
            f"{1000 * statistics.median(result.refusal_seconds):.0f} ms); replica "
            f"{max(sizes[:middle]):.0f} then {max(sizes[middle:]):.0f} MB; "
            f"next call {1000 * (time.perf_counter() - start):.0f} ms"
        )

    def scale_up_and_down(self) -> str:
        self.autoscaling = True
        self.apply()
        request = Request(f"{self.url}/v1/policies/stateless/act", b'{"observation": [0, 0, 0, 0]}')

        def scaled_up() -> bool:
            figures = run_wrk(request, connections=64, seconds=3)
            self.players.tally.failures += ["from wrk"] * (figures.refused + figures.broken)
            return len(self.states()["stateless"].replicas) == 3

        wait_until(scaled_up)
        self.settle()
        self.autoscaling = False
        self.apply()
        return "the autoscaler went from 2 to 3 replicas under extra load, and back"

    def node_lost(self) -> str:
        raylet = psutil.Process(self.worker.all_processes["raylet"][0].process.pid)
        for name in list(self.served) * 5:
            if not replicas(raylet, name):  # Serve spreads replicas only as best it can
                self.kill_one(name)
        self.settle()
        before = {r for state in self.states().values() for r in state.replicas}
        lost = {name: len(replicas(raylet, name)) for name in self.states()}
        if not all(lost[name] for name in self.served):
            raise SystemExit(f"The worker node should hold a replica of each policy: {lost}")
        for process in [raylet, *raylet.children(recursive=True)]:
            process.kill()
        count = sum(lost.values())
        wait_until(lambda: sum(len(s.replicas - before) for s in self.states().values()) >= count)
        self.settle()
        return f"{count} replicas died with it, and came back on the head"


FAULTS: dict[str, Callable[[Rig], str]] = {
    "replica killed": Rig.replica_killed,
    "rolling update": Rig.rolling_update,
    "alias move": Rig.alias_move,
    "broken update": Rig.broken_update,
    "5x capacity": Rig.overload,
    "scale up, down": Rig.scale_up_and_down,
    "node lost": Rig.node_lost,
}


def wait_until(condition: Callable[[], bool], timeout_s: float = 300) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The cluster did not recover in {timeout_s:g} s.")
        time.sleep(0.5)


def run(rig: Rig, names: list[str]) -> bool:
    columns = ("fault", "s", "calls", "failed", "wrong", "p99 ms", "max ms", "what happened")
    table, passed = Table(*columns, box=box.MARKDOWN), True
    with rig.players.playing(*zip(*PLAYERS, strict=True)):
        for name in names:
            print(f"{name} ...", file=sys.stderr, flush=True)
            start = time.monotonic()
            time.sleep(1)
            story = FAULTS[name](rig)
            time.sleep(2)
            tally, rig.players.tally = rig.players.tally, Tally()
            for problem in (*tally.wrong[:3], *tally.failures[:3]):
                print(f"  {problem}", file=sys.stderr)
            passed &= not tally.wrong and (not tally.failures or name == "5x capacity")
            numbers = (
                time.monotonic() - start,
                len(tally.seconds) + len(tally.failures),
                len(tally.failures),
                len(tally.wrong),
                1000 * statistics.quantiles(tally.seconds, n=100)[-1],
                1000 * max(tally.seconds),
            )
            print(
                f"  {len(tally.failures)} failed, {len(tally.wrong)} wrong: {story}",
                file=sys.stderr,
            )
            table.add_row(name, *(f"{number:,.0f}" for number in numbers), story)
    Console(width=200).print(table)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(FAULTS), help="repeatable")
    args = parser.parse_args()
    require_wrk()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        modes.set_local_flags(Path(folder))
        print("Starting the cluster ...", file=sys.stderr, flush=True)
        try:
            rig = Rig(Path(folder))
            rig.start()
            return 0 if run(rig, [f for f in FAULTS if f in (args.only or FAULTS)]) else 1
        finally:
            stop_ray(spared=set())


if __name__ == "__main__":
    sys.exit(main())
