"""Padding on CUDA. Here the sessions that CUDA would get are real ones on the CPU."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import policyserve
from parity.episodes import observations
from policyserve import nests
from policyserve.policy.networks import onnx_network
from policyserve.policy.networks.onnx_network import OnnxNetwork
from policyserve.policy.networks.padding import SIZES, has_convolutions
from policyserve.policy.policy import Policy

COUNTS = [1, 2, 4, 5, 255, 256, 257, 600, *np.random.default_rng(0).integers(1, 300, 12).tolist()]


@pytest.fixture
def sizes_by_session(monkeypatch):
    seen = defaultdict(set)

    class Watched(onnxruntime.InferenceSession):
        def run(self, outputs, named, options):
            seen[self].update(map(len, named.values()))
            return super().run(outputs, named, options)

    monkeypatch.setattr(onnx_network, "_start_on_cuda", lambda model, *_: Watched(model))
    return seen


def as_on_cuda(policy):
    network = policy._function.network
    moved = OnnxNetwork(network.graphs, network.initial_state, "cuda")
    return Policy(replace(policy._function, network=moved))


@pytest.mark.parametrize("case", ["torch-ppo_vision", "tf2-ppo_vision_lstm", "torch-ppo_camera"])
def test_each_session_sees_one_size_and_no_answer_changes(recorded, sizes_by_session, case):
    plain = policyserve.load(recorded(f"2.9.3/old-{case}") / "checkpoint", device="cpu")
    padded = as_on_cuda(plain)
    for count in COUNTS:
        rows = observations(plain, count, seed=count)
        states = plain.act_batch(rows[::-1], states=None).states if plain.stateful else None
        ours, theirs = (
            it.act_batch(rows, states=states, prev_rewards=[1.0] * count, include=["value"])
            for it in (padded, plain)
        )
        for field in ("actions", "value"):
            leaves = (nests.leaves(nests.to_plain(getattr(it, field))) for it in (ours, theirs))
            np.testing.assert_allclose(*leaves, atol=1e-5)
    # Once for the actions, and once for the critic.
    assert sorted(map(list, sizes_by_session.values())) == sorted([[it] for it in SIZES] * 2)


@pytest.mark.slow
def test_convolutions_are_found_in_a_graph_that_torch_exported(loaded):
    assert has_convolutions(loaded("frames", runtime="onnx")._function.network.graphs.act)


def test_a_network_without_convolutions_is_not_padded(sizes_by_session):
    policy = as_on_cuda(policyserve.load("demo", device="cpu"))
    for count in (1, 3, 300):
        policy.act_batch(observations(policy, count))
    assert list(sizes_by_session.values()) == [{1, 3, 300}]
