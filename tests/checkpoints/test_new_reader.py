"""The reader that docs/architecture.md shows is all that a new kind of source needs."""

import io
import re
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

import policyserve
from policyserve.checkpoints import sources
from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.plan import GraphSource, ModulePlan
from policyserve.envs import EnvSpec
from policyserve.policy.distributions import Categorical
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.graph.builder import Graph
from policyserve.policy.networks.network import LOGITS
from policyserve.policy.networks.onnx_network import Graphs

NAMES = AgentMap, Box, Categorical, Checkpoint, Discrete, EnvSpec, Graph, Graphs, GraphSource


def test_it_is_inspected_exported_and_scored(tmp_path, monkeypatch, checked_jobs):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    scope = {it.__name__: it for it in (*NAMES, ModulePlan, fingerprint, io)}
    scope |= {"np": np, "LOGITS": LOGITS}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], scope)
    reader = scope["find_linear"], scope["read_linear"]
    monkeypatch.setattr(sources, "_READERS", [*sources._READERS, reader])
    (source := tmp_path / "linear").mkdir()
    np.save(source / "linear.npy", np.float32([[0, 0.1], [0, 0.5], [0, 5], [0, 1]]))

    assert policyserve.inspect(source)["format"] == "linear"
    bundle = policyserve.export(source, out=tmp_path / "bundle")
    assert policyserve.load(bundle).version == policyserve.load(source).version
    (result,) = policyserve.evaluate(source, episodes=2)["results"]
    assert (result["returns"], result["checked"]) == ([500, 500], None)
