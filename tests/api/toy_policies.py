"""Policies with tiny NumPy networks, and a real uvicorn to serve them as Ray Serve would."""

import asyncio
import hashlib
import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
import uvicorn
from gymnasium.spaces import Box, Discrete

from policyserve import nests
from policyserve.api.calls import ask
from policyserve.api.limits import Limits
from policyserve.api.metrics import Meter
from policyserve.api.v1.policy_routes import PolicyApp
from policyserve.api.v2.relay import Relay
from policyserve.policy.distributions import Categorical
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import ACTIONS, LOGITS, STATE_IN, STATE_OUT, VALUE
from policyserve.serving.gateway_routes import build_gateway

FOUR_NUMBERS = Box(-np.inf, np.inf, (4,), np.float32)


class Linear:
    """Scores two actions. If recurrent, it scores the sum of the episode's observations."""

    runtime, device, extras = "numpy", "cpu", frozenset({VALUE})

    def __init__(self, seed, recurrent):
        self.weights = np.random.default_rng(seed).normal(size=(4, 2)).astype(np.float32)
        self.initial_state = {"sum": np.zeros(4, np.float32)} if recurrent else {}

    def run(self, inputs, seeds, want_value):
        seen = inputs["obs"] + (inputs[STATE_IN]["sum"] if self.initial_state else 0)
        logits = (seen[:, :, None] * self.weights).sum(axis=1)
        return {LOGITS: logits, STATE_OUT: {"sum": seen}, VALUE: seen.sum(axis=1)}


class Echo:
    """Acts with what it observes, so an answer shows every bit that arrived."""

    runtime, device, extras = "numpy", "cpu", frozenset()

    def __init__(self):
        self.initial_state = {}

    def run(self, inputs, seeds, want_value):
        return {ACTIONS: nests.map_leaves(np.array, inputs["obs"])}


def _function(name, observation_space, action_space, network, distribution):
    return PolicyFunction(
        observation_space=observation_space,
        action_space=action_space,
        input_transforms=[],
        network=network,
        distribution=distribution,
        action_transforms=[],
        version=hashlib.sha256(name.encode()).hexdigest()[:16],
        algorithm="Toy",
    )


def linear(seed=0, recurrent=False):
    network = Linear(seed, recurrent)
    return _function(f"{seed}{recurrent}", FOUR_NUMBERS, Discrete(2), network, Categorical())


def echo(space):
    return _function(repr(space), space, space, Echo(), None)


class Unbatched:
    """Stands in for the batcher, so that a test can make any step fail."""

    max_batch_size = 256

    def __init__(self, compute):
        self._compute = compute

    def compute(self, batch, callers):
        computed = asyncio.Future()
        computed.set_result(self._compute(batch))
        return computed

    def run_now(self):
        pass


class Observer(Meter):
    """Lists the outcome of each request."""

    def __init__(self, observed, policy_id):
        super().__init__()
        self._observed, self._id = observed, policy_id

    def count(self, family, amount=1, *, outcome):
        self._observed += [(self._id, outcome)] * amount


class Site:
    """Sends a request to its policy's application, or else to the gateway. It is also the fleet."""

    def __init__(self, functions, aliases=None, keys=(), limits=None):
        self.apps, self.loading, self.weights = {}, [], aliases or {}
        self.observed, self.seen, self.faults = [], [], []
        self._options = {"keys": keys, "limits": limits}
        for policy_id, function in functions.items():
            self.add(policy_id, function)
        self.gateway = build_gateway(self, Relay(self, limits or Limits()), keys=keys)

    def add(self, policy_id, function, compute=None, **options):
        def among_others(batch):
            if self.faults:
                raise self.faults.pop()
            # Another caller's row comes first, as it may in a replica's batch.
            return function(type(batch).join([batch, batch])), batch.size

        batcher, meter = Unbatched(compute or among_others), Observer(self.observed, policy_id)
        self.apps[policy_id] = PolicyApp(
            policy_id, function, batcher, meter, **self._options, **options
        )

    async def __call__(self, scope, receive, send):
        self.seen.append((scope["path"], scope["client"]))
        for policy_id, app in list(self.apps.items()):
            prefix = f"/v1/policies/{policy_id}"
            if f"{scope['path']}/".startswith(f"{prefix}/"):
                return await app({**scope, "root_path": prefix}, receive, send)
        return await self.gateway(scope, receive, send)

    async def policies(self):
        loaded = {policy_id: app.policy_description for policy_id, app in self.apps.items()}
        return loaded | dict.fromkeys(self.loading)

    async def unready(self):
        return self.loading

    def aliases(self):
        return self.weights

    async def metrics(self):
        return f"policyserve_requests_total {len(self.observed)}\n"

    async def relay(self, policy_id, requests):
        return await ask(self.apps[policy_id].lane, requests)


@contextmanager
def serving(app, port=0, prepare=lambda config: None, make_server=uvicorn.Server, **options):
    """Yields the URL of a uvicorn on loopback."""
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, lifespan="off", log_config=None, interface="asgi3", **options)
    prepare(config)
    server = make_server(config)
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
    thread.start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.005)
    try:
        yield f"{'https' if config.is_ssl else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(10)
