"""Limits on measures, and how often their verdicts are wrong."""

import json

import numpy as np
import pytest
from scipy.stats import binomtest

import policyserve
from jobs import toy_rules
from policyserve.errors import InputError
from policyserve.jobs.limits import Limit, read_limits
from policyserve.jobs.report.gate import judge_values
from policyserve.jobs.report.limit_verdicts import Sample

RULES = "jobs.toy_rules"
TRIALS = 500

# Each has a mean of 0.1.
VALUES = {
    "one in ten": lambda rng, n: 1.0 * (rng.random(n) < 0.1),
    "Poisson": lambda rng, n: 1.0 * rng.poisson(0.1, n),
    "bursts": lambda rng, n: 1.0 * (rng.random(n) < 0.05) * rng.geometric(0.5, n),
    "rare amounts": lambda rng, n: (rng.random(n) < 0.1) * rng.exponential(1, n),
    "lognormal": lambda rng, n: rng.lognormal(np.log(0.1) - 0.5, 1, n),
    "normal": lambda rng, n: rng.normal(0.1, 1, n),
}


def word(text, values):
    return judge_values(*read_limits(text), np.asarray(values, float))[0]["verdict"]


@pytest.mark.parametrize("episodes", [20, 100, 1000])
@pytest.mark.parametrize("kind", VALUES)
def test_a_mean_on_the_limit_seldom_passes_or_fails(kind, episodes):
    rng = np.random.default_rng(0)
    ends = np.array([Sample.of(VALUES[kind](rng, episodes)).interval(1.96) for _ in range(TRIALS)])
    fails, passes = np.mean(ends[:, 0] > 0.1), np.mean(ends[:, 1] <= 0.1)
    print(f"{kind}, {episodes} episodes: {passes:.1%} pass, {fails:.1%} fail")
    assert max(passes, fails) <= 0.05


@pytest.mark.parametrize(("events", "episodes"), [(0, 30), (4, 100), (50, 200)])
def test_events_get_the_exact_binomial_interval_or_a_little_more(events, episodes):
    exact = binomtest(events, episodes).proportion_ci()
    low, high = Sample.of(1.0 * (np.arange(episodes) < events)).interval(1.959964)
    assert low == pytest.approx(exact.low)
    assert exact.high - 1e-6 <= high <= 1.3 * exact.high


@pytest.mark.parametrize(
    ("limit", "values", "expected"),
    [
        ("v<=0.1", [0] * 36, "inconclusive"),
        ("v<=0.1", [0] * 37, "pass"),
        ("v<=0.1", [43] * 5, "fail"),
        ("v<=0.1", [43], "inconclusive"),
        ("v<=0.1", [np.nan] * 50, "inconclusive"),
        ("v<=0", [0] * 1000, "inconclusive"),
        ("v<=0", [0] * 999 + [1], "fail"),
        ("v<=0.1", [0.1] * 30, "pass"),
        ("v<=100", [1.5] * 9, "inconclusive"),
        ("v>=0.9", [1] * 20, "inconclusive"),
        ("v>=0.9", [1] * 50, "pass"),
        ("v>=-5", [-9.5, -10.5] * 10, "fail"),
    ],
)
def test_plain_cases(limit, values, expected):
    assert word(limit, values) == expected


def test_a_sample_may_come_in_pieces():
    values, pieces = np.random.default_rng(0).lognormal(size=99), Sample()
    for piece in np.split(values, [0, 1, 40]):
        pieces.add(piece)
    assert pieces.interval(2) == pytest.approx(Sample.of(values).interval(2))


def test_limits_are_read_as_typed():
    found = read_limits([" a.b:max <= 1e-3 ", "état de charge>=-5", "a.b:max<=.001"])
    assert found == (Limit("a.b:max", True, 0.001), Limit("état de charge", False, -5))


@pytest.mark.parametrize(
    "given", ["v", "v<1", "v=1", "<=1", "v<=", "v<=nan", "v<=1e999", "0<=v<=1", "v\x1b<=1", [1], 5]
)
def test_a_bad_limit_is_refused_with_an_example(given):
    with pytest.raises(InputError, match=r"such as 'violations<=0\.1'"):
        read_limits(given)


@pytest.fixture
def gate(command, tmp_path):
    def call(*arguments):
        sources = [f"new={RULES}:press", f"old={RULES}:idle", "--env", f"{RULES}:Shop"]
        return command("evaluate", *sources, "--episodes", 20, "--out", tmp_path, *arguments)

    return call


@pytest.mark.parametrize(
    ("limit", "expected", "headline"),
    [
        ("pressed:mean<=0.1", "fail", "Fail: new. It breaks pressed:mean<=0.1: the mean is 1.00"),
        ("pressed:mean<=1.1", "inconclusive", "Inconclusive: new. pressed:mean<=1.1 is unsettled"),
        ("pressed:mean<=2", "pass", "Pass: new is not below old"),
    ],
)
def test_a_limit_decides_although_the_return_passes(gate, tmp_path, limit, expected, headline):
    status, out, _ = gate("--baseline", "old", "--limit", limit)
    [verdict] = json.loads((tmp_path / "summary.json").read_text())["verdicts"]
    assert verdict["confidence_interval"][0] > 0
    assert (verdict["verdict"], status) == (expected, int(expected != "pass"))
    assert bool(verdict["episodes_needed"]) == (expected == "inconclusive")
    assert out.splitlines()[-1].startswith(headline)
    assert limit.replace("<", "&lt;") in (tmp_path / "report.html").read_text()


def test_without_a_baseline_every_source_is_judged(gate):
    status, out, err = gate("--info", "pressed:mean", "--limit", "pressed<=0.5", "--json")
    found = [(v["policy"], v["verdict"], v["difference"]) for v in json.loads(out)["verdicts"]]
    assert (status, found) == (1, [("new", "fail", None), ("old", "pass", None)])
    assert "Fail: new." in err
    status, out, _ = gate("--info", "pressed:mean", "--limit", "pressed<=2")
    assert (status, out.splitlines()[-1]) == (0, "Pass: new and old keep pressed<=2.")


def test_a_measure_that_never_appears_is_named():
    with pytest.raises(policyserve.PolicyServeError, match=r"cots never appears.*'cost'"):
        policyserve.evaluate(toy_rules.idle, env=toy_rules.Shop, episodes=2, limits=["cots<=1"])
