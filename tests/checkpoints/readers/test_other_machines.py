"""Pickles from another Python, another system or other code: what acting needs must still load."""

import pathlib
import pickle
import sys
import types

import pytest
import torch
from ray import cloudpickle

import policyserve
from checkpoints.crafted_pickles import Call, with_extra
from checkpoints.recordings import load_quickly, replay
from policyserve import CheckpointError
from policyserve.checkpoints.rllib.saved import SavedCode
from policyserve.checkpoints.rllib.unpickling import unpickle
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.verification.helper.bytecode import checked_code

TWO_AGENTS = "2.49.2/new-torch-ppo_two_agents"
PIPELINE = "env_runner/env_to_module_connector/class_and_ctor_args.pkl"


def stale_lambda():
    """As Python 3.10 compiled `lambda agent, *_: agent`."""
    function = lambda agent, *_: agent  # noqa: E731
    function.__code__ = function.__code__.replace(co_code=b"|\x00S\x00")
    return cloudpickle.dumps(function, 2)


def cuda_tensor():
    """Torch's storage names its device in a pickle of its own, nested in this one."""
    rebuild, (storage, *layout) = torch.arange(3.0).__reduce_ex__(2)
    load, (data,) = storage.__reduce__()
    on_gpu = data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
    assert on_gpu != data
    return pickle.dumps(Call(rebuild, Call(load, on_gpu), *layout), 2)


FOREIGN = {
    "stale lambda": stale_lambda,
    "renamed class": lambda: b"cray.rllib.renamed\nOldName\n)\x81}X\x01\x00\x00\x00aK\x01sb.",
    "windows path": lambda: b"cpathlib\nWindowsPath\nX\x06\x00\x00\x00C:\\run\x85R.",
    "cuda tensor": cuda_tensor,
}


@pytest.mark.parametrize("kind", FOREIGN)
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("2.9.3/old-torch-ppo", "policies/default_policy/policy_state.pkl"),
        ("2.9.3/old-torch-ppo", "algorithm_state.pkl"),
        (TWO_AGENTS, "class_and_ctor_args.pkl"),
        (TWO_AGENTS, PIPELINE),
    ],
)
def test_what_acting_does_not_need_does_not_stop_it(copied, name, part, kind):
    case = copied(name)
    file = case / "checkpoint" / part
    file.write_bytes(with_extra(file.read_bytes(), FOREIGN[kind]()))
    replay(case, load_quickly)
    if part == PIPELINE:  # which is opened for real
        assert "extra" in unpickle(SavedCode(part, file.read_bytes()))


def opened(kind):
    return unpickle(SavedCode("a test", FOREIGN[kind]()))


def test_a_windows_path_and_a_cuda_tensor_keep_their_values():
    assert opened("windows path") == pathlib.PureWindowsPath("C:/run")
    assert opened("cuda tensor").tolist() == [0, 1, 2]


def test_what_was_lost_fails_when_it_is_used():
    with pytest.raises(RuntimeError, match="another version of Python"):
        opened("stale lambda")("agent")
    with pytest.raises(CheckpointError, match=r"ray\.rllib\.renamed\.OldName.*PYTHONPATH"):
        opened("renamed class").anything()


# `lambda agent, *_: 0 if agent.strip() in "ab" else 1`: the count of fields, bytecode and lines.
COMPILED = {
    "3.7": (15, "7c00a000a10064016b0672106402530064035300", ""),
    "3.8": (16, "7c00a000a10064016b0672106402530064035300", ""),
    "3.9": (16, "7c00a000a1006401760072106402530064035300", ""),
    "3.10": (16, "7c00a000a1006401760072086402530064035300", "1400"),
    "3.11": (
        18,
        "97007c00a0000000000000000000000000000000000000000000a6000000ab00000000000000000064017600720264026e0164035300",
        "",
    ),
    "3.12": (
        18,
        "97007c006a01000000000000000000000000000000000000ab000000000000006401760072026402530064035300",
        "",
    ),
    "3.13": (
        18,
        "950055005201000000000000000000000000000000000000350000000000000053013b000000610200005302240053032400",
        "",
    ),
}


@pytest.mark.parametrize("python", [v for v in COMPILED if not sys.version.startswith(v)])
def test_the_python_that_wrote_a_function_is_named(python):
    count, *parts = COMPILED[python]
    bytecode, lines = map(bytes.fromhex, parts)
    fields = [bytecode, "C:\\runs\\train.py", "choose", lines, ("league",), ()]
    code = checked_code(*[0] * (count - len(fields)), *fields)
    function = types.FunctionType(code, {}, closure=(types.CellType(0),))
    with pytest.raises(RuntimeError, match=rf"^choose of train\.py .* Python, {python}.*--python"):
        function("agent")


def test_a_lambda_of_this_python_runs():
    function = unpickle(SavedCode("a test", cloudpickle.dumps(lambda x: [x + n for n in (1, 2)])))
    assert isinstance(function, types.FunctionType)
    assert function(1) == [2, 3]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Python 3.11 pickled the mapping")
def test_a_policy_pickles_although_its_config_names_what_is_lost(recorded):
    case = recorded("2.61.0/old-torch-ppo_attention")
    policy = policyserve.load(case / "checkpoint", runtime="torch")
    replay(case, lambda *_: pickle.loads(pickle.dumps(policy)), fields=())


def test_the_mapping_of_an_earlier_release_runs(recorded):
    checkpoint = open_checkpoint(recorded(TWO_AGENTS) / "checkpoint", SourceOptions())
    assert checkpoint.agents.mapping()("second", "episode") == "second"


def test_a_stale_mapping_asks_for_the_agents_modules(copied):
    file = copied(TWO_AGENTS) / "checkpoint" / PIPELINE
    native = b"\x97\x00|\x00S\x00"  # Python 3.11's `lambda agent, *_: agent`
    assert native in file.read_bytes()
    for part in file.parents[2].rglob("*.pkl"):
        part.write_bytes(part.read_bytes().replace(native, b"\t\x00|\x00S\x00"))
    checkpoint = open_checkpoint(file.parents[2], SourceOptions())
    with pytest.raises(CheckpointError, match=r"another version of Python.*--agent AGENT=MODULE"):
        checkpoint.agents.mapping()("second", "episode")


def test_the_example_acts_as_the_demo_does(example_checkpoint):
    example, demo = policyserve.load(example_checkpoint, runtime="torch"), policyserve.load("demo")
    observations = [[0, 0, angle / 100, 0] for angle in range(-10, 11)]
    actions = example.act_batch(observations).actions
    assert list(actions) == list(demo.act_batch(observations).actions)
    assert set(actions) == {0, 1}
