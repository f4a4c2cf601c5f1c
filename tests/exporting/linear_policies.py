"""Policies with any transforms and rule around a random linear network, and a runner of files."""

import numpy as np
import onnxruntime

from policyserve import nests, spaces
from policyserve.exporting.onnx.drafting import draft_file
from policyserve.policy.function import PolicyFunction
from policyserve.policy.graph.builder import Graph
from policyserve.policy.networks.network import LOGITS, STATE_IN, STATE_OUT
from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, feeds
from policyserve.verification.proofs import own_steps


class Spy:
    extras = frozenset()

    def __init__(self, width, initial_state):
        self.width, self.initial_state = width, initial_state

    def run(self, inputs, seeds, want_value):
        self.fed = feeds(inputs)
        return {LOGITS: np.zeros((1, self.width), np.float32)}


def linear_policy(observed, acted, rule, width, before=(), after=(), *, state=False, **fields):
    """Every number that the network is fed moves each of its `width` outputs."""
    initial = {"h": np.full(width, 0.25, np.float32)} if state else {}

    def function(network):
        return PolicyFunction(
            observation_space=observed,
            action_space=acted,
            input_transforms=list(before),
            network=network,
            distribution=rule,
            action_transforms=list(after),
            version="0" * 16,
            algorithm="linear",
            **fields,
        )

    spy, graph = Spy(width, initial), Graph()
    function(spy)
    fed = (graph.input(name, it.shape[1:], it.dtype) for name, it in spy.fed.items())
    joined = graph.join(*map(graph.flatten, fed))
    weights = np.random.default_rng(0).normal(size=(*joined.shape, width)) / joined.shape[0] ** 0.5
    logits = graph.op("MatMul", joined, graph.constant(weights), shape=(width,))
    outputs = {LOGITS: logits} | ({f"{STATE_OUT}.h": graph.op("Tanh", logits)} if state else {})
    assert not state or f"{STATE_IN}.h" in spy.fed
    return function(OnnxNetwork(Graphs(graph.export(outputs)), initial))


def drafted(function, opset=15):
    return draft_file(function, own_steps({"default_policy": function}), None, opset)


class Runner:
    """Knows only the table of tensors in the manual."""

    def __init__(self, model):
        self.session = onnxruntime.InferenceSession(model)
        self.inputs = {each.name: each for each in self.session.get_inputs()}

    def start(self, rows):
        size = self.inputs["state"].shape[1] if "state" in self.inputs else 0
        return np.zeros((rows, size), np.float32)

    def __call__(self, observations, state=None, rewards=None):
        given = nests.named_leaves(observations, "observation")
        given |= {"state": state, "prev_reward": rewards}
        types = {"tensor(float)": "float32", "tensor(double)": "float64"}
        fed = {
            name: np.asarray(given[name], types.get(each.type, each.type[7:-1]))
            for name, each in self.inputs.items()
        }
        names = [each.name for each in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, fed), strict=True))


def side_by_side(function, runner, seed, agent=None, steps=7, rows=4):
    """Each step's outputs of the graph, and of the NumPy form. Episodes start at several times."""
    rng, state = np.random.default_rng(seed), runner.start(rows)
    memory = function.example_batch(rows).memory
    for step in range(steps):
        batch = function.example_batch(rows)
        batch.observations = spaces.examples(function.observation_space, rows, seed + step)
        batch.prev_rewards = rng.normal(size=rows).astype(np.float32) * np.float64(2)
        batch.agents = agent and [agent] * rows
        if memory is not None:
            restarting = rng.random(rows) < 0.15
            memory[restarting], state[restarting] = function.memory.initial(1), 0
        batch.memory = memory
        turn = function.begin(batch)
        outcome = function(batch, turn)
        found = runner(batch.observations, state, batch.prev_rewards)
        memory, state = outcome.memory, found.get("next_state", state)
        yield found, nests.named_leaves(outcome.actions, "action") | {LOGITS: turn.outputs[LOGITS]}
