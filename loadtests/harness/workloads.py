"""The rows of the benchmark: who is measured at what, against whom, and to what target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from peers.servers import FASTAPI, FIXED, GRANIAN, MOSEC, TRITON, bare_graph

import policyserve
from harness import callers
from harness.contenders import KEY, OurServer
from harness.report import Comparison, Target
from harness.trials import MSGPACK, Endpoint, LeftOut, Trial, calls, require_same
from harness.wrk import Figures
from policyserve import nests, spaces

MAIN, LOGGED, RECURRENT, AGENTS, IMAGES = "main", "logged", "recurrent", "agents", "images"
ON_RAY, NO_RAY = "policyserve on Ray Serve", "policyserve --no-ray"
PLOTTED = ON_RAY, NO_RAY, TRITON, GRANIAN, MOSEC, FASTAPI, FIXED


@dataclass(frozen=True)
class OurRow:
    name: str
    server: str
    policy_id: str
    prepare: Callable[[OurServer, str, str], Trial]
    """Takes the name and the policy's ID too. It checks the answers, which warms the path up."""


@dataclass(frozen=True)
class PeerRow:
    peer: str
    connections: int
    binary: bool = False

    @property
    def name(self) -> str:
        return f"{self.peer}{', binary' * self.binary} [{self.connections}]"


Row = OurRow | PeerRow


def rows(everything: bool) -> Iterator[Row]:
    """In the order of a round, which keeps the two rows of a target close in time."""
    for peer in (FASTAPI, MOSEC, TRITON):
        yield from (PeerRow(peer, 1), PeerRow(peer, 64))
    yield from (PeerRow(TRITON, 64, binary=True), PeerRow(GRANIAN, 1), PeerRow(GRANIAN, 64))
    for server in (ON_RAY, NO_RAY):
        for what, policy_id, prepare in (
            (", /v2 JSON [64]", MAIN, _wrk(partial(OurServer.infer, binary=False), 64)),
            (", /v2 binary [64]", MAIN, _wrk(partial(OurServer.infer, binary=True), 64)),
            (" [64]", MAIN, _wrk(OurServer.act, 64)),
            (", streams [64]", MAIN, partial(_bare_callers, connections=64, stream=True)),
            (", LSTM [64]", RECURRENT, _wrk(OurServer.act, 64)),
            (", act_agents [64]", AGENTS, _wrk(OurServer.act_agents, 64)),
            (", logging [64]", LOGGED, _wrk(OurServer.act, 64)),
            (", bare stream [1]", MAIN, partial(_bare_callers, connections=1, stream=True)),
            (", bare HTTP [1]", MAIN, partial(_bare_callers, connections=1, stream=False)),
            (" [1]", MAIN, _wrk(OurServer.act, 1)),
            (", Client [1]", MAIN, partial(_client, stream=False)),
            *[(", Client with a stream [1]", MAIN, partial(_client, stream=True))] * everything,
        ):
            yield OurRow(server + what, server, policy_id, prepare)
    yield from (PeerRow(FIXED, 64), PeerRow(FIXED, 1))
    yield OurRow(_BATCHES, ON_RAY, MAIN, _wrk(partial(OurServer.act_batch, rows=256), 16))
    yield OurRow(_BARE_BATCHES, ON_RAY, MAIN, partial(_bare_graph, rows=256))
    if everything:
        yield OurRow(_PACKED_IMAGES, ON_RAY, IMAGES, _wrk(partial(OurServer.act, kind=MSGPACK), 16))
        yield OurRow(_JSON_IMAGES, ON_RAY, IMAGES, _wrk(OurServer.act, 16))
        yield OurRow(_BARE_IMAGES, ON_RAY, IMAGES, partial(_bare_graph, rows=16))
        yield OurRow("policy.act in process", NO_RAY, MAIN, _in_process)


_BATCHES, _BARE_BATCHES = "msgpack batches of 256 [16]", "Bare ONNX Runtime, batches of 256"
_PACKED_IMAGES, _JSON_IMAGES = "Images as msgpack [16]", "Images as JSON [16]"
_BARE_IMAGES = "Bare CNN, batches of 16"


