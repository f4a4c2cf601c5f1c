"""Loading and acting leave the process as they found it, whatever else goes on in it."""

import logging
import pickle
import threading

import msgpack
import msgpack_numpy
import pytest
import torch

from checkpoints.crafted_pickles import Call
from policyserve.checkpoints.pickles.state_files import read_state
from policyserve.checkpoints.rllib.process_state import full_precision, hushed
from policyserve.storage import Location

LOADS_IN_THREADS = """
import logging, sys, threading
from concurrent.futures import ThreadPoolExecutor
import policyserve

together = threading.Barrier(4)
def load(_):
    together.wait()
    policy = policyserve.load(sys.argv[1])
    return policy.runtime, policy.version, policy.act([0.0, 0.1, 0.02, -0.3]).action

with ThreadPoolExecutor(4) as pool:
    answers = set(pool.map(load, range(12)))
assert len(answers) == 1 and answers.pop()[0] == "onnx", answers
assert logging.root.manager.disable == 0
import warnings
warnings.warn("still heard")
"""


@pytest.mark.slow
def test_threads_load_at_once_in_a_new_process(run_python, example_checkpoint):
    done = run_python("-c", LOADS_IN_THREADS, example_checkpoint)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "still heard" in done.stderr


def test_a_load_silences_no_other_thread(caplog):
    logger = logging.getLogger("the_users_own")
    with hushed():
        logger.warning("from the load")
        other = threading.Thread(target=logger.warning, args=["from elsewhere"])
        other.start()
        other.join()
    logger.warning("afterwards")
    assert caplog.messages == ["from elsewhere", "afterwards"]


KINDS = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]


@pytest.mark.parametrize("switch", [torch.backends, *KINDS], ids=["all", "matmul", "conv", "rnn"])
def test_tf32_is_off_for_every_kind_of_operation_and_then_as_it_was(switch):
    original, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        before = [kind.fp32_precision for kind in KINDS]
        with full_precision():
            assert [kind.fp32_precision for kind in KINDS] == ["ieee"] * 3
        assert [kind.fp32_precision for kind in KINDS] == before
    finally:
        switch.fp32_precision = original
    assert torch.backends.cudnn.allow_tf32  # it raises if the switches have come to disagree


READS_THE_OLDER_SWITCHES = """
import torch
from torch.backends import cuda, cudnn, mkldnn
from policyserve.checkpoints.rllib.process_state import full_precision

def older():
    return cudnn.allow_tf32, cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()

def settings():
    found = [it.fp32_precision for it in (cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul, cudnn)]
    try:
        return found, older()
    except RuntimeError:
        return found, "mixed"

for choice in (
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('high')",
    "torch.backends.fp32_precision = 'tf32'",
    "cudnn.rnn.fp32_precision = 'ieee'",
):
    exec(choice)
    before = settings()
    with full_precision():
        for _ in range(2):
            assert settings() == (["ieee"] * 5, (False, False, "highest")), (choice, settings())
            with cudnn.flags(enabled=False):
                assert not cudnn.enabled
    assert settings() == before, (choice, before, settings())
"""


def test_a_module_may_use_cudnn_flags_whatever_its_process_has_set(run_python):
    done = run_python("-c", READS_THE_OLDER_SWITCHES)
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_state_file_runs_no_code_after_msgpack_is_patched(tmp_path, monkeypatch):
    for name in vars(msgpack).keys() & vars(msgpack_numpy).keys():
        monkeypatch.setattr(msgpack, name, getattr(msgpack, name))  # so that it is put back
    mark = tmp_path / "ran"
    array = {b"nd": True, b"kind": b"O", b"type": [], b"shape": [1]}
    array[b"data"] = pickle.dumps(Call(open, str(mark), "w"))
    (tmp_path / "state.msgpack").write_bytes(msgpack.packb({"weights": array, "step": 3}))
    msgpack_numpy.patch()
    assert read_state(Location.parse(tmp_path / "state.msgpack"))["step"] == 3
    assert not mark.exists()
