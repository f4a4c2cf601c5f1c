"""Compare a policy with what RLlib did, as tests/fixtures/make_fixtures.py recorded it."""

import json
import tarfile
from pathlib import Path

import numpy as np

import policyserve
from policyserve import nests

ENV = "fixtures.recording_envs:Recorder"
ARCHIVES = Path(__file__).parents[1] / "fixtures"


def case_names():
    names = []
    for file in ARCHIVES.glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            names += [n.rpartition("/")[0] for n in archive.getnames() if "expected.json" in n]
    return sorted(names)


def env_for(case):
    """Ray 1 stored no spaces, so its cases get the env."""
    return ENV if case.parent.name.startswith("1.") and "two_agents" not in case.name else None


def load_case(case, module="default_policy", **options):
    options = {"env": env_for(case)} | options
    return policyserve.load(case / "checkpoint", module_id=module, **options)


def load_quickly(case, module):
    """Capturing an RLModule as ONNX takes seconds, so only the exported ones go through that."""
    return load_case(case, module, runtime="auto" if case.name.startswith("old") else "torch")


def replay(case, load=load_case, fields=("value", "q_values")):
    """Returns the names of the fields that were compared."""
    compared, policies = set(), {}
    for episode in json.loads((case / "expected.json").read_text())["episodes"]:
        module, state = episode["module"], None
        policy = policies[module] = policies.get(module) or load(case, module)
        for t, recorded in enumerate(episode["steps"]):
            extras = [name for name in fields if name in recorded]
            step = policy.act(
                recorded["obs"], state=state, prev_reward=recorded["prev_reward"], include=extras
            )
            for field in ("action", *extras):
                ours, theirs = (
                    nests.leaves(nests.to_plain(x)) for x in (getattr(step, field), recorded[field])
                )
                np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=f"{field} at step {t}")
                compared.add(field)
            state = step.state
    return compared


def remove(case, *patterns):
    for pattern in patterns:
        for file in case.rglob(pattern):
            file.unlink()


def logged_config(case):
    return json.loads((case / "checkpoint/result.json").read_text().splitlines()[0])["config"]
