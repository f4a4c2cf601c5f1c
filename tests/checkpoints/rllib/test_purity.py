"""Modules that keep something on themselves: refused if it moves an action, and served if not."""

import pickle
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import policyserve
from parity.toys import Linear

SEEN = []


class Keeps(Linear):
    def setup(self):
        super().setup()
        self.last, self.calls, self.alarmed, self.log = None, 0, False, []
        self.notes, self.recent = SimpleNamespace(calls=0), deque(maxlen=4)
        self.register_buffer("clock", torch.zeros(()), persistent=False)


class LastOfTheSameShape(Keeps):
    def features(self, observations):
        fits = torch.is_tensor(self.last) and self.last.shape == observations.shape
        last, self.last = self.last if fits else observations, observations
        return observations - last


class OnlyWhenAlone(LastOfTheSameShape):
    def features(self, observations):
        return super().features(observations) if len(observations) == 1 else observations


class TheFirstObservation(Keeps):
    def features(self, observations):
        if self.last is None:
            self.last = observations[0]
        return observations - self.last


class EveryOtherCall(Keeps):
    def features(self, observations):
        self.calls += 1
        return observations * (self.calls % 2)


class WarmsUp(Keeps):
    def features(self, observations):
        self.calls += 1
        return observations * (self.calls < 50_000)


class CountsInAnObject(Keeps):
    def features(self, observations):
        self.notes.calls += 1
        return observations * (self.notes.calls < 500)


class CountsInABuffer(Keeps):
    def features(self, observations):
        self.clock += 1
        return observations * (self.clock < 500)


class FillsAList(Keeps):
    def features(self, observations):
        self.log.append(1)
        return observations * (len(self.log) < 500)


class KeepsAGlobal(Keeps):
    def features(self, observations):
        SEEN.append(observations.mean())
        return observations - torch.stack(SEEN[-3:]).mean()


class Alarmed(Keeps):
    def features(self, observations):
        self.alarmed = self.alarmed or bool(observations.max() > 5)
        return -observations if self.alarmed else observations


class OnlyTakesNotes(Keeps):
    def features(self, observations):
        self.calls += 1
        self.last = observations * 1
        self.recent.append(observations)
        self.alarmed = bool(observations.max() > 5)
        return self.last


def load(cls, folder):
    module = cls(observation_space=Box(-9, 9, (3,)), action_space=Box(-np.inf, np.inf, (2,)))
    module.save_to_path(folder)
    return module, policyserve.load(folder, assume_default_connectors=True)


@pytest.mark.parametrize(
    "cls",
    [
        LastOfTheSameShape,
        OnlyWhenAlone,
        TheFirstObservation,
        EveryOtherCall,
        WarmsUp,
        CountsInAnObject,
        CountsInABuffer,
        FillsAList,
        KeepsAGlobal,
    ],
)
def test_a_hidden_memory_is_refused_at_load(cls, tmp_path):
    with pytest.raises(policyserve.UnsupportedError, match=f"{cls.__name__} gives another output"):
        load(cls, tmp_path)


def test_a_memory_that_only_a_rare_input_sets_gives_no_action_from_then_on(tmp_path):
    _, policy = load(Alarmed, tmp_path)
    worker = pickle.loads(pickle.dumps(policy))
    assert np.array_equal(worker.act([1, 2, 3]).action, policy.act([1, 2, 3]).action)
    for observation in ([8, 0, 0], [1, 2, 3]):
        with pytest.raises(policyserve.UnsupportedError, match=r"self\.alarmed"):
            worker.act(observation)


def test_notes_that_move_no_action_are_allowed(tmp_path):
    module, policy = load(OnlyTakesNotes, tmp_path)
    for observation in ([1.0, 2, 3], [8.0, 0, 0], [1.0, 2, 3]):
        wanted = module.pi(torch.tensor(observation))[:2].detach()
        assert np.allclose(policy.act(observation).action, wanted, atol=1e-6)
