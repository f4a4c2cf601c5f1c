"""A seeded simulation of someone who looks at a canary again and again."""

import numpy as np
import pytest
from scipy.stats import ttest_ind

from api.toy_policies import linear
from decisions.toy_logs import command, replicas
from policyserve import log_compare
from policyserve.decisions.verdicts import FEWEST_EPISODES, Returns, difference_interval

RUNS = 200
LOOKS = np.unique(np.geomspace(20, 5000, 60).astype(int))

RETURNS = {
    "normal": lambda rng, size: rng.normal(100, 20, size),
    "heavy tail": lambda rng, size: rng.lognormal(0, 1.5, size),
    "rare disaster": lambda rng, size: np.where(rng.random(size) < 0.02, 0.0, 500.0),
    "win or lose": lambda rng, size: rng.integers(2, size=size).astype(float),
}


def ever_apart(rng, draw, share, gain=0.0):
    """Whether any look gives an interval that leaves out 0."""
    returns, canary = draw(rng, LOOKS[-1]), rng.random(LOOKS[-1]) < share
    returns += gain * canary
    sides = {True: Returns(), False: Returns()}
    for start, stop in zip([0, *LOOKS], LOOKS, strict=False):
        for is_canary, side in sides.items():
            new = returns[start:stop][canary[start:stop] == is_canary]
            side.add(new, np.ones(len(new), int))
        interval = difference_interval(sides[True], sides[False], 0.95)
        if interval and not interval[0] <= 0 <= interval[1]:
            return True
    return False


@pytest.mark.parametrize("share", [0.5, 0.1])
@pytest.mark.parametrize("kind", RETURNS)
def test_equal_policies_are_told_apart_in_at_most_one_run_of_twenty(kind, share):
    rng = np.random.default_rng(0)
    wrong = sum(ever_apart(rng, RETURNS[kind], share) for _ in range(RUNS))
    print(kind, share, wrong / RUNS)
    assert wrong <= 0.05 * RUNS


def test_an_ordinary_t_test_would_not_survive_those_looks():
    first, second = np.random.default_rng(0).normal(size=(2, RUNS, LOOKS[-1] // 2))
    looks = [ttest_ind(first[:, :n], second[:, :n], axis=1).pvalue < 0.05 for n in LOOKS // 2]
    print(np.any(looks, axis=0).mean())
    assert np.any(looks, axis=0).mean() > 0.25


def test_a_real_gain_is_found():
    rng = np.random.default_rng(0)
    assert sum(ever_apart(rng, RETURNS["normal"], 0.5, gain=4) for _ in range(50)) >= 48


@pytest.mark.parametrize("others", [FEWEST_EPISODES, 100])
def test_the_fewest_episodes_settle_a_plain_case(others):
    good, bad = Returns(), Returns()
    good.add(np.full(FEWEST_EPISODES, 500.0), np.full(FEWEST_EPISODES, 500))
    bad.add(10.0 + np.arange(others) % 30, np.full(others, 20))
    low, high = difference_interval(good, bad, 0.95)
    assert 0 < low < 500 - bad.mean < high


@pytest.mark.parametrize("paid_at_the_end", [False, True])
def test_long_episodes_that_are_still_running_do_not_fail_their_policy(tmp_path, paid_at_the_end):
    """The canary dies at once in a third of its episodes, and else outlives the baseline."""
    with replicas(tmp_path, old=linear(), new=linear(1)) as (old, new):
        for number in range(90):
            old.play(f"old-{number}", [1.0] * 4)
            if number % 3 == 0:
                new.play(f"new-{number}", [1.0])
                continue
            for step in range(6):
                new.act(f"new-{number}", step)
                new.reward(f"new-{number}", step, 0.0 if paid_at_the_end else 1.0)
    comparison = log_compare(tmp_path, "old")
    assert comparison["verdicts"][0]["difference"] == -3
    assert comparison["verdicts"][0]["verdict"] == "inconclusive"


def test_episodes_that_lost_a_reward_widen_the_interval():
    def interval(lost):
        first, second = Returns(), Returns()
        first.add(np.arange(900.0) % 10, np.full(900, 5))
        second.add(np.arange(900.0) % 10, np.full(900, 5))
        first.add_unknown(np.full(lost, 3.0), np.full(lost, 5))
        return np.array(difference_interval(first, second, 0.95))

    assert interval(100) - interval(0) == pytest.approx([-0.45, 0.45])


def test_the_command_is_a_gate_when_it_is_given_a_margin(tmp_path, capsys):
    with replicas(tmp_path, base=linear(), bad=linear(1), good=linear(2), like=linear(3)) as four:
        for replica, mean in zip(four, (100, 50, 150, 100), strict=True):
            for number in range(40):
                replica.play(f"{id(replica)}-{number}", [mean + number % 5])
        four[2].act("abandoned", 0)
    found, _ = command(capsys, "compare", tmp_path, "--baseline", "base", "--json")
    assert [(v["policy"], v["verdict"]) for v in found["verdicts"]] == [
        ("bad", "fail"),
        ("good", "pass"),
        ("like", "inconclusive"),
    ]
    gate = "compare", tmp_path, "--baseline", "base", "--max-regression"
    text, _ = command(capsys, *gate, 10, status=1)
    assert "left out of good: 1 without an end" in text
    command(capsys, *gate, 70)
