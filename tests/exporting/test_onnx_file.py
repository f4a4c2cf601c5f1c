"""`export --format onnx`, as its user and its callers meet it."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from onnx import helper

import policyserve
from checkpoints.recordings import env_for
from exporting.linear_policies import Runner, drafted, linear_policy, side_by_side
from exporting.unity import UNITY_OPERATORS
from parity.zoo import cases
from policyserve import CheckpointError, InputError, StorageError, UnsupportedError
from policyserve.checkpoints.onnx.batching import choose_graph
from policyserve.cli.main import main
from policyserve.exporting.onnx.network import plain_network
from policyserve.policy import transforms
from policyserve.policy.distributions import Categorical, Deterministic, Gaussian
from policyserve.policy.graph.builder import Graph
from policyserve.policy.networks.network import LOGITS
from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, Session
from policyserve.storage.disk import Disk

VECTOR = Box(-1, 1, (4,))
NO_ACTION = -(2**31)


def export(source, folder, **options):
    return policyserve.export(source, out=folder / "policy.onnx", format="onnx", **options)


def assert_acts_as(file, policy, agent=None):
    for found, expected in side_by_side(policy._function, Runner(file), 0, agent):
        for name in expected.keys() - {LOGITS}:
            np.testing.assert_allclose(found[name], expected[name], 1e-4, 1e-4)


ZOO = [
    *("filter", "lstm", "lstm_images", "nested", "clipped", "masked", "filter_then_frames"),
    *("previous", "dqn", "dqn_distributional", "sac", "one_hot", "script_module"),
]


@pytest.mark.parametrize("name", cases(ZOO, quick=["lstm"]))
def test_the_file_acts_as_its_checkpoint_in_operators_that_unity_lists(zoo, loaded, tmp_path, name):
    file = export(zoo / name, tmp_path, opset=15)
    assert_acts_as(file, loaded(name))
    assert policyserve.verify(file).reference.startswith("RLlib")
    model = onnx.load(file)
    assert [(it.domain, it.version) for it in model.opset_import] == [("", 15)]
    assert {node.op_type for node in model.graph.node} <= UNITY_OPERATORS
    assert b"site-packages" not in model.SerializeToString()


@pytest.mark.parametrize(
    "name", ["2.9.3/old-torch-ppo_lstm", "2.9.3/old-tf-ppo_filter", "1.3.0/old-torch-sac"]
)
def test_the_file_repeats_what_an_earlier_release_played(recorded, tmp_path, name):
    case = recorded(name)
    runner = Runner(export(case / "checkpoint", tmp_path, env=env_for(case)))
    for episode in json.loads((case / "expected.json").read_text())["episodes"]:
        state = runner.start(1)
        for step in episode["steps"]:
            found = runner(np.array([step["obs"]]), state, [step["prev_reward"]])
            np.testing.assert_allclose(found["action"][0], step["action"], 1e-4, 1e-4)
            state = found.get("next_state")


@pytest.mark.slow
def test_an_agent_with_its_own_statistics_must_be_named(zoo, loaded, tmp_path):
    bundle = policyserve.export(zoo / "crew", out=tmp_path / "bundle")
    with pytest.raises(InputError, match=r"--module-id.*'cox', 'rower'"):
        export(bundle, tmp_path)
    with pytest.raises(InputError, match=r"--agent-id.*'bow', 'stern'"):
        export(bundle, tmp_path, module_id="rower")
    with pytest.raises(InputError, match=r"played for 'bwo', only for .*'bow'"):
        export(bundle, tmp_path, agent_id="bwo")
    with pytest.raises(InputError, match="received 'cox'"):
        export(bundle, tmp_path, module_id="rower", agent_id="cox")
    for agent in ("bow", "stern"):
        file = export(bundle, tmp_path / agent, agent_id=agent)
        assert_acts_as(file, loaded("crew", module_id="rower"), agent)


def test_guards_are_inside_and_in_the_metadata(tmp_path):
    guards = {"max_change": 1, "start": 0, "high": 0, "strict": True}
    file, policy = export("demo", tmp_path, guards=guards), policyserve.load("demo", guards=guards)
    facts = {each.key: each.value for each in onnx.load(file).metadata_props}
    assert (facts["version"], json.loads(facts["guards"])) == (policy.version, guards)
    assert json.loads(facts["action_space"]) == {"type": "Discrete", "n": 2, "start": 0}
    runner = Runner(file)
    found = runner(np.array([[0, 0, 0.2, 1], [9, 0, 0.2, 1]]), runner.start(2))
    assert found["action"].tolist() == [0, NO_ACTION]
    assert policyserve.load("demo").act([0, 0, 0.2, 1]).action == 1
    assert policyserve.verify(file)


MASKED = Dict(action_mask=Box(0, 1, (2,)), place=Discrete(3, start=1), speed=VECTOR)
GOOD = {"action_mask": [0, 1], "place": 3, "speed": [0.0] * 4, "prev_reward": 1.0, "state": 1.0}


@pytest.mark.parametrize("acting", [(Discrete(2), Categorical(), 2), (VECTOR, Gaussian(), 8)])
@pytest.mark.parametrize(
    "slip",
    [
        {"speed": [0, np.nan, 0, 0]},
        {"speed": [0, 0, -np.inf, 0]},
        {"action_mask": [0, 0]},
        {"action_mask": [1, -1]},
        {"place": 0},
        {"place": 4},
        {"prev_reward": np.nan},
        {"state": np.inf},
    ],
    ids=str,
)
def test_input_that_the_server_would_refuse_gets_no_action_and_keeps_its_state(acting, slip):
    add = transforms.AddPrevious(acting[0], 0, 1)
    function = linear_policy(MASKED, *acting, [add], state=True, masked=True)
    runner = Runner(drafted(function).to_bytes())
    rows = {name: np.array([value, slip.get(name, value)]) for name, value in GOOD.items()}
    state, rewards = runner.start(2) + rows.pop("state")[:, None], rows.pop("prev_reward")
    found = runner(rows, state, rewards)
    good, refused = found["action"]
    assert np.all(np.abs(good) < 10)
    assert np.isnan(refused).all() if refused.dtype.kind == "f" else refused == NO_ACTION
    assert (found["next_state"] == state).all(axis=1).tolist() == [False, True]


def test_an_output_that_overflows_gets_no_action():
    tiny = transforms.Normalize(np.zeros(4), np.full(4, 1e-3), None)
    runner = Runner(
        drafted(linear_policy(VECTOR, Discrete(2), Categorical(), 2, [tiny])).to_bytes()
    )
    assert runner(np.full((1, 4), 3e38))["action"].tolist() == [NO_ACTION]


@pytest.mark.parametrize(("centre", "type_"), [(0.0, "float32"), (1.7e9, "float64")])
def test_doubles_are_used_only_where_float32_would_change_what_the_network_sees(centre, type_):
    clock = Box(centre - 1, centre + 1, (2,), np.float64)
    filter_ = transforms.Normalize(np.full(2, centre), np.ones(2), None)
    file = drafted(linear_policy(clock, Discrete(1), Categorical(), 1, [filter_]))
    assert file.proof.inputs["observation"].type == type_
    assert bool(file.notes) == (type_ == "float64")


def test_an_action_at_a_float64_bound_stays_inside_it():
    narrow = Box(-0.1, 0.1, (2,), np.float64)
    function = linear_policy(VECTOR, narrow, Deterministic(), 2, [], [transforms.Clip(narrow)])
    actions = Runner(drafted(function).to_bytes())(np.eye(4) * 100)["action"]
    assert 0.0999 < np.abs(actions.astype(float)).max() <= 0.1


def test_a_graph_that_differs_from_its_numpy_form_is_not_written(monkeypatch, tmp_path):
    monkeypatch.setattr(Categorical, "greedy_in_graph", lambda _, logits: (-logits).argmax())
    with pytest.raises(CheckpointError, match="would not act as RLlib"):
        export("demo", tmp_path / "new")
    assert not list(tmp_path.iterdir())


def network_of(kind, *constants, opset=21, outputs=0, **attributes):
    graph = Graph(opset)
    x = graph.input("obs", (4,))
    name = graph(kind, x, *constants, outputs=outputs, **attributes)
    joined = graph("Concat", *name[::-1], axis=1) if outputs else name
    return graph.export({LOGITS: replace(x, name=joined, shape=(1 if "Reduce" in kind else 4,))})


@pytest.mark.parametrize("opset", [15, 17, 18, 23])
@pytest.mark.parametrize(
    ("kind", "constants", "attributes"),
    [
        ("Gelu", [], {}),
        ("Gelu", [], {"approximate": "tanh"}),
        ("Mish", [], {}),
        ("LayerNormalization", np.float32([[1, 2, 3, 4], [4, 0, 0, 1]]), {"axis": 1}),
        ("ReduceMax", [], {"axes": [1], "noop_with_empty_axes": 0}),
        ("ReduceMean", [], {"axes": [1], "opset": 11}),
        ("Split", [], {"axis": 1, "num_outputs": 2, "outputs": 2}),
        ("LeakyRelu", [], {"alpha": 0.3}),
    ],
)
def test_a_network_gives_the_same_in_each_opset(kind, constants, attributes, opset):
    original = network_of(kind, *constants, **attributes)
    converted, _ = plain_network(original, opset)
    rows = {"obs": np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)}
    assert converted.opset_import[0].version == opset
    outputs = (Session(it, "cpu", 1).run(rows) for it in (converted.SerializeToString(), original))
    np.testing.assert_allclose(*outputs, atol=1e-5)


def test_an_operator_that_an_opset_lacks_is_named():
    graph = Graph(18)
    whole = graph.op("Cast", graph.input("obs", (4,)), to=np.dtype(np.int32))
    flipped = graph.op("Cast", graph.op("BitwiseNot", whole), to=np.dtype(np.float32))
    with pytest.raises(UnsupportedError, match=r"BitwiseNot.*--opset 18"):
        plain_network(graph.export({LOGITS: flipped}), 15)


def test_a_branch_on_the_data_is_named():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        policy (float[batch, 4] obs) => (float[batch, 4] out) {
            total = ReduceSum<keepdims = 0>(obs)
            flag = Cast<to = 9>(total)
            out = If(flag) <then_branch = a () => (x) { x = Neg(obs) },
                            else_branch = b () => (y) { y = Abs(obs) }>
        }""")
    with pytest.raises(UnsupportedError, match="uses If"):
        plain_network(model.SerializeToString(), 18)


