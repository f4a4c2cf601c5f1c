"""A bundle carries the steps that it reproduced, and fails when it no longer does."""

import gzip
import json
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import policyserve
from policyserve.checkpoints.readers.bundle import manifest
from policyserve.cli.main import main
from policyserve.storage import Location
from policyserve.verification.helper import plain

PROOF = "proof.json.gz"


@pytest.fixture(scope="module")
def exported(example_checkpoint, tmp_path_factory):
    return policyserve.export(example_checkpoint, out=tmp_path_factory.mktemp("proved"))


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "bundle")


def test_an_ordinary_export_replays_rllibs_steps_without_ray(bundle, run_python):
    script = (
        "import sys; sys.modules.update(ray=None, torch=None, onnx=None, tree=None, pyarrow=None);"
        "from policyserve.cli.main import main; sys.exit(main(['verify', sys.argv[1]]))"
    )
    done = run_python("-c", script, bundle)
    assert "All 600 actions of 3 episode(s) agree with RLlib 2.61" in done.stdout, done.stderr
    assert json.loads((bundle / "manifest.json").read_text())["format_version"] == 3


def test_changed_weights_fail_the_proof_though_the_checksums_hold(bundle, capsys):
    file = bundle / "default_policy.act.onnx"
    model = onnx.load(file)
    last = model.graph.initializer[-2]
    last.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(last), last.name))
    onnx.save(model, file)
    content = manifest.read_manifest(Location.parse(bundle))
    content.modules["default_policy"].act_graph.sha256 = manifest.sha256(file.read_bytes())
    (bundle / "manifest.json").write_bytes(content.to_bytes())
    assert main(["verify", str(bundle)]) == 1
    assert "an action differs" in capsys.readouterr().out


def edited(change):
    def harm(data):
        content = json.loads(gzip.decompress(data))
        change(content)
        return gzip.compress(json.dumps(content).encode())

    return harm


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: data[:-20],
        edited(lambda content: content.update(episodes=[])),
        edited(lambda content: content["episodes"][0]["steps"][0].update(module_id="other")),
        edited(lambda content: content["episodes"][0]["steps"][0].update(observation="text")),
    ],
)
def test_a_damaged_proof_proves_nothing(bundle, harm):
    (bundle / PROOF).write_bytes(harm((bundle / PROOF).read_bytes()))
    with pytest.raises(policyserve.CheckpointError, match=f"{PROOF} is damaged"):
        policyserve.verify(bundle)


@pytest.mark.parametrize("action", [2, "text", None, float("nan"), [0, 0]])
def test_another_action_in_the_proof_fails_it(bundle, action):
    harm = edited(lambda content: content["episodes"][1]["steps"][5].update(action=action))
    (bundle / PROOF).write_bytes(harm((bundle / PROOF).read_bytes()))
    first = policyserve.verify(bundle).disagreement
    assert (first.seed, first.step) == (1, 5)


def test_steps_that_are_our_own_are_called_so(bundle, tmp_path):
    (bundle / PROOF).unlink()
    result = policyserve.verify(policyserve.export(bundle, out=tmp_path / "again"))
    assert (result.ok, result.reference) == (True, "policyserve")
    assert "--python" in result.notes[0]


LEAVES = st.one_of(
    st.none(), st.integers(), st.text(), st.binary(), arrays(st.sampled_from(["f4", "i8"]), (2, 1))
)
KEYS = st.sampled_from(["a", "$", 1, None])


@given(st.recursive(LEAVES, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(KEYS, x)))
def test_plain_data_comes_back_as_it_was(value):
    found = plain.loads(plain.dumps(value))
    np.testing.assert_equal(found, value)
    assert type(found) is type(value)
