"""Each format is opened with the tools that it is for."""

import tracemalloc

import duckdb
import msgpack
import msgpack_numpy
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tree

from jobs.toy_envs import Panel
from jobs.toy_jobs import data_of, dialler, returns, rows_in, run
from policyserve import InputError
from policyserve.rollouts import step_log
from policyserve.rollouts.datasets import columns


def panel_observations(seed):
    env, action = Panel(), {"dials": np.zeros(2)}
    return [env.reset(seed=seed)[0]] + [env.step(action)[0] for _ in range(4)]


def assert_same(found, expected):
    for ours, theirs in zip(tree.flatten(found), tree.flatten(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=np.ndim(theirs) > 0)


def test_nested_observations_are_real_columns(tmp_path):
    summary = run(tmp_path, "Panel", policies=[dialler()], record="columns")
    seen = panel_observations(5)
    query = f"""select obs."order"."0", obs."order"."1"[2], new_obs.level
                from '{tmp_path}/steps/*.parquet' where eps_id = 5 order by t"""
    expected = [(a["order"][0], a["order"][1][1], b["level"]) for a, b in zip(seen, seen[1:])]  # noqa: B905, RUF007
    assert duckdb.sql(query).fetchall() == expected

    frame = pd.read_parquet(tmp_path / "steps")
    assert frame.groupby("eps_id").rewards.sum().tolist() == pytest.approx(returns(summary))
    row = frame.iloc[20]
    np.testing.assert_array_equal(row.actions["dials"], seen[0]["order"][1])
    np.testing.assert_array_equal(row.actions_for_env["dials"], seen[0]["order"][1] * 10)
    cameras = pq.read_table(tmp_path / "steps").flatten()["obs.camera"].combine_chunks()
    assert_same(cameras.to_numpy_ndarray()[20], seen[0]["camera"])


def test_a_greedy_action_is_recorded_as_certain(tmp_path):
    run(tmp_path, record="columns")
    rows = rows_in(tmp_path / "steps")
    assert "actions_for_env" not in rows[0]
    assert {(row["action_logp"], row["action_probabilities"][row["actions"]]) for row in rows} == {
        (0, 1)
    }


@pytest.mark.parametrize("env", ["Walk", "Table"])
def test_steps_that_spill_to_disk_come_back_the_same(tmp_path, monkeypatch, env):
    run(tmp_path / "held", env, record="columns", episodes=40)
    monkeypatch.setattr(step_log, "CHUNK_BYTES", 700)
    monkeypatch.setattr(columns, "CHUNK_BYTES", 700)
    run(tmp_path / "spilled", env, record="columns", episodes=40)
    assert pq.ParquetFile(tmp_path / "spilled/steps/00000.parquet").num_row_groups > 1
    assert data_of(tmp_path / "spilled") == data_of(tmp_path / "held")


def test_a_long_episode_of_images_is_never_held_whole(tmp_path):
    log, frame = step_log.StepLog(), np.ones((1, 256, 256, 1), np.float32)
    tracemalloc.start()
    for t in range(240):
        log.append({"eps_id": np.zeros(1, int), "t": np.array([t]), "obs": frame})
    columns.write_columns(log, tmp_path / "steps.parquet")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    log.close()
    assert pq.read_table(tmp_path / "steps.parquet", columns=["t"])["t"].to_pylist() == list(
        range(240)
    )
    assert peak < 240 * frame.nbytes / 2


def test_episodes_are_rllibs_own(tmp_path):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    summary = run(tmp_path, "Panel", policies=[dialler()], record="episodes")
    items = [row["item"] for row in rows_in(summary["dataset"])]
    states = [msgpack.unpackb(item, object_hook=msgpack_numpy.decode) for item in items]
    episodes = [SingleAgentEpisode.from_state(state) for state in states]
    assert [episode.get_return() for episode in episodes] == pytest.approx(returns(summary))
    assert len({episode.id_ for episode in episodes}) == 24
    assert all(episode.is_terminated and len(episode) == 4 for episode in episodes)
    assert_same(episodes[5].get_observations(), panel_observations(5))
    written_by_rllib = episodes[0].get_state()
    assert states[0].keys() == written_by_rllib.keys()
    assert states[0]["rewards"] == written_by_rllib["rewards"]


def test_minari_loads_the_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    summary = run(tmp_path, "Panel", policies=[dialler()], record="minari", seed=3)
    monkeypatch.setenv("MINARI_DATASETS_PATH", summary["dataset"])
    dataset = minari.load_dataset("rollout-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (24, 96)
    assert dataset.observation_space == Panel.observation_space
    assert [episode.rewards.sum() for episode in dataset] == pytest.approx(returns(summary))
    seen = tree.map_structure(lambda *parts: np.array(parts), *panel_observations(5))
    assert_same(dataset[2].observations, seen)
    np.testing.assert_array_equal(dataset[2].actions["dials"], seen["order"][1][:-1] * 10)
    assert dataset[2].terminations.tolist() == [False, False, False, True]
    assert list(minari.list_local_datasets()) == ["rollout-v0"]


@pytest.mark.parametrize(
    ("options", "message"), [({"env": "Table"}, "multi-agent"), ({"max_steps": 2**17}, "131071")]
)
def test_what_minari_cannot_read_is_refused(tmp_path, options, message):
    pytest.importorskip("minari")
    with pytest.raises(InputError, match=message):
        run(tmp_path, record="minari", **options)


@pytest.mark.parametrize("kind", ["columns", "episodes"])
def test_every_parquet_file_names_its_format_version(tmp_path, kind):
    run(tmp_path, record=kind, episodes=2)
    stamps = [pq.read_schema(path).metadata for path in tmp_path.glob("*/*.parquet")]
    assert [stamp[b"policyserve.format_version"] for stamp in stamps] == [b"1"] * 4