def test_a_network_for_one_row_gives_a_file_for_one_row():
    graph = Graph()
    only_row = graph.op("Reshape", graph.input("obs", (4,)), [1, 4])
    rows = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    scanning, _ = choose_graph({"row": graph.export({LOGITS: only_row})}, {"obs": rows}, rows)
    network = OnnxNetwork(Graphs(scanning.SerializeToString()), {})
    file = drafted(replace(linear_policy(VECTOR, VECTOR, Deterministic(), 4), network=network))
    runner = Runner(file.to_bytes())
    assert runner.inputs["observation"].shape == [1, 4]
    assert "batch size is 1" in file.notes[0]
    np.testing.assert_equal(runner(rows[:1])["action"], rows[:1])


def test_verify_tells_a_changed_file_and_a_damaged_proof(tmp_path, capsys):
    file, proof = export("demo", tmp_path), tmp_path / "policy.proof.json"
    assert main(["verify", file]) == 0
    model = onnx.load(file)
    (argmax,) = (node for node in model.graph.node if node.op_type == "ArgMax")
    argmax.CopyFrom(helper.make_node("ArgMin", argmax.input, argmax.output, axis=1, keepdims=0))
    onnx.save(model, file)
    assert main(["verify", file]) == 1
    assert "differs at seed 0, step 0" in capsys.readouterr().out
    stored = json.loads(proof.read_text())
    for text, cause in (
        (proof.read_text()[:-9], "damaged"),
        (json.dumps(stored | {"episodes": []}), r"damaged \(episodes"),
        (json.dumps(stored | {"inputs": {}}), "of two policies"),
        ('{"format_version": 2}', "Upgrade"),
    ):
        proof.write_text(text)
        with pytest.raises(CheckpointError, match=cause):
            policyserve.verify(file)
    proof.unlink()
    with pytest.raises(UnsupportedError, match=r"policy\.proof\.json is not beside it"):
        policyserve.verify(file)


