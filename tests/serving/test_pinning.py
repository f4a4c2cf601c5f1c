import pickle
import shutil
from dataclasses import replace

import pytest

from policyserve import CheckpointError
from policyserve.serving.pinning import pin

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def overwritten(untrained):
    """A policy that was pinned, and whose files then got other weights."""
    args, other = untrained(1), untrained(2)
    pinned = pin(args)
    shutil.copytree(other.source, args.source, dirs_exist_ok=True)
    return args, pinned


def test_a_replica_gets_the_pinned_weights_without_torch(overwritten, run_python, tmp_path):
    _, pinned = overwritten
    (tmp_path / "pinned").write_bytes(pickle.dumps(pinned))
    code = (
        "import pickle, sys; import policyserve.serving.apps.policy_app;"
        "function = pickle.load(open(sys.argv[1], 'rb')).load('cpu', 'auto');"
        "print(function.version, 'torch' in sys.modules, 'ray.rllib' in sys.modules)"
    )
    done = run_python("-c", code, tmp_path / "pinned")
    assert done.stdout.split() == [pinned.source.version, "False", "False"], done.stderr


def test_a_replica_that_must_read_the_source_refuses_other_weights(overwritten):
    _, pinned = overwritten
    with pytest.raises(CheckpointError, match=f"pinned to {pinned.source.version}"):
        replace(pinned, pickled=None).load("cpu", "torch")


def test_a_version_in_the_config_is_enforced(overwritten):
    args, pinned = overwritten
    with pytest.raises(CheckpointError, match="holds policy version"):
        pin(args.model_copy(update={"version": pinned.source.version, "runtime": "torch"}))
