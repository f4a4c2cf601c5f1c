"""The rows of the benchmark: who is measured at what, and the ratio that each row aims for."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnxruntime
import round_trips
from contenders import JSON, MSGPACK, OurServer, start_peer
from peers import BareModule
from processes import DidNotStart
from trials import Endpoint, Trial, WrongAnswer, calls, progress, require_same
from untrained import untrained_policy

import policyserve
from policyserve import nests, spaces
from policyserve.serving.arguments import PolicyArgs

MAIN, RECURRENT, IMAGES = "main", "recurrent", "images"
OURS, NO_OP, STOCK = "policyserve", "no-op Serve", "stock Serve"
FASTAPI, LITSERVE = "FastAPI", "LitServe"


@dataclass(frozen=True)
class Comparison:
    ours: str
    peer: str
    target: float | None = None
    by_latency: bool = False
    """The peer's p50 over ours, in place of our rate over the peer's."""


@dataclass
class Plan:
    trials: list[Trial] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)

    def load(self, endpoint: Endpoint, *connections: int) -> str:
        """Warms the endpoint up and adds its trials. Gives the last one's name."""
        endpoint.check_under_load()
        return [self.add(endpoint.trial(count)) for count in connections][-1]

    def add(self, trial: Trial) -> str:
        self.trials.append(trial)
        return trial.name

    def compare(self, ours: str, peer: str, target: float | None = None, **how: bool) -> None:
        self.comparisons.append(Comparison(ours, peer, target, **how))


def other_policies(stack: ExitStack, device: str) -> dict[str, PolicyArgs]:
    """Untrained, which costs the same: RLlib's default LSTM, and its default CNN."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    script = Path(__file__).with_name("image_policy.py")
    subprocess.run([sys.executable, script, folder / IMAGES], check=True, capture_output=True)
    policies = {
        RECURRENT: untrained_policy(folder / RECURRENT, seed=0, use_lstm=True),
        IMAGES: PolicyArgs(source=str(folder / IMAGES)),
    }
    return {name: args.model_copy(update={"device": device}) for name, args in policies.items()}


def against_serve(plan: Plan, stack: ExitStack, server: OurServer, module: Path) -> None:
    ours = server.act(OURS, MAIN)
    busy = plan.load(ours, 1, 64)
    plan.compare(busy, plan.load(server.no_op(NO_OP, ours), 1, 64), 0.7)
    if stock := _stock_if_able(stack, module, server.local[MAIN].device, ours):
        plan.compare(busy, plan.load(stock, 1, 64), 15)


def against_other_servers(plan: Plan, stack: ExitStack, server: OurServer, module: Path) -> None:
    ours, device = server.act(OURS, MAIN), server.local[MAIN].device
    litserve = start_peer(stack, LITSERVE, "litserve", module, device, ours.queries)
    fastapi = start_peer(stack, FASTAPI, "fastapi", module, device, ours.queries)
    plan.compare(f"{OURS} [64]", plan.load(litserve, 64), 1.8)
    plan.compare(f"{OURS} [64]", plan.load(fastapi, 64), 1.15)

    stream = plan.add(round_trips.over_websocket("WebSocket, one caller", ours))
    plain = plan.add(round_trips.over_http(f"{FASTAPI}, one caller", fastapi))
    plan.compare(stream, plain, 1, by_latency=True)
    client = stack.enter_context(policyserve.Client(server.url, api_key=server.key))
    remote, observation = client.policy(MAIN, stream=True), _observation(server.local[MAIN])
    plan.add(calls("Client(stream=True), one caller", lambda: remote.act(observation)))


def batches(plan: Plan, server: OurServer) -> None:
    ours = plan.load(server.act_batch("msgpack batches of 256", MAIN, 256), 16)
    if server.local[MAIN].runtime == "onnx":
        bare = _bare_onnx("bare ONNX Runtime", server.local[MAIN], 256)
        plan.compare(ours, plan.add(bare), 0.35)


def images(plan: Plan, server: OurServer) -> None:
    packed = plan.load(server.act("images as msgpack", IMAGES, MSGPACK), 16)
    plan.compare(packed, plan.load(server.act("images as JSON", IMAGES, JSON), 16), 3)
    for rows in (1, 16) if server.local[IMAGES].runtime == "onnx" else ():
        plan.compare(packed, plan.add(_bare_onnx("bare CNN", server.local[IMAGES], rows)))


def recurrent(plan: Plan, server: OurServer) -> None:
    plan.compare(plan.load(server.act("recurrent", RECURRENT), 64), f"{OURS} [64]", 0.7)


def in_process(plan: Plan, server: OurServer, module: Path) -> None:
    policy = server.local[MAIN]
    bare, observation = BareModule(str(module), policy.device), _observation(policy)
    require_same("The bare RLModule", bare.act(observation), policy.act(observation).action)
    ours = plan.add(calls("policy.act in process", lambda: policy.act(observation)))
    plan.compare(ours, plan.add(calls("bare RLModule", lambda: bare.act(observation))), 4)


def _observation(policy: policyserve.Policy) -> np.ndarray:
    return nests.take(spaces.examples(policy.observation_space, 1), 0)


def _bare_onnx(name: str, policy: policyserve.Policy, rows: int) -> Trial:
    """The policy's own graph on ready floats, in one thread as in a replica."""
    graph = policy._function.network.graphs.act
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    feeds = {"obs": spaces.examples(policy.observation_space, rows).astype(np.float32)}
    return calls(f"{name}, batches of {rows}", lambda: session.run(None, feeds), rows)


def _stock_if_able(stack: ExitStack, module: Path, device: str, ours: Endpoint) -> Endpoint | None:
    """The bare RLModule cannot take the raw observations of every policy."""
    if not module.is_dir():
        progress(f"Leaving out {STOCK}: there is no RLModule at {module}")
        return None
    with ExitStack() as attempt:
        try:
            stock = start_peer(attempt, STOCK, "stock_serve", module, device, ours.queries)
            stock.check()
        except (DidNotStart, OSError) as error:
            progress(f"Leaving out {STOCK}, which fails here: {str(error).splitlines()[-1]}")
            return None
        except WrongAnswer as error:
            progress(f"{error}. Timing it all the same")
            stock = replace(stock, acts=False)
        stack.push(attempt.pop_all())
        return stock
