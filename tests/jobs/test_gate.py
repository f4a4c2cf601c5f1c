"""Verdicts, and how often they are wrong."""

import json
import re

import numpy as np
import pytest

import policyserve
from jobs import toy_rules
from policyserve.jobs.report.gate import judge

RULES = "jobs.toy_rules"
TRIALS = 1000
MARGIN = 1.0

# A candidate's return less the baseline's, around a mean of 0.
GAPS = {
    "normal": lambda rng, n: rng.normal(0, 3, n),
    "heavy tails": lambda rng, n: rng.standard_t(3, n) * 2,
    "skewed to losses": lambda rng, n: 3 - rng.exponential(3, n),
    "skewed to gains": lambda rng, n: rng.exponential(3, n) - 3,
    "a crash in five": lambda rng, n: rng.normal(4, 1, n) - 20 * (rng.random(n) < 0.2),
}


def share_of(word, gaps, shift, episodes, paired=True, trials=TRIALS):
    rng, count = np.random.default_rng(0), 0
    for _ in range(trials):
        baseline, luck = rng.normal(100, 10 if paired else 1, (2, episodes))
        candidate = (baseline if paired else luck) + gaps(rng, episodes) + shift
        count += judge(candidate, baseline, MARGIN, paired=paired).word == word
    return count / trials


@pytest.mark.parametrize("episodes", [20, 100])
@pytest.mark.parametrize("kind", GAPS)
def test_a_candidate_just_worse_than_the_margin_seldom_passes(kind, episodes):
    share = share_of("pass", GAPS[kind], -MARGIN - 1e-6, episodes)
    print(f"{kind}, {episodes} episodes: {share:.1%}")
    assert share <= 0.05


def test_it_seldom_passes_unpaired_or_on_wins_and_losses():
    assert share_of("pass", GAPS["skewed to losses"], -MARGIN - 1e-6, 100, paired=False) <= 0.05
    rng = np.random.default_rng(0)
    games = (rng.random((TRIALS, 2, 20)) < [[0.85], [0.9]]) * 1.0
    words = [judge(*game, 0.0499, paired=True).word for game in games]
    assert words.count("pass") <= 0.05 * TRIALS


def test_clear_cases_are_settled():
    assert share_of("pass", GAPS["normal"], 0.5, 100, trials=200) > 0.95
    assert share_of("fail", GAPS["normal"], -2.5, 100, trials=200) > 0.95


def test_the_episodes_that_it_asks_for_usually_settle_it():
    rng = np.random.default_rng(0)
    first = [judge(rng.normal(0, 3, 20), np.zeros(20), MARGIN, paired=True) for _ in range(200)]
    asked = int(np.median([it.episodes_needed for it in first if it.word == "inconclusive"]))
    assert 20 < asked < 300
    assert share_of("pass", GAPS["normal"], 0, asked, trials=200) > 0.8


@pytest.mark.parametrize(("count", "word"), [(1, "inconclusive"), (3, "inconclusive"), (9, "pass")])
def test_a_few_episodes_that_agree_prove_nothing(count, word):
    assert judge(np.ones(count), np.zeros(count), 0, paired=True).word == word


@pytest.fixture
def gate(command, tmp_path):
    def call(*arguments, names=("new", "old")):
        sources = [f"{names[0]}={RULES}:press", f"{names[1]}={RULES}:Alternate"]
        scenarios = ["--scenario", "usual={}", "--scenario", 'dear={"prices":{"press":-1,"fee":0}}']
        common = ["--env", f"{RULES}:Shop", "--episodes", 24, "--out", tmp_path, "--info", "cost"]
        return command("evaluate", *sources, *scenarios, *common, *arguments)

    return call


def test_a_finished_job_is_judged_again_by_each_margin(gate, tmp_path):
    for margin, word, code in [(0, "fail", 1), (3.5, "inconclusive", 1), (9, "pass", 0)]:
        found, out, err = gate("--baseline", "old", "--max-regression", margin, "--json")
        usual, dear = json.loads(out)["verdicts"]
        assert (found, usual["verdict"], dear["verdict"]) == (code, "pass", word)
        assert (dear["policy"], dear["scenario"], dear["baseline"]) == ("new", "dear", "old")
        assert ((dear["episodes_needed"] or 0) > 24) == (word == "inconclusive")
        opening = f"{word.capitalize()}: new "
        assert opening in err
        assert opening in (tmp_path / "report.html").read_text()
        assert json.loads((tmp_path / "summary.json").read_text())["verdicts"] == [usual, dear]


def test_a_rerun_with_the_names_swapped_judges_the_one_that_is_named_now(gate):
    gate()
    verdicts = json.loads(gate("--baseline", "old", "--json", names=("old", "new"))[1])["verdicts"]
    assert [verdict["verdict"] for verdict in verdicts] == ["fail", "pass"]


def test_the_table_and_the_report_conclude(gate, tmp_path):
    out = gate("--baseline", "old")[1]
    assert "dear (worst)" in out
    assert out.splitlines()[-1].startswith("Fail: new is below old in dear")
    page = (tmp_path / "report.html").read_text()
    order = ["Fail: new", "<h2>Mean return", "<h2>Your measures", "<h2>Behaviour", "<h2>Ranking"]
    assert sorted(order, key=page.index) == order
    assert page.count("<path") == 2 * 2 * 2  # an action and a reward, a policy and scenario


def test_running_to_the_time_limit_is_not_flagged(command, tmp_path):
    play = ["evaluate", "random", "--env", "Pendulum-v1", "--episodes", 1]
    assert "truncated" not in command(*play, "--out", tmp_path)[1]
    assert "Truncated" not in (tmp_path / "report.html").read_text()
    assert "truncated" in command(*play, "--max-steps", 5)[1]


def test_a_number_stands_for_one_policy_in_the_whole_report(tmp_path):
    """Names as long as a Tune trial's give way to numbers. The best is last in one scenario."""
    best, other = "a" * 30, "b" * 30
    policyserve.evaluate(
        {other: toy_rules.idle, best: toy_rules.press},
        env=toy_rules.Shop,
        scenarios={
            name: {"prices": {"press": price, "fee": 0}} for name, price in (("x", -1), ("y", 9))
        },
        baseline=other,
        max_regression=0,
        episodes=2,
        out=tmp_path,
    )
    page = (tmp_path / "report.html").read_text()
    ranking = re.findall(r'<td>(\d)<td class="name" title="[^"]*">(#\d)', page)
    assert ranking == [("2", "#2"), ("1", "#1"), ("1", "#1"), ("2", "#2")]
    assert f"#1</b> is {best}" in page
    assert "its difference from #2" in page
