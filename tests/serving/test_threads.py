import numpy as np
import pytest

import policyserve
from policyserve.serving import hosting


@pytest.mark.parametrize(
    ("row_s", "reserved", "variable", "expected"),
    [(5e-3, 3, "", 3), (5e-3, 1, "", 1), (5e-3, 0.01, "", 4), (1e-4, 3, "", 1), (5e-3, 3, "2", 2)],
)
def test_only_a_heavy_network_gets_more_threads(monkeypatch, row_s, reserved, variable, expected):
    monkeypatch.setenv("POLICYSERVE_THREADS", variable)
    monkeypatch.setattr(hosting, "_row_s", lambda function: row_s)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    policy = policyserve.load("demo")
    observations = np.random.default_rng(0).normal(size=(512, 4))
    before = policy.act_batch(observations, include=["probabilities", "value"])

    hosting.spread_over_cores(policy._function, reserved)

    after = policy.act_batch(observations, include=["probabilities", "value"])
    assert policy._function.network.threads == expected
    assert np.array_equal(before.actions, after.actions)
    assert np.allclose(before.value, after.value)


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("POLICYSERVE_THREADS", "many")
    with pytest.raises(policyserve.InputError, match="POLICYSERVE_THREADS"):
        policyserve.load("demo")
