"""What is checked on a GPU at load. No GPU is needed: these networks only claim to be on one."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import onnxruntime
import pytest

import policyserve
from policyserve.policy.devices import check_device
from policyserve.policy.networks.onnx_network import OnnxNetwork


class Rounds(OnnxNetwork):
    """Keeps `bits` bits of each input, as a GPU does in lower precision."""

    def __init__(self, network, bits):
        super().__init__(network.graphs, network.initial_state)
        self.device, self.bits = "cuda", bits

    def run(self, inputs, seeds, want_value):
        fraction, exponent = np.frexp(inputs["obs"])
        rounded = np.ldexp(np.round(fraction * 2**self.bits) / 2**self.bits, exponent)
        return super().run({"obs": rounded}, seeds, want_value)


@pytest.fixture(scope="module")
def function():
    return policyserve.load(str(files("policyserve") / "demo_policy"), device="cpu")._function


def test_float32_rounding_passes_and_tf32_does_not(function):
    check_device(replace(function, network=Rounds(function.network, 22)), "cuda")
    with pytest.raises(policyserve.InputError, match="differs from the CPU's by"):
        check_device(replace(function, network=Rounds(function.network, 10)), "cuda")


def test_another_device_than_the_one_asked_for_is_refused(function):
    with pytest.raises(policyserve.InputError, match=r"cuda was asked for, but .* runs on cpu"):
        check_device(function, "cuda")


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(onnxruntime.get_device() != "CPU", reason="needs a build without CUDA")
def test_cuda_libraries_are_preloaded_and_a_fall_to_the_cpu_is_refused(function, monkeypatch):
    calls = []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    with pytest.raises(policyserve.InputError, match="could not start on cuda"):
        OnnxNetwork(function.network.graphs, {}, "cuda")
    assert calls == ["preload"]
