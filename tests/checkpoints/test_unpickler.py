"""The unpickler that runs none of a file's code."""

import io
import os
import pickle
import random
import subprocess
from collections import OrderedDict

import numpy as np
import pytest

import policyserve
from checkpoints.crafted_pickles import Call, with_extra
from checkpoints.recordings import load_case, replay
from policyserve import CheckpointError
from policyserve.checkpoints.pickles.inert import attributes, name_of, parse_inert

POLICY = "checkpoint/policies/default_policy/policy_state.pkl"


def calls_that_create(path):
    code = f"open({str(path)!r}, 'w').close()"
    return [
        Call(os.mkdir, str(path)),
        Call(subprocess.call, ["touch", str(path)]),
        Call(eval, code),
        Call(io.FileIO, str(path), "w"),
        Call(np.ndarray.tofile, np.zeros(1), str(path)),
        Call(pickle.loads, pickle.dumps(Call(exec, code))),
        np.array([Call(exec, code)], object),
    ]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("index", range(7))
def test_a_call_that_pickle_would_make_is_not_made(tmp_path, index, protocol):
    data = pickle.dumps(calls_that_create(tmp_path / "made")[index], protocol)
    parse_inert(data, "a test")
    assert not (tmp_path / "made").exists()
    pickle.loads(data)
    assert (tmp_path / "made").exists()


def test_a_named_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_pickle.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert name_of(parse_inert(b"cnamed_in_pickle\nThing\n.", "a test")) == "named_in_pickle:Thing"


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("2.9.3/old-torch-ppo_filter", POLICY),
        ("2.9.3/old-torch-ppo_filter", "checkpoint/algorithm_state.pkl"),
        ("1.3.0/old-tf-ppo_filter", "checkpoint/checkpoint_000000/checkpoint-0"),
        ("2.10.0/new-torch-ppo", "checkpoint/algorithm_state.pkl"),
        ("2.40.0/new-torch-ppo_filter", "checkpoint/class_and_ctor_args.pkl"),
    ],
)
def test_code_in_a_real_checkpoint_stays_shut(copied, tmp_path, name, part):
    case = copied(name)
    call = pickle.dumps(Call(os.mkdir, str(tmp_path / "made")), 2)
    data = with_extra((case / part).read_bytes(), call)
    assert "extra" in parse_inert(data, part)
    (case / part).write_bytes(data)
    replay(case)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_data_comes_back_as_it_was(protocol):
    arrays = [
        np.arange(6, dtype=np.float32).reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(3, dtype=">i4"),
        np.array([True, False]),
        np.zeros((0, 2), np.uint8),
        np.float32(1.5),
    ]
    plain = OrderedDict(a={1, 2}, b=(None, b"\xff", 2**70))
    found, rest = parse_inert(pickle.dumps((arrays, plain), protocol), "a test")
    assert rest == plain
    for ours, theirs in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs)
        assert (ours.dtype.name, ours.shape) == (theirs.dtype.name, theirs.shape)


def test_an_object_keeps_its_name_and_attributes():
    found = parse_inert(pickle.dumps(subprocess.CompletedProcess("x", 3)), "a test")
    assert name_of(found) == "subprocess:CompletedProcess"
    assert attributes(found)["returncode"] == 3


def damage(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 8)]
        case 2:
            data[at:at] = rng.randbytes(rng.randint(1, 8))
        case _:
            data[at] = rng.randrange(256)
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("2.9.3/old-torch-ppo_lstm_box", POLICY),
        ("2.9.3/old-tf2-sac", POLICY),
        ("2.9.3/old-torch-ppo_lstm_box_msgpack", POLICY.replace(".pkl", ".msgpck")),
        ("1.3.0/old-tf-ppo_filter", "checkpoint/checkpoint_000000/checkpoint-0"),
    ],
)
def test_a_damaged_file_loads_or_is_refused_clearly(copied, name, part):
    case, rng, refused = copied(name), random.Random(0), 0
    sound = (case / part).read_bytes()
    for _ in range(int(os.environ.get("POLICYSERVE_TEST_FUZZ", 100))):
        (case / part).write_bytes(damage(sound, rng))
        try:
            load_case(case)
        except policyserve.PolicyServeError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    "data",
    [
        pickle.BYTEARRAY8 + (2**60).to_bytes(8, "little"),
        pickle.BINBYTES8 + (2**60).to_bytes(8, "little"),
        pickle.EMPTY_TUPLE + pickle.TUPLE1 * 10**5 + pickle.STOP,
        pickle.EMPTY_TUPLE + (pickle.DUP + pickle.TUPLE2) * 80 + pickle.STOP,
    ],
    ids=["huge bytearray", "huge bytes", "deep tuple", "doubling tuple"],
)
def test_a_file_that_asks_for_endless_memory_or_time_is_damaged(data):
    with pytest.raises(CheckpointError, match="a test is cut short or damaged"):
        parse_inert(data, "a test")
