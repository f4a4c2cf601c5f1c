"""The rows of the benchmark: who is measured at what, and against whom."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from peers.servers import FASTAPI, TRITON, Peers, bare_graph
from untrained import untrained_policy

import policyserve
from harness import round_trips
from harness.contenders import OurServer
from harness.processes import scratch
from harness.report import Comparison
from harness.trials import JSON, MSGPACK, Endpoint, Trial, calls, progress
from policyserve import nests, spaces
from policyserve.serving.arguments import PolicyArgs

MAIN, LOGGED, RECURRENT, IMAGES = "main", "logged", "recurrent", "images"
ON_RAY, NO_RAY = "policyserve on Ray Serve", "policyserve --no-ray"


@dataclass
class Plan:
    trials: list[Trial] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    plotted: list[str] = field(default_factory=list)
    set_ups: list[tuple[str, str]] = field(default_factory=list)
    """The one that was chosen for each of the peers' rows."""

    def load(self, endpoint: Endpoint, *connections: int) -> str:
        """Warms the endpoint up and adds its trials. Gives the last one's name."""
        endpoint.check_under_load()
        return [self.add(endpoint.trial(count)) for count in connections][-1]

    def add(self, trial: Trial) -> str:
        self.trials.append(trial)
        return trial.name

    def compare(self, ours: str, peer: str, by_latency: bool = False) -> None:
        self.comparisons.append(Comparison(ours, peer, by_latency))


def other_policies(stack: ExitStack, device: str) -> dict[str, PolicyArgs]:
    """Untrained, which costs the same: RLlib's default LSTM, and its default CNN."""
    folder = scratch(stack)
    script = Path(__file__).parents[1] / "image_policy.py"
    subprocess.run([sys.executable, script, folder / IMAGES], check=True, capture_output=True)
    policies = {
        RECURRENT: untrained_policy(folder / RECURRENT, seed=0, use_lstm=True),
        IMAGES: PolicyArgs(source=str(folder / IMAGES)),
    }
    return {name: args.model_copy(update={"device": device}) for name, args in policies.items()}


def queries(plan: Plan, name: str, server: OurServer) -> None:
    busy = plan.load(server.act(name, MAIN), 1, 64)
    plan.compare(plan.load(server.act(f"{name}, logging", LOGGED), 64), busy)
    plan.plotted.append(name)


def against_peers(plan: Plan, stack: ExitStack, policy: policyserve.Policy, triton: Path) -> None:
    graph = bare_graph(policy)
    if graph is None or len(policy.observation_space.shape) != 1:
        progress("Leaving out the peers, which need an ONNX graph that takes one vector")
        return
    peers = Peers(stack, policy, graph)
    if any(triton.glob("lib/*/site-packages/pytriton")):
        _against(plan, TRITON, peers.triton(triton))
    else:
        progress(f"Leaving out Triton, which is not installed in {triton}")
    _against(plan, FASTAPI, peers.fastapi())


def _against(plan: Plan, peer: str, set_ups: Sequence[Endpoint]) -> None:
    """The peer enters each row with the set-up that did best at it in a trial."""
    progress(f"Tuning {peer}")
    for set_up in set_ups:
        set_up.check_under_load()
    best = {
        1: min(set_ups, key=lambda it: it.trial(1).run(1).p50_ms),
        64: max(set_ups, key=lambda it: it.trial(64).run(2).per_second),
    }
    for connections, set_up in best.items():
        row = plan.add(replace(set_up, name=peer).trial(connections))
        plan.set_ups.append((row, set_up.name))
        for ours in (ON_RAY, NO_RAY):
            plan.compare(f"{ours} [{connections}]", row, by_latency=connections == 1)
    plan.plotted.append(peer)


def batches(plan: Plan, server: OurServer) -> None:
    ours = plan.load(server.act_batch("msgpack batches of 256", MAIN, 256), 16)
    _against_bare_graph(plan, ours, "Bare ONNX Runtime", server.local[MAIN], 256)


def images(plan: Plan, server: OurServer) -> None:
    packed = plan.load(server.act("Images as msgpack", IMAGES, MSGPACK), 16)
    plan.compare(packed, plan.load(server.act("Images as JSON", IMAGES, JSON), 16))
    _against_bare_graph(plan, packed, "Bare CNN", server.local[IMAGES], 16)


def recurrent(plan: Plan, server: OurServer) -> None:
    plan.compare(plan.load(server.act("LSTM", RECURRENT), 64), f"{ON_RAY} [64]")


def one_caller(plan: Plan, stack: ExitStack, server: OurServer) -> None:
    plan.add(round_trips.over_websocket("WebSocket [1]", server.act(ON_RAY, MAIN)))
    client = stack.enter_context(policyserve.Client(server.url, api_key=server.key))
    observation = nests.take(spaces.examples(server.local[MAIN].observation_space, 1), 0)
    for name, policy in {
        "`Client` [1]": client.policy(MAIN),
        "`Client` with a stream [1]": client.policy(MAIN, stream=True),
        "`policy.act` in process": server.local[MAIN],
    }.items():
        plan.add(calls(name, lambda policy=policy: policy.act(observation, state=None)))


def _against_bare_graph(
    plan: Plan, ours: str, name: str, policy: policyserve.Policy, rows: int
) -> None:
    if graph := bare_graph(policy):
        ready = spaces.examples(policy.observation_space, rows).astype(np.float32)
        bare = calls(f"{name}, batches of {rows}", lambda: graph.act(ready), rows)
        plan.compare(ours, plan.add(bare))
