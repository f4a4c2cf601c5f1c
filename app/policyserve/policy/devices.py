"""Prove at load that a policy is on the device asked for, and acts there as on the CPU."""

from dataclasses import replace

import numpy as np

from policyserve import nests
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import Network

_ROWS = 32
_TOLERANCE = 1e-4
"""Of an output's largest value. Rounding in float32 stays far below it, and TF32 does not."""


def check_device(function: PolicyFunction, asked: str) -> None:
    used = function.network.device
    if asked not in ("auto", used):
        raise InputError(f"device: {asked} was asked for, but the network runs on {used}.")
    if used != "cpu":
        compared = replace(function, network=_BesideCpu(function.network))
        compared(compared.example_batch(_ROWS))


class _BesideCpu:
    def __init__(self, network: Network) -> None:
        self._network, self._on_cpu = network, network.on_cpu()
        self.runtime, self.device = network.runtime, network.device
        self.initial_state, self.extras = network.initial_state, network.extras

    def on_cpu(self) -> Network:
        return self._on_cpu

    def run(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        outputs, wanted, again = (
            network.run(inputs, seeds, want_value)
            for network in (self._network, self._on_cpu, self._on_cpu)
        )
        for name in wanted:
            runs = (nests.leaves(run[name]) for run in (outputs, wanted, again))
            for ours, cpu, cpu_again in zip(*runs, strict=True):
                # A tie may break either way, and each device draws its own random numbers.
                if cpu.dtype.kind == "f" and np.array_equal(cpu, cpu_again):
                    self._compare(name, ours, cpu)
        return outputs

    def _compare(self, name: str, ours: Array, cpu: Array) -> None:
        unmasked = np.abs(cpu) < 1e9
        allowed = _TOLERANCE * np.abs(cpu[unmasked]).max(initial=1.0)
        if not np.allclose(ours, cpu, rtol=_TOLERANCE, atol=allowed):
            raise InputError(
                f"device: on {self.device} the network's {name} differs from the CPU's by "
                f"{np.abs(ours - cpu)[unmasked].max(initial=0):.2g}, so its actions could too. "
                "Unset whatever forces TF32 or half precision, or use cpu."
            )