def test_a_stored_file_still_verifies(request):
    file = request.path.parent / "stored_file_v1" / "policy.onnx"
    assert policyserve.verify(file).actions == 32


@pytest.mark.parametrize("taken", ["policy.onnx", "policy.proof.json"])
def test_nothing_is_overwritten(tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    with pytest.raises(InputError, match=f"{taken} is in the way"):
        export("demo", tmp_path)
    assert [(it.name, it.read_text()) for it in tmp_path.iterdir()] == [(taken, "mine")]


def test_the_same_export_may_be_repeated(tmp_path):
    assert export("demo", tmp_path) == export("demo", tmp_path)


@pytest.mark.parametrize("format", ["onnx", "bundle"])
def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch, format):
    write = Disk.write

    def filling(self, path, *rest):
        if path.endswith(".onnx"):
            raise OSError("No space left on device")
        write(self, path, *rest)

    monkeypatch.setattr(Disk, "write", filling)
    with pytest.raises(StorageError, match="No space"):
        policyserve.export("demo", out=tmp_path / "a/b/policy.onnx", format=format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "tflite"}, "--format"),
        ({"format": "onnx", "opset": 14}, "15 to 23"),
        ({"opset": 15}, "for --format onnx only"),
        ({"agent_id": "a"}, "a bundle holds every agent"),
        ({"format": "onnx", "out": "policy"}, "such as policy.onnx"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        policyserve.export("demo", **{"out": "policy.onnx"} | options)


def test_the_file_is_no_source(tmp_path):
    with pytest.raises(CheckpointError, match="only `policyserve verify` takes"):
        policyserve.load(export("demo", tmp_path))
