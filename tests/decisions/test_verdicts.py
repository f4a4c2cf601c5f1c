"""Seeded simulations of someone who looks at a canary again and again, and logs that mislead."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import ttest_ind

from api.toy_policies import linear
from decisions.toy_logs import command, replicas
from policyserve import log_compare
from policyserve.decisions.comparing import timeline
from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.comparing.evidence import FEWEST_EPISODES
from policyserve.decisions.comparing.timeline import PLAY
from policyserve.decisions.comparing.verdicts import Comparison
from policyserve.decisions.reading import partition

simulation = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "loadtests/verdicts.py"))

RETURNS = {
    "normal": lambda rng, size: rng.normal(100, 20, size),
    "heavy tail": lambda rng, size: rng.lognormal(0, 1.5, size),
    "rare disaster": lambda rng, size: np.where(rng.random(size) < 0.02, 0.0, 500.0),
    "win or lose": lambda rng, size: rng.integers(2, size=size).astype(float),
}


def judge(is_new, returns, **columns):
    """Unless `columns` says otherwise, each is whole and ends before the next begins."""
    plays, order = np.zeros(len(returns), PLAY), np.arange(len(returns))
    columns = {"start": order, "episode": order, "length": 1, "whole": True} | columns
    for name, values in ({"total": returns, "end": columns["start"]} | columns).items():
        plays[name] = values
    comparison = Comparison("new", "old", Criteria())
    comparison.add(plays, np.asarray(is_new, bool))
    return comparison.verdict(0.95)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", simulation.WORLDS)
def test_no_drift_or_change_of_share_misleads(name, version):
    assert simulation.share_wrong(simulation.WORLDS[name], 20, version, looks=2) <= 0.05


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("agents", "batch"), [(1, 1), (10, 1), (1, 20)])
def test_a_log_gives_what_the_simulation_assumes(agents, batch, version):
    """So an episode with ten agents counts once."""
    world = simulation.World((0, 0.1, 0.5), simulation.daily, 9, agents, a_day=300, batch=batch)
    stored, direct = (
        compare(world, world.play(0), version)
        for compare in (simulation.by_files, simulation.in_memory)
    )
    assert stored["episodes"] == direct["episodes"] > 100
    assert stored["confidence_interval"] == pytest.approx(direct["confidence_interval"], abs=0.5)
    assert stored["chosen_by_alias"] == (version == 2)


def test_a_log_too_large_for_memory_gives_the_same_verdict(monkeypatch):
    world = simulation.World((0.1, 0.5), simulation.second_day(10), gain=5)
    at_once = simulation.by_files(world, world.play(0), 2)
    monkeypatch.setattr(partition, "PART_BYTES", 100_000)
    monkeypatch.setattr(timeline, "STRETCH", 2**11)
    in_pieces = simulation.by_files(world, world.play(0), 2)
    assert at_once["verdict"] == in_pieces["verdict"] == "pass"
    assert in_pieces["episodes"] == pytest.approx(at_once["episodes"], rel=0.01)


def test_the_timeline_gives_each_play_once_and_in_order(monkeypatch):
    monkeypatch.setattr(timeline, "STRETCH", 4096)
    plays = np.zeros(30_000, PLAY)
    plays["start"] = np.random.default_rng(0).integers(9000, size=len(plays))
    plays["episode"] = np.arange(len(plays))
    line = timeline.Timeline()
    for part in np.split(plays, [0, 1, 700, 20_000]):
        line.add(part)
    stretches = list(line.stretches())
    line.close()
    assert sorted(np.concatenate(stretches)["episode"]) == plays["episode"].tolist()
    assert max(map(len, stretches)) < 4200
    assert all(np.diff([edge(it["start"]) for it in stretches for edge in (min, max)]) > 0)


@pytest.mark.parametrize("share", [0.5, 0.1])
@pytest.mark.parametrize("kind", RETURNS)
@pytest.mark.parametrize(
    ("runs", "looks"), [(20, 5), pytest.param(200, 40, marks=pytest.mark.slow)]
)
def test_equal_policies_are_told_apart_in_at_most_one_run_of_twenty(kind, share, runs, looks):
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(runs):
        is_new, returns = rng.random(3000) < share, RETURNS[kind](rng, 3000)
        found = (judge(is_new[:n], returns[:n]) for n in np.geomspace(20, 3000, looks, dtype=int))
        wrong += any(it["verdict"] != "inconclusive" for it in found)
    print(kind, share, wrong / runs)
    assert wrong <= 0.05 * runs


def test_an_ordinary_t_test_would_not_survive_those_looks():
    first, second = np.random.default_rng(0).normal(size=(2, 200, 1500))
    counts = np.geomspace(10, 1500, 40, dtype=int)
    looks = [ttest_ind(first[:, :n], second[:, :n], axis=1).pvalue < 0.05 for n in counts]
    assert np.any(looks, axis=0).mean() > 0.25


@pytest.mark.parametrize(("share", "pooled_needs"), [(0.5, 83), (0.1, 281)])
def test_a_steady_canary_needs_little_more_than_if_nothing_could_drift(share, pooled_needs):
    """`pooled_needs` is what the release that pooled all episodes took, over 100 such runs."""
    assert simulation.episodes_needed(share, 20, 30, 1) <= 1.3 * pooled_needs


@pytest.mark.parametrize("others", [1, 10])
def test_the_fewest_episodes_settle_a_plain_case(others):
    is_new = np.arange(FEWEST_EPISODES * (others + 1)) % (others + 1) == 0
    returns = np.where(is_new, 500.0, 10 + np.arange(len(is_new)) % 30)
    low, high = judge(is_new, returns)["confidence_interval"]
    assert 0 < low < 500 - returns[~is_new].mean() < high
    assert "needs 10 whole episodes of new" in judge(is_new[1:], returns[1:])["reason"]


@pytest.mark.parametrize("turns", [2, 40])
def test_policies_that_take_turns_are_not_compared(turns):
    is_new = np.arange(turns).repeat(50) % 2
    found = judge(is_new, 100.0 + 50 * is_new)
    assert (found["verdict"], found["difference"]) == ("inconclusive", None)
    assert "has not played at the same time" in found["reason"]


def test_two_batches_settle_it_only_if_they_ran_side_by_side():
    is_new = np.repeat([0, 1], 200)
    returns = np.random.default_rng(0).normal(100 + 20 * is_new, 20)
    assert "counts as one" in judge(is_new, returns, start=is_new)["reason"]
    assert judge(is_new, returns, start=is_new, end=5)["verdict"] == "pass"
    assert judge(is_new, returns, start=is_new, probability=0.5)["verdict"] == "pass"


def test_two_policies_in_one_game_are_one_piece_of_evidence():
    """What one wins the other loses, so the difference varies twice as much."""
    is_new, game = np.arange(2000) % 2, np.arange(2000) // 2
    returns = np.random.default_rng(0).normal(size=1000)[game] * (2 * is_new - 1)
    apart, together = (
        np.ptp(judge(is_new, returns, **columns)["confidence_interval"])
        for columns in ({}, {"start": game, "episode": game})
    )
    assert together / apart == pytest.approx(2**0.5, rel=0.1)


def test_only_what_an_alias_shared_out_counts_once_there_is_some():
    """A test rig that calls the candidate by its ID earns far more than the plant does."""
    rng = np.random.default_rng(0)
    by_id, is_new = rng.random((2, 4000)) < 0.5
    returns = rng.normal(100 + np.where(by_id, 50, -10) * is_new, 20)
    assert judge(is_new, returns, probability=0.5 * ~by_id)["verdict"] == "fail"


def test_strata_are_never_compared_with_each_other():
    rng = np.random.default_rng(0)
    stratum = rng.integers(2, size=2000)
    is_new = rng.random(2000) < np.where(stratum, 0.9, 0.1)
    found = judge(is_new, rng.normal(1000 * stratum - 10 * is_new, 20), stratum=stratum)
    assert found["difference"] == pytest.approx(-10, abs=4)
    assert found["verdict"] == "fail"


def test_episodes_that_lost_a_reward_widen_the_interval():
    is_new, returns = np.arange(2400) % 2, np.arange(2400) // 2 % 12 * 1.0
    whole = ~(is_new & (np.arange(2400) // 24 % 10 == 0)).astype(bool)
    sound, lossy = (judge(is_new, returns, whole=it) for it in (True, whole))
    widening = np.subtract(lossy["confidence_interval"], sound["confidence_interval"])
    assert widening == pytest.approx([-0.55, 0.55], abs=0.05)


def test_episodes_that_never_reached_the_log_count_against_their_policy():
    """The alias gave the canary half, and it answered none of the hard ones."""
    rng = np.random.default_rng(0)
    is_new, returns = rng.random(4000) < 0.5, rng.normal(100, 20, 4000)
    logged = ~is_new | (returns > 90)
    found = judge(is_new[logged], returns[logged], probability=0.5)
    assert found["difference"] > 8
    assert found["verdict"] == "inconclusive"
    assert "of new's share that is missing from the log" in found["reason"]


def test_a_worse_canary_seldom_passes_by_a_small_shortfall():
    """It earns 2% less, and an eighth of its episodes, the worst, never reach the log."""
    verdicts = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        is_new, returns = rng.random(4000) < 0.5, rng.normal(100, 20, 4000)
        returns -= 2 * is_new
        logged = ~is_new | (returns > 75)
        verdicts.append(judge(is_new[logged], returns[logged], probability=0.5))
    assert [it["verdict"] for it in verdicts].count("pass") <= 2
    assert sum("missing from the log" in it["reason"] for it in verdicts) >= 36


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
    [verdict] = log_compare(tmp_path, "old")["verdicts"]
    assert (verdict["difference"], verdict["verdict"]) == (pytest.approx(-3), "inconclusive")
    assert "favours short ones" in verdict["reason"]


@pytest.mark.parametrize("loss", ["changed_policy", "missing_step"])
def test_a_canary_does_not_pass_by_losing_its_bad_episodes(tmp_path, loss):
    with replicas(tmp_path, old=linear(), new=linear(1)) as (old, new):
        for number in range(120):
            reward, name = float(number % 2), f"new-{number}"
            old.play(f"old-{number}", [0, reward], split="live:new=0.5,old=0.5")
            if reward:
                new.play(name, [0, reward], split="live:new=0.5,old=0.5")
                continue
            if loss == "changed_policy":
                new.act(name, 0, split="live:new=0.5,old=0.5")
                old.act(name, 1)
            new.reward(name, 0, 0)
            new.reward(name, 1, reward, end=True)
    found = log_compare(tmp_path, "old")
    assert [it["left_out"][loss] for it in found["results"]] == [0, 60]
    assert found["verdicts"][0]["verdict"] == "inconclusive"
    assert "not with 60 of new that are not whole" in found["verdicts"][0]["reason"]


def test_the_command_is_a_gate_when_it_is_given_a_margin(tmp_path, capsys):
    with replicas(tmp_path, base=linear(), bad=linear(1), good=linear(2), like=linear(3)) as four:
        for number in range(40):
            for replica, mean in zip(four, (100, 50, 150, 100), strict=True):
                replica.play(f"{id(replica)}-{number}", [mean + number % 5])
        four[2].act("abandoned", 0)
    found, _ = command(capsys, "compare", tmp_path, "--baseline", "base", "--json")
    assert [(v["policy"], v["verdict"]) for v in found["verdicts"]] == [
        ("bad", "fail"),
        ("good", "pass"),
        ("like", "inconclusive"),
    ]
    gate = "compare", tmp_path, "--baseline", "base", "--max-regression"
    text, why = command(capsys, *gate, 10, status=1)
    assert "left out of good: 1 without an end" in text
    assert why.startswith("The gate fails for bad (fail). It earns less than base by more than 10")
    assert command(capsys, *gate, 70)[1] == ""


def test_a_gate_with_no_candidate_says_so(tmp_path, capsys):
    with replicas(tmp_path, base=linear()) as (base,):
        base.play("e", [1])
    gate = "compare", tmp_path, "--baseline", "base", "--max-regression", 0, "--json"
    assert "no episodes of another policy" in command(capsys, *gate, status=1)[1]
