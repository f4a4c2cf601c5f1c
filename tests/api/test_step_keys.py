"""`episode_id` and `step`, which name a decision and seed its draw."""

import numpy as np
import pytest

from api.toy_policies import linear
from policyserve import Client, InputError, Policy

EVEN = [0.0] * 4  # either action is as likely as the other
STEPS = range(40)


def draws(policy, episode_id="e", **options):
    return [
        policy.act(EVEN, explore=True, episode_id=episode_id, step=step, **options).action
        for step in STEPS
    ]


def test_every_protocol_repeats_the_draws_of_a_local_policy(url, http):
    expected = draws(Policy(linear()))
    with Client(url) as client:
        assert draws(client.policy("plain")) == expected
        assert draws(client.policy("plain", stream=True)) == expected
        batch = client.policy("plain").act_batch(
            [EVEN] * 40, explore=True, episode_ids=["e"] * 40, steps=np.arange(40)
        )
    assert batch.actions.tolist() == expected
    inputs = [
        {"name": "observation", "datatype": "FP32", "shape": [40, 4], "data": EVEN * 40},
        {"name": "episode_id", "datatype": "BYTES", "shape": [40], "data": ["e"] * 40},
        {"name": "step", "datatype": "INT64", "shape": [40], "data": list(STEPS)},
    ]
    body = {"inputs": inputs, "parameters": {"explore": True}}
    assert http.post("/v2/models/plain/infer", json=body).json()["outputs"][0]["data"] == expected


def test_steps_episodes_and_agents_each_have_their_own_draw():
    policy = Policy(linear())
    found = [draws(policy), draws(policy, "f"), draws(policy, agent_id=1)]
    assert len({tuple(actions) for actions in found}) == 3
    assert all(5 < sum(actions) < 35 for actions in found)
    assert len({policy.act(EVEN, explore=True, episode_id="e").action for _ in STEPS}) == 2
    assert len(set(draws(policy, seed=7))) == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [("episode_id", bad) for bad in ("", "x" * 257, 7, ["e"], "\ud800")]
    + [("step", bad) for bad in (-1, 1.5, True, "3", 2**63, float("nan"))],
)
def test_a_bad_key_is_refused_by_name(field, value):
    policy = Policy(linear())
    with pytest.raises(InputError, match=f"^{field}: expected"):
        policy.act(EVEN, **{field: value})
    with pytest.raises(InputError, match=rf"^{field}s\[1\]: expected"):
        policy.act_batch([EVEN] * 2, **{f"{field}s": [None, value]})