def targets() -> Iterator[Target]:
    for server, mode in ((ON_RAY, "On Ray"), (NO_RAY, "--no-ray")):
        for what, goal in (
            ("/v2 JSON", 0.5),
            ("/v2 binary", 0.5),
            ("act_agents", 0.35),
            ("streams", 1.0),
            ("LSTM", 0.6),
        ):
            yield Target(
                f"{mode}: {what} over act", f"{server}, {what} [64]", f"{server} [64]", goal
            )
        stream, http = f"{server}, bare stream [1]", f"{server}, bare HTTP [1]"
        yield Target(f"{mode}: one stream's p50 over HTTP's", stream, http, 0.8, by_latency=True)
        client, wrk = f"{server}, Client [1]", f"{server} [1]"
        yield Target(f"{mode}: a Client's p50 over wrk's", client, wrk, 1.2, by_latency=True)
    for form, triton in (("JSON", TRITON), ("binary", f"{TRITON}, binary")):
        ours = f"{ON_RAY}, /v2 {form} [64]"
        yield Target(f"On Ray: /v2 {form} over Triton", ours, f"{triton} [64]", 1.0)
    yield Target(f"On Ray: act over {GRANIAN}", f"{ON_RAY} [64]", f"{GRANIAN} [64]", 0.9)
    yield Target(f"--no-ray: act over {FIXED}", f"{NO_RAY} [64]", f"{FIXED} [64]", 0.65)


def comparisons() -> Iterator[Comparison]:
    for server in (ON_RAY, NO_RAY):
        for peer in (TRITON, GRANIAN, MOSEC, FASTAPI):
            yield Comparison(f"{server} [64]", f"{peer} [64]")
            yield Comparison(f"{server} [1]", f"{peer} [1]", by_latency=True)
        yield Comparison(f"{server}, logging [64]", f"{server} [64]")
    yield Comparison(_BATCHES, _BARE_BATCHES)
    yield Comparison(_PACKED_IMAGES, _JSON_IMAGES)
    yield Comparison(_PACKED_IMAGES, _BARE_IMAGES)


def _wrk(endpoint_of: Callable[..., Endpoint], connections: int) -> Callable[..., Trial]:
    def prepare(server: OurServer, name: str, policy_id: str) -> Trial:
        endpoint = endpoint_of(server, name, policy_id)
        endpoint.check_under_load()
        return endpoint.trial(connections)

    return prepare


def _bare_callers(
    server: OurServer, name: str, policy_id: str, connections: int, stream: bool
) -> Trial:
    trial = callers.trial(server.act(name, policy_id), connections, stream)
    trial.run(0)
    return trial


def _client(server: OurServer, name: str, policy_id: str, stream: bool) -> Trial:
    remote = policyserve.Client(server.url, api_key=KEY, retries=0).policy(policy_id, stream=stream)
    request = _request(server, policy_id)
    expected, actions = server.local(policy_id).act(**request).action, []
    timed = calls(name, lambda: actions.append(remote.act(**request).action))

    def run(seconds: int) -> Figures:
        figures = timed.run(seconds)
        require_same(name, actions, [expected] * len(actions))
        actions.clear()
        return figures

    return Trial(name, run)


def _in_process(server: OurServer, name: str, policy_id: str) -> Trial:
    return calls(name, partial(server.local(policy_id).act, **_request(server, policy_id)))


def _request(server: OurServer, policy_id: str) -> dict[str, object]:
    """With the observation as an env gives it."""
    observation = nests.take(spaces.examples(server.local(policy_id).observation_space, 2), 1)
    return server.describe(policy_id)["example_request"] | {"observation": observation}


def _bare_graph(server: OurServer, name: str, policy_id: str, rows: int) -> Trial:
    policy = server.local(policy_id)
    if not (graph := bare_graph(policy)):
        raise LeftOut("it needs an ONNX graph that takes one array")
    ready = spaces.examples(policy.observation_space, rows).astype(np.float32)
    return calls(name, lambda: graph.act(ready), rows)
