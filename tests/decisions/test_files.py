"""The stored format, and files that are not as they were written."""

import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from api.toy_policies import echo, linear
from decisions.toy_logs import command, replicas
from documents import DOCS
from policyserve import (
    InputError,
    Policy,
    log_compact,
    log_compare,
    log_dataset,
    log_replay,
    log_show,
    nests,
    spaces,
)
from policyserve.decisions.files import COLUMNS

STORED = Path(__file__).parent / "stored_log_v1"

SPACES = [
    Discrete(5, start=-2),
    Box(-1, 1, (), np.float64),
    Box(-1, 1, (3,), np.float16),
    Box(0, 255, (4, 3, 2), np.uint8),
    Box(0, 1, (2,), np.bool_),
    Box(0, 255, (64, 32, 2), np.uint8),
    Dict(depth=Box(0, 1, (64, 64), np.float32), gear=Discrete(3)),
    Dict(z=Tuple([MultiBinary(3), MultiDiscrete([2, 5])]), a=Box(-9, 9, (2, 2))),
    Dict({10: Discrete(3), 2: Box(-1, 1, (1,))}),
]


def test_a_log_of_format_1_still_opens(tmp_path):
    shown = log_show(STORED, "first")
    assert [(s["step"], s["reward"], s["tries"]) for s in shown["steps"]] == [(0, 1, 2), (1, 2, 1)]
    results = log_compare(STORED, "a")["results"]
    assert [(r["policy"], r["episodes"], r["mean_return"]) for r in results] == [
        ("a", 2, 4),
        ("b", 1, -1),
    ]
    assert log_dataset(STORED, "a", tmp_path)["steps"] == 3
    assert log_replay(STORED, Policy(linear()), policy="a")["agreement"] == 1


@pytest.mark.parametrize("compacted", [False, True])
def test_images_of_formats_1_and_2_are_read_side_by_side(tmp_path, compacted):
    for sample in ("stored_images_v1", "stored_images_v2"):
        shutil.copytree(STORED.with_name(sample), log := tmp_path / "log", dirs_exist_ok=True)
    if compacted:
        log_compact(log)
        assert len(list(log.rglob("*.parquet"))) == 2
    frames = [np.arange(4096).reshape(64, 32, 2) % 7 + t for t in range(4)]
    for episode, alias in (("one", None), ("two", "live")):
        steps = log_show(log, episode)["steps"]
        seen = [step["observation"] for step in steps] + [steps[2]["final_observation"]]
        np.testing.assert_array_equal([it["frame"] for it in seen], frames)
        assert ([it["gear"] for it in seen], steps[0]["alias"]) == ([0, 1, 2, 0], alias)
    assert log_compare(log, "camera")["results"][0]["episodes"] == 2
    rows = pq.read_table(log_dataset(log, "camera", tmp_path / "out")["dataset"])
    following = rows["new_obs"].combine_chunks().field("frame").to_numpy_ndarray()
    np.testing.assert_array_equal(following, frames[1:] * 2)
    space = Dict(frame=Box(0, 255, (64, 32, 2), np.uint8), gear=Discrete(3))
    assert log_replay(log, Policy(echo(space)))["agreement"] == 1


def test_a_retry_still_has_the_seed_that_format_1_logged(tmp_path):
    with replicas(tmp_path, a=linear()) as (a,):
        a.act("first", 0, explore=True)
    now, then = (log_show(log, "first")["steps"][0]["seed"] for log in (tmp_path, STORED))
    assert now == then


def test_every_column_is_documented():
    page = (DOCS / "formats.md").read_text()
    assert [name for kind in COLUMNS.values() for name in kind if f"`{name}`" not in page] == []


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_every_kind_of_space_comes_back_as_it_went_in(tmp_path, capsys, space):
    members = [nests.take(spaces.examples(space, 3), row) for row in range(3)]
    with replicas(tmp_path / "log", a=echo(space), other=linear()) as (a, other):
        other.play("of another env", [1])
        for step in (0, 1, 1):
            a.act("e", step, members[step])
            a.reward("e", step, end=step == 1, final=members[2] if step else None)
    steps = command(capsys, "show", tmp_path / "log", "--episode", "e", "--json")[0]["steps"]
    plain = nests.to_plain(members)
    assert [s["observation"] for s in steps] + [steps[1]["final_observation"]] == plain
    assert [s["action"] for s in steps] == plain[:2]
    assert log_replay(tmp_path / "log", Policy(echo(space)))["agreement"] == 1
    assert "other spaces" in log_compare(tmp_path / "log", "a")["notes"][-1]
    rows = pq.read_table(log_dataset(tmp_path / "log", "a", tmp_path / "out")["dataset"])
    assert rows["new_obs"][0] == rows["obs"][1]
    assert len(pd.read_parquet(tmp_path / "log/rewards/a")) == 3
    query = f"select count(observation) from '{tmp_path}/log/rewards/a/*/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(2,)]


def flipped(content):
    return content[:40] + bytes(byte ^ 1 for byte in content[40:60]) + content[60:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        flipped,
        lambda content: content.replace(b"policyserve.origin", b"policyserve.ORIGIN").replace(
            b"ARROW:schema", b"ARROW:SCHEMA"
        ),
        lambda content: pd.DataFrame({"x": [1]}).to_parquet(),
    ],
)
def test_a_damaged_file_is_named_and_skipped(tmp_path, capsys, damage):
    shutil.copytree(STORED, tmp_path / "log")
    [file] = (tmp_path / "log/decisions/b").rglob("*.parquet")
    file.write_bytes(damage(file.read_bytes()))
    found, warnings = command(capsys, "compare", tmp_path / "log", "--baseline", "a", "--json")
    assert found["skipped_files"] == [str(file)]
    assert warnings.count(f"{file} is damaged") == 1
    assert [result["episodes"] for result in found["results"]] == [2, 0]


def test_a_newer_format_is_refused(tmp_path):
    shutil.copytree(STORED, tmp_path / "log")
    file = next((tmp_path / "log").rglob("*.parquet"))
    table = pq.read_table(file)
    pq.write_table(table.replace_schema_metadata({"policyserve.log_version": "3"}), file)
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        log_compare(tmp_path / "log", "a")
