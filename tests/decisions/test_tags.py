"""Tags, measures and applied actions, as the reader gives them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import policyserve
from decisions.synthetic_logs import write_episodes
from decisions.toy_logs import command
from policyserve.decisions.reading import partition
from policyserve.decisions.reading.join import joined_parts
from policyserve.decisions.reading.reader import LogReader
from policyserve.errors import InputError

HERE = Path(__file__).parent


def read(uri, where=None):
    return list(joined_parts(LogReader(uri, lambda *progress: None, where=where)))


def test_joined_steps_have_tags_measures_and_overrides(tmp_path):
    actions = np.array([[[0.1], [0.2]], [[0.3], [0.0]]], np.float32)
    applied = np.array([[[0.1], [0.9]], [[0.5], [-0.0]]])
    write_episodes(
        tmp_path,
        "a",
        np.ones((2, 2)),
        tags={"site": ["s1", "s2"], "fleet": "north"},
        info={"cost": [[1, 2], [np.nan, 4]], "violations": [[np.nan, np.nan], [1, 0]]},
        actions=actions,
        applied_actions=applied,
        overridden=np.array([[True, True], [False, True]]),
        action_space=Box(-1, 1, (1,)),
    )
    (episodes,) = read(tmp_path)
    assert episodes.tag("site").to_pylist() == ["s1", "s2"]
    assert episodes.tag("site", episodes.rewards).to_pylist() == ["s1", "s1", "s2", "s2"]
    assert episodes.tag("other").to_pylist() == [None, None]
    assert episodes.measure_names() == ["cost", "violations"]
    np.testing.assert_equal(episodes.measure("cost"), ([1, 2, 4], [0, 0, 1]))
    np.testing.assert_equal(episodes.measure_total("violations"), [np.nan, 1])
    assert episodes.overridden.tolist() == [False, True, False, False]
    assert episodes.overrides.tolist() == [1, 0]


@pytest.mark.parametrize("part_bytes", [2**25, 60_000])
def test_where_takes_whole_episodes(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(partition, "PART_BYTES", part_bytes)
    rng = np.random.default_rng(0)
    sites, kinds = rng.choice(["s1", "s2", "s=3"], 300), rng.choice(["old", "new"], 300)
    rewards, costs = rng.normal(size=(2, 300, 3))
    write_episodes(tmp_path, "a", rewards, tags={"site": sites, "kind": kinds}, info={"c": costs})
    write_episodes(tmp_path, "b", rewards)
    for where, taken in [
        ("site=s=3", sites == "s=3"),
        (["site=s1", "kind=new", "site=s2"], (sites != "s=3") & (kinds == "new")),
        ({"site": ["s1", "s2"]}, sites != "s=3"),
    ]:
        found = read(tmp_path, where)
        totals = np.concatenate([it.total for it in found])
        np.testing.assert_allclose(np.sort(totals), np.sort(rewards[taken].sum(axis=1)))
        assert sum(it.measure_total("c").sum() for it in found) == pytest.approx(costs[taken].sum())
        assert {name for it in found for name in it.measure_names()} == {"c"}


@pytest.mark.parametrize("where", ["site", "=s1", {"site": 7}, {"site": []}, 3, "site=\udcff"])
def test_a_bad_where_is_refused(tmp_path, where):
    with pytest.raises(InputError, match="where: expected a tag's name and value"):
        read(tmp_path, where)


def test_a_where_that_takes_nothing_shows_what_there_is(tmp_path):
    write_episodes(tmp_path, "a", np.ones((1, 1)), tags={"site": "s07"})
    with pytest.raises(InputError, match=r"has 'site=s7'.*'site=s07'"):
        read(tmp_path, "site=s7")


@pytest.mark.parametrize("stored", ["stored_log_v1", "stored_images_v1", "stored_images_v2"])
def test_earlier_files_read_whole_beside_new_ones(tmp_path, stored):
    log = shutil.copytree(HERE / stored, tmp_path / "log")
    (before,) = read(log)
    assert before.measure_names() == []
    old = before.origins[0]
    both = {"observation_space": old.observation_space, "action_space": old.action_space}
    write_episodes(log, old.policy, [[1.0]], tags={"site": "s1"}, info={"cost": [[2]]}, **both)
    for _ in range(2):
        (after,) = read(log)
        assert sorted(after.total) == sorted([*before.total, 1.0])
        assert after.tag("site").drop_null().to_pylist() == ["s1"]
        assert np.nansum(after.measure_total("cost")) == 2
        assert not after.overrides.any()
        assert not policyserve.log_compact(log)["skipped_files"]


def test_every_command_takes_where(tmp_path, capsys):
    log, sites = tmp_path / "log", ["s1", "s2", "s2"]
    for day in (0, 0, 1, 1):
        starts = day * 86_400 + np.arange(3) + len(list(log.rglob("*.parquet"))) * 10
        tags = {"site": "s3" if day else sites}
        ids = write_episodes(log, "a", np.ones((3, 2)), starts=starts, tags=tags)

    def run(name, *arguments, site="s2", status=0):
        where = "--where", f"site={site}"
        return command(capsys, name, log, *arguments, *where, "--json", status=status)

    assert run("compare", "--baseline", "a")[0]["results"][0]["episodes"] == 4
    assert run("dataset", "--policy", "a", "--out", tmp_path / "out")[0]["episodes"] == 4
    assert run("replay", "numpy:ndim", site="s1")[0]["decisions"] == 4
    assert run("show", "--episode", ids[0], site="s3")[0]["steps"][0]["tags"] == {"site": "s3"}
    assert "does not have 'site=s2'" in run("show", "--episode", ids[0], status=2)[1]
    assert run("compact")[0]["removed"] == 4
    assert "no episode" in run("compact", site="s4", status=2)[1]
