"""`log compare` with sites, limits and overrides."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from decisions.synthetic_logs import START, write_episodes
from decisions.test_verdicts import simulation
from decisions.toy_logs import command
from policyserve import log_compare
from policyserve.decisions.comparing import plays
from policyserve.errors import InputError
from policyserve.wire.splits import read_split

HALVES = read_split("live:new=0.5,old=0.5")
DAY, STEPS = 86_400, 4


def fleet(folder, gain, violations=0.0, days=14, sites=20):
    """Each site plays one episode a day. Their means lie 1,000 apart, and their noise is 20."""
    rng = np.random.default_rng(0)
    day, site = np.divmod(np.arange(days * sites), sites)
    is_new = rng.random(len(day)) < 0.5
    returns = rng.normal(1000 * site + gain * is_new, 20)
    counts = rng.poisson(violations * is_new[:, None] / STEPS, (len(day), STEPS))
    for policy, own in (("old", ~is_new), ("new", is_new)):
        write_episodes(
            folder,
            policy,
            returns[own, None].repeat(STEPS, axis=1) / STEPS,
            starts=(day * DAY + site)[own],
            step_s=DAY / STEPS,
            tags={"site": np.char.mod("s%02d", site[own])},
            info={"violations": counts[own]},
            split=HALVES,
        )


def verdict(folder, **criteria):
    [found] = log_compare(folder, "old", **criteria)["verdicts"]
    return found


def test_a_worse_canary_fails_by_site_where_it_was_inconclusive(tmp_path, capsys):
    fleet(tmp_path, gain=-20)
    assert verdict(tmp_path)["verdict"] == "inconclusive"
    found = verdict(tmp_path, by="site")
    assert (found["verdict"], found["difference"]) == ("fail", pytest.approx(-20, abs=6))
    for site, row in enumerate(found["groups"]):
        assert row["tags"] == {"site": f"s{site:02d}"}
        assert row["episodes"] + row["baseline_episodes"] == 14
        assert row["baseline_mean_return"] == pytest.approx(1000 * site, abs=30)
    text, _ = command(capsys, "compare", tmp_path, "--baseline", "old", "--by", "site")
    assert [line[:3] for line in text.splitlines() if line[:2] in ("s0", "s1")][::19] == [
        "s00",
        "s19",
    ]


@pytest.mark.parametrize(("gain", "word"), [(-20, "fail"), (20, "pass")])
def test_episodes_that_are_running_at_every_site_do_not_hold_up_a_verdict(tmp_path, gain, word):
    fleet(tmp_path, gain)
    noon = int((START.timestamp() + 13.5 * DAY) * 1e6)
    for file in tmp_path.rglob("*.parquet"):
        rows = pq.read_table(file)
        pq.write_table(rows.filter(pc.less(rows["time"].cast("int64"), noon)), file)
    found = log_compare(tmp_path, "old", by="site", limits="violations<=0.1")
    assert sum(it["left_out"]["unfinished"] for it in found["results"]) == 20
    assert found["verdicts"][0]["verdict"] == word


def test_a_lost_episode_is_weighed_by_the_returns_of_its_own_site():
    world = replace(simulation.FLEET, gain=10, refuses_below=50)
    episodes = world.play(0)
    episodes["return"][episodes["refused"]] = [
        np.median(episodes["return"][episodes["site"] == it])
        for it in episodes["site"][episodes["refused"]]
    ]
    assert episodes["refused"].sum() > 0
    low, high = simulation.in_memory(world, episodes, 2)["confidence_interval"]
    assert 5 < low < 10 < high < 15


def test_a_site_with_one_policy_has_a_row_and_no_say(tmp_path):
    fleet(tmp_path, gain=-20, sites=10)
    write_episodes(tmp_path, "new", np.full((50, 1), 1e6), tags={"site": "rich"})
    write_episodes(tmp_path, "old", np.zeros((5, 1)), ids="abcde")
    found = verdict(tmp_path, by="site")
    rich, untagged = found["groups"][0], found["groups"][-1]
    assert found["verdict"] == "fail"
    assert (rich["episodes"], rich["baseline_episodes"], rich["difference"]) == (50, 0, None)
    assert (untagged["tags"], untagged["baseline_episodes"]) == ({"site": None}, 5)


def test_sites_that_each_have_one_policy_settle_nothing(tmp_path):
    write_episodes(tmp_path, "new", np.full((50, 1), 9), tags={"site": "a"})
    write_episodes(tmp_path, "old", np.zeros((50, 1)), tags={"site": "b"})
    assert "not played at the same time and site" in verdict(tmp_path, by="site")["reason"]


def test_large_site_effects_need_about_as_few_episodes_as_none():
    alike = simulation.episodes_needed(0.5, 20, 20, 2)
    assert simulation.episodes_needed(0.5, 20, 20, 2, like=simulation.FLEET) <= 1.4 * alike


@pytest.mark.parametrize(("rate", "word"), [(43, "fail"), (0.1, "inconclusive"), (0, "pass")])
def test_a_limit_decides_although_the_return_passes(tmp_path, capsys, rate, word):
    fleet(tmp_path, gain=50, violations=rate)
    gate = "compare", tmp_path, "--baseline", "old", "--by", "site", "--limit", "violations<=0.1"
    found, why = command(capsys, *gate, "--json", status=int(word != "pass"))
    [found] = found["verdicts"]
    assert found["confidence_interval"][0] > 0
    assert found["verdict"] == found["limits"][0]["verdict"] == word
    assert found["limits"][0]["mean"] == pytest.approx(rate, rel=0.5)
    assert ("violations<=0.1" in why) == (word != "pass")
    assert "mean violations" in command(capsys, *gate, status=int(word != "pass"))[0]


def test_a_canary_does_not_keep_a_limit_by_not_finishing_its_bad_episodes(tmp_path):
    fleet(tmp_path, gain=50)
    before = set(tmp_path.glob("rewards/**/*.parquet"))
    write_episodes(tmp_path, "new", np.zeros((9, 2)), info={"violations": np.full((9, 2), 43)})
    [file] = set(tmp_path.glob("rewards/**/*.parquet")) - before
    pq.write_table(pq.read_table(file).filter(pc.field("step") == 0), file)
    [limit] = verdict(tmp_path, limits=["violations<=0.1"])["limits"]
    assert (limit["mean"], limit["verdict"]) == (0, "inconclusive")


def test_measures_are_reduced_as_a_job_reduces_them(tmp_path):
    write_episodes(tmp_path, "old", np.zeros((2, 4)))
    write_episodes(tmp_path, "new", np.zeros((2, 4)), info={"v": [[1, 8, 3, np.nan], [np.nan] * 4]})
    limits = [f"v{it}<=1" for it in ("", ":mean", ":last", ":max")]
    found = [(it["mean"], it["episodes"]) for it in verdict(tmp_path, limits=limits)["limits"]]
    assert found == [(6, 2), (4, 1), (3, 1), (8, 1)]


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ({"limits": ["violatons<=1"]}, r"violatons never appears.*\['violations'\]"),
        ({"limits": ["violations:median<=1"]}, r"sum\|mean"),
        ({"by": "stie"}, r"--by stie: no episode has that tag.*\['site'\]"),
        ({"by": ["site"]}, "the name of one tag"),
        ({"by": "site"}, "more than 3 values"),
    ],
)
def test_bad_criteria_are_named(tmp_path, monkeypatch, criteria, message):
    monkeypatch.setattr(plays, "MOST_GROUPS", 3)
    fleet(tmp_path, gain=0, days=2, sites=4)
    with pytest.raises(InputError, match=message):
        log_compare(tmp_path, "old", **criteria)


def test_it_says_how_often_actions_were_overridden(tmp_path, capsys):
    write_episodes(tmp_path, "old", np.zeros((5, 4)))
    actions, applied = np.zeros((5, 4), int), np.tile([0, 0, 0, 1], (5, 1))
    write_episodes(tmp_path, "new", np.zeros((5, 4)), actions=actions, applied_actions=applied)
    results = log_compare(tmp_path, "old")["results"]
    assert [(it["overridden"], it["overridden_share"]) for it in results] == [(0, 0), (5, 0.25)]
    text, _ = command(capsys, "compare", tmp_path, "--baseline", "old")
    assert "overridden" in text
    assert "25%" in text
