"""Scores are held to SciPy, and verdicts to how often they are wrong."""

import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from jobs.toy_jobs import returns, run, walker
from policyserve.jobs.report import statistics
from policyserve.jobs.report.layout.charts import Axis
from policyserve.jobs.report.wording import labels, short_names


@pytest.mark.parametrize("count", [2, 3, 4, 7, 100, 1001])
def test_an_interval_and_the_iqm_are_scipys(count):
    rng = np.random.default_rng(count)
    for values in (rng.normal(500, 90, count), rng.integers(3, size=count) * 0.1):
        for confidence in (0.95, 0.9995):
            expected = stats.ttest_1samp(values - values[0], 0).confidence_interval(confidence)
            found = statistics.mean_interval(values, confidence)
            assert found == pytest.approx(np.add(expected, values[0]), rel=1e-12)
        expected = stats.trim_mean(values, 0.25)
        assert statistics.interquartile_mean(values) == pytest.approx(expected, rel=1e-12)


def test_scores_agree_with_scipy(tmp_path):
    summary = run(tmp_path, policies=[walker(0), walker(1)], episodes=30, seed=100)
    result, values = summary["results"][0], np.array(returns(summary))
    assert result["mean_return"] == pytest.approx(values.mean())
    assert result["confidence_interval"] == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert result["interquartile_mean"] == pytest.approx(stats.trim_mean(values, 0.25))
    assert result["percentiles"]["50"] == pytest.approx(np.median(values))
    assert result["truncated_share"] == pytest.approx(np.mean(np.array(result["lengths"]) % 2))
    assert result["worst_seeds"][0] == 100 + values.argmin()
    assert result["best_seeds"][0] == 100 + values.argmax()

    (comparison,) = summary["comparisons"]
    better, worse = sorted((np.array(returns(summary, i)) for i in (0, 1)), key=np.mean)[::-1]
    test = stats.ttest_rel(better, worse)
    assert comparison["confidence_interval"] == pytest.approx(test.confidence_interval())
    assert comparison["significant"] == (test.pvalue < 0.05)
    wins = np.mean(better > worse) + np.mean(better == worse) / 2
    assert comparison["probability_of_improvement"] == pytest.approx(wins)


def test_unpaired_comparisons_agree_with_scipy():
    rng = np.random.default_rng(0)
    first, second = rng.poisson(9, 25) * 1.0, rng.poisson(3, 25) * 2.0
    found = statistics.unpaired_difference(first, second, 0.95)
    welch = stats.ttest_ind(first, second, equal_var=False)
    assert found.interval == pytest.approx(welch.confidence_interval())
    wins = stats.mannwhitneyu(first, second).statistic
    assert found.probability_of_improvement == pytest.approx(wins / 25**2)


@pytest.mark.parametrize("estimate", [statistics.paired_difference, statistics.unpaired_difference])
def test_equal_policies_are_seldom_told_apart_however_many_there_are(estimate):
    rng, confidence, fooled = np.random.default_rng(1), statistics.shared_confidence(10), 0
    for _ in range(300):
        scores = rng.exponential(size=(5, 30))
        pairs = [(scores[i], scores[j]) for i in range(5) for j in range(i)]
        fooled += any(estimate(*pair, confidence).significant for pair in pairs)
    assert fooled / 300 <= 0.06


@pytest.mark.parametrize("estimate", [statistics.paired_difference, statistics.unpaired_difference])
@pytest.mark.parametrize(("count", "real"), [(1, False), (2, False), (20, True)])
def test_a_constant_gap_needs_enough_episodes(estimate, count, real):
    assert estimate(np.ones(count), np.zeros(count), 0.95).significant == real


def test_a_policy_does_not_differ_from_itself(tmp_path):
    (comparison,) = run(tmp_path, policies=[walker(), walker()], explore=True)["comparisons"]
    assert comparison["confidence_interval"] == [0, 0]
    assert (comparison["probability_of_improvement"], comparison["significant"]) == (0.5, False)


def test_one_episode_has_no_interval(tmp_path):
    result = run(tmp_path, episodes=1)["results"][0]
    assert (result["confidence_interval"], result["std_return"]) == (None, None)


@given(st.lists(st.floats(-1e30, 1e30), min_size=1))
def test_an_axis_holds_any_returns(values):
    axis = Axis(values)
    assert all(0 <= axis.at(value) <= 100 for value in values)
    assert 1 <= len(axis.ticks) <= 8
    assert sum(bar["count"] for bar in axis.bars(values)) == len(values)


def test_names_lose_only_what_they_share():
    names = ["runs/a/checkpoint", "runs/b/checkpoint"]
    assert list(short_names(names).values()) == ["a", "b"]
    assert list(short_names(["runs/a", "runs/a/b"]).values()) == ["a", "a/b"]


def _trial(number, settings, checkpoint=1):
    folder = f"PPO_Cart-v1_4b94f_0000{number}_{number}{settings}_2030-01-31_09-00-00"
    return f"{folder}/checkpoint_00000{checkpoint}"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([_trial(0, "_a_b=1,lr=0.1"), _trial(1, "_a_b=1,lr=0.2", 2)], ["lr=0.1", "lr=0.2"]),
        ([_trial(0, ""), _trial(1, "", 2), "rule"], ["trial 0", "trial 1", "rule"]),
        (
            [_trial(0, "_lr=1"), _trial(0, "_lr=1", 2), _trial(1, "_lr=2")],
            ["trial 0, checkpoint 1", "trial 0, checkpoint 2", "trial 1, checkpoint 1"],
        ),
        ([f"battery_dispatch_{it}_trained_in_spring" for it in ("ppo", "sac")], ["ppo", "sac"]),
        (["ppo", *(f"{'x' * 30}_{it}" for it in ("ppo", "sac"))], ["ppo", "#2", "#3"]),
        (["baseline", "x" * 30], ["baseline", "#2"]),
    ],
)
def test_a_long_name_gives_way_to_what_tells_it_apart(names, expected):
    assert [labels(names)[name] for name in names] == expected


def test_the_report_stands_alone_and_escapes_what_it_is_given(tmp_path):
    summary = run(tmp_path, config={"note": "<script>"}, policies=[walker(0), walker(1)], seed=900)
    page, tags, links = (tmp_path / "report.html").read_text(), [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

    Reader().feed(page)
    assert "script" not in tags
    assert tags.count("circle") == 3
    assert all(link.startswith("data:") for link in links)
    for result in summary["results"]:
        assert f"<code>{result['best_seeds'][0]}</code>" in page
        assert f"<code>{result['worst_seeds'][0]}</code>" in page


def test_clips_are_added_to_a_finished_job_and_then_kept(tmp_path):
    pytest.importorskip("pygame")
    for video in (False, True, False):
        summary = run(tmp_path, "CartPole-v1", episodes=4, max_steps=12, video=video)
    page = (tmp_path / "report.html").read_text()
    clips = re.findall(r"data:image/webp;base64,([^\"]+)", page)
    assert f"Best: seed {summary['results'][0]['best_seeds'][0]}," in page
    assert Image.open(io.BytesIO(base64.b64decode(clips[0]))).n_frames > 2


def test_an_env_that_cannot_render_keeps_its_scores(tmp_path):
    assert "does not render" in run(tmp_path, video=True)["notes"][-1]
