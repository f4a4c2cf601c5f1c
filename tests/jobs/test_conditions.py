"""Scenarios, the user's own measures, opponents and guards."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import policyserve
from jobs.toy_jobs import returns, rows_in, walker
from jobs.toy_rules import Alternate, Duel, Shop, Unlisted, idle, press
from policyserve import InputError, JobError
from policyserve.policy.policy import Policy

RULES = "jobs.toy_rules"
SHOP = {"env": Shop, "env_config": {"length": 4, "prices": {"press": 1.0, "fee": 0.5}}}
SCENARIOS = {"as usual": {}, "dear": {"prices": {"press": -2.0}}}
shop = partial(policyserve.evaluate, {"press": press, "idle": idle}, episodes=24, **SHOP)


def test_each_policy_meets_each_scenario_laid_over_the_config(tmp_path):
    summary = shop(scenarios=SCENARIOS, out=tmp_path)
    found = {(r["policy"], r["scenario"]): r["returns"] for r in summary["results"]}
    apart = shop(env_config={"length": 4, "prices": {"press": -2.0, "fee": 0.5}})
    assert found["press", "dear"] == returns(apart)
    assert found["press", "as usual"] == returns(shop())
    assert [
        (c["scenario"], c["policy"], round(c["difference"])) for c in summary["comparisons"]
    ] == [
        ("as usual", "press", 4),
        ("dear", "idle", 8),
    ]
    assert summary["worst_scenarios"]["press"] == "dear"
    table = pd.read_parquet(tmp_path / "episodes").groupby(["policy", "scenario"])["return"]
    assert table.apply(list).to_dict() == found

    (tmp_path / "episodes" / "00011.parquet").unlink()
    assert shop(scenarios=SCENARIOS, out=tmp_path) == summary
    with pytest.raises(InputError, match="different job, with scenarios"):
        shop(scenarios=SCENARIOS | {"dear": {"prices": {"press": -3.0}}}, out=tmp_path)


def test_a_scenario_may_change_the_time_limit():
    scenarios = {"short": {"max_episode_steps": 5}, "long": {"max_episode_steps": 510}}
    summary = policyserve.evaluate("demo", episodes=1, scenarios=scenarios)
    assert [result["lengths"] for result in summary["results"]] == [[5], [510]]


def test_scenarios_that_the_env_ignores_are_pointed_out():
    assert "keys ['pricez']" in shop(scenarios={"a": {}, "b": {"pricez": 2}})["notes"][0]


def test_a_recording_of_scenarios_reads_as_one_table(tmp_path):
    summary = policyserve.rollout(press, out=tmp_path, episodes=2, scenarios=SCENARIOS, **SHOP)
    steps = pd.read_parquet(summary["dataset"])
    assert steps.scenario.value_counts().to_dict() == {"as usual": 8, "dear": 8}


def test_a_summary_has_no_fields_for_options_that_were_not_given(tmp_path):
    summary = shop(out=tmp_path)
    added = {"scenario", "info", "opponent", "verdicts", "worst_scenarios", "interventions"}
    assert not added & {*summary, *summary["results"][0], *summary["comparisons"][0]}


def test_measures_are_reduced_within_each_episode(tmp_path):
    info = ["cost", "cost:mean", "cost:last", "pressed:max", "deep.level:last"]
    summary = policyserve.evaluate([Alternate, idle], episodes=24, info=info, out=tmp_path, **SHOP)
    means = {name: found["mean"] for name, found in summary["results"][0]["info"].items()}
    assert means == {"cost": 14, "cost:mean": 3.5, "cost:last": 4, "pressed": 1, "deep.level": 4}
    assert summary["comparisons"][0]["info"]["cost"]["difference"] == 4
    assert rows_in(tmp_path / "episodes")[0]["info_cost"] == 14


def test_a_measure_has_students_interval():
    result = shop(info="cost", env_config={})["results"][1]
    costs = [length * (length + 1) / 2 for length in result["lengths"]]
    expected = stats.ttest_1samp(costs, 0).confidence_interval()
    assert result["info"]["cost"]["confidence_interval"] == pytest.approx(expected)


def test_a_rare_key_is_found_and_its_absence_is_zero_only_in_a_sum():
    summary = shop(info=["jackpot", "jackpot:max"])
    total, most = summary["results"][0]["info"].values()
    assert (total["mean"], most["mean"], most["episodes"]) == (20 / 24, 5, 1)
    assert "46 of 48 episodes never gave jackpot:max" in summary["notes"][0]


def test_a_measure_that_goes_bad_late_keeps_the_finished_shards(tmp_path):
    with pytest.raises(JobError, match=r"--info cost: expected a finite number.*seed 20"):
        shop(info="cost", env_config={"nan_at": 20}, out=tmp_path)
    assert len(rows_in(tmp_path / "episodes")) == 2 * 18


@pytest.mark.parametrize("env", [Duel, Unlisted])
def test_a_score_against_an_opponent_is_that_of_ones_own_side(env):
    sources = {"press": press, "idle": idle, "network": Policy(walker())}
    summary = policyserve.evaluate(
        sources, env=env, opponents={"right": Alternate}, episodes=9, info="effort"
    )
    pressing, idling, _ = summary["results"]
    assert (pressing["returns"], idling["returns"]) == ([1] * 9, [-2] * 9)
    assert (pressing["win_rate"], idling["win_rate"], idling["mean_opponent_return"]) == (1, 0, 2)
    assert [result["info"]["effort"]["mean"] for result in (pressing, idling)] == [3, 0]
    with pytest.raises(InputError, match=r"--opponent rihgt: .*\['left', 'right'\]"):
        policyserve.evaluate(press, env=env, opponents={"rihgt": idle})


def test_a_checkpoint_is_an_opponent_whose_steps_are_not_recorded(tmp_path):
    record = partial(policyserve.rollout, press, env=Duel, episodes=2, out=tmp_path)
    record(opponents={"left": "demo"})
    assert [row["agent_id"] for row in rows_in(tmp_path / "steps")] == ["right"] * 6
    with pytest.raises(InputError, match="different job, with opponents"):
        record(opponents={"left": "random"})


def test_cross_play_gives_a_matrix(command, tmp_path):
    play = ["evaluate", f"press={RULES}:press", f"idle={RULES}:idle", f"both={RULES}:Alternate"]
    play += ["--env", f"{RULES}:Duel", "--cross-play", "--episodes", 3, "--out", tmp_path]
    (matrices,) = json.loads(command(*play, "--json")[1])["cross_play"]
    assert matrices["mean_returns"] == [[0, 3, 1], [-3, 0, -2], [-1, 2, 0]]
    assert matrices["win_rates"] == [[0, 1, 1], [0, 0, 0], [0, 1, 0]]
    assert matrices["draw_rates"] == np.eye(3).tolist()
    out = command(*play)[1]
    assert "3.00 (100%)" in out
    assert "press wins 100% of its episodes" in out


def test_interventions_are_counted_for_guarded_policies_alone(command, tmp_path):
    guarded = ["evaluate", "demo", "random", "--guards", '{"high": 0}', "--episodes", 9]
    summary = json.loads(command(*guarded, "--json", "--out", tmp_path / "scores")[1])
    policyserve.rollout("demo", guards={"high": 0}, episodes=9, out=tmp_path / "data")
    share = np.mean([row["actions"] for row in rows_in(tmp_path / "data" / "steps")])
    assert 0 < share < 1
    assert summary["results"][0]["interventions"] == {"bounds": share, "change": 0}
    assert "interventions" not in summary["results"][1]
    assert "No guards limit the actions of random." in summary["notes"]
    assert "guards altered" in command(*guarded)[1]
    assert "<h2>Guards" in (tmp_path / "scores" / "report.html").read_text()


def test_guards_leave_an_opponent_alone():
    play = partial(policyserve.evaluate, "demo", env=Duel, opponents={"right": "demo"}, episodes=1)
    assert {returns(play(guards={"high": 0}))[0], returns(play(guards={"low": 1}))[0]} != {0}


def test_a_strict_guard_names_the_seed_and_the_step():
    with pytest.raises(JobError, match=r"seed \d+, at step \d+"):
        policyserve.evaluate("demo", env=Shop, guards={"strict": True})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scenario", "rush={'a': 1}"], "--scenario rush: expected a JSON object"),
        (["--scenario", "{}"], "expected NAME=JSON"),
        (["--scenario", "a={}", "--scenario", "a={}"], "each NAME once"),
        (["--scenario", "a={}", "--scenario", 'b={"prices": 3}'], "Scenario b: "),
        (["--info", "cots"], "'cost', 'deep.level', 'jackpot', 'name', 'pressed'"),
        (["--info", "name"], "--info name: expected a finite number, received str 'shop'"),
        (["--info", "cost:median"], "sum|mean|last|max"),
        (["--opponent", "left=random"], "has one agent"),
        (["--opponent", "left=absent"], "absent does not exist"),
        (["--cross-play"], "multi-agent env"),
        (["--cross-play", "--opponent", "left=random"], "Leave out --opponent"),
        (["--env", f"{RULES}:Duel", "--opponent=left=demo", "--opponent=right=demo"], "Leave one"),
        (["--baseline", "rule"], "['demo', 'random']"),
        (["--max-regression", 1], "needs --baseline"),
        (["--baseline", "demo", "--max-regression", "nan"], "a number from 0"),
        (["--baseline", "demo", "--max-regression", -1], "a number from 0"),
        (["--episode", 3], "unrecognized"),
    ],
)
def test_bad_input_is_named_before_any_work(command, tmp_path, arguments, message):
    given = ["demo", "random", "--env", f"{RULES}:Shop", "--out", tmp_path, *arguments]
    code, out, err = command("evaluate", *given)
    assert (code, out) == (1 if "Scenario b" in message else 2, "")
    assert message in err
    assert not (tmp_path / "spec.json").exists()
