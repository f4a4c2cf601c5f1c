"""Samples of the stored formats after version 1. They must open for ever, so never remake them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import policyserve
from policyserve.checkpoints.sources import open_checkpoint

TESTS = Path(__file__).parents[1]
TOKEN = "1.dc5f58b2ee51dafe.AQAAAAAAAABmZoY/Rt4dQOLgcec="


def test_a_guarded_bundle_its_proof_and_its_token():
    bundle = TESTS / "bundles" / "format-2" / "guarded"
    assert policyserve.verify(bundle).disagreement is None
    policy, still = policyserve.load(bundle), [0.0, 0.0, 0.0]
    assert policy.act(still, state=None).action == pytest.approx([1.05, 2.46669], abs=1e-4)
    assert policy.act(still, state=TOKEN).action == pytest.approx([1.1, 2.46669], abs=1e-4)


def test_a_bundle_with_arrays_and_a_secret_in_its_env_config():
    bundle = TESTS / "bundles" / "format-3" / "configured"
    assert policyserve.verify(bundle).disagreement is None
    expected = {"gains": np.float32([1, np.inf]), "size": (2, 3), "token": "[secret]"}
    assert repr(open_checkpoint(bundle).env.config) == repr(expected)


@pytest.mark.parametrize("version", [2, 3])
def test_a_job_with_a_rule_scenarios_and_a_measure_resumes(tmp_path, monkeypatch, version):
    inventory = TESTS.parent / "examples" / "inventory"
    monkeypatch.syspath_prepend(inventory)
    out = shutil.copytree(TESTS / "jobs" / f"stored_job_v{version}", tmp_path / "stored")
    (out / "episodes" / "00003.parquet").unlink()
    kept = (out / "episodes" / "00000.parquet").stat().st_mtime_ns

    def results(folder):
        return policyserve.evaluate(
            {"ppo": inventory / "policy", "rule": "inventory:top_up"},
            episodes=2,
            scenarios={"usual": {}, "rush": {"demand": 10}},
            info=["cost"],
            out=folder,
        )["results"]

    resumed, fresh = results(out), results(tmp_path / "fresh")
    assert [(it["returns"], it["info"]) for it in resumed] == [
        (it["returns"], it["info"]) for it in fresh
    ]
    assert resumed[0]["returns"] == pytest.approx([150.7, 152.4])
    assert (out / "episodes" / "00000.parquet").stat().st_mtime_ns == kept
