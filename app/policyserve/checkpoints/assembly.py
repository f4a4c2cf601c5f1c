"""Assemble a module's plan into its policy function."""

from policyserve.checkpoints.plan import GraphSource, ModulePlan
from policyserve.errors import InputError
from policyserve.policy.devices import check_device
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import Network
from policyserve.policy.networks.onnx_network import OnnxNetwork, choose_device


def assemble(plan: ModulePlan, device: str, runtime: str) -> PolicyFunction:
    if isinstance(source := plan.network, GraphSource):
        if runtime == "torch":
            raise InputError("runtime: this network runs only in ONNX Runtime. Use auto or onnx.")
        chosen, notes = choose_device(device)
        network = OnnxNetwork(source.graphs(), source.initial_state, chosen)
        function = _function(plan, network, source.version())
        function.notes = notes
    else:
        from policyserve.checkpoints.rllib.torch_policies import restore

        function = restore(plan, device, runtime, _function)
    function.notes = [*function.notes, *plan.notes, *plan.unproved]
    check_device(function, device)
    return function


def _function(plan: ModulePlan, network: Network, version: str) -> PolicyFunction:
    return PolicyFunction(
        observation_space=plan.observation_space,
        action_space=plan.action_space,
        input_transforms=plan.input_transforms,
        network=network,
        distribution=plan.rule,
        action_transforms=plan.action_transforms,
        version=version,
        algorithm=plan.algorithm,
        masked=plan.masked,
        cannot_explore=plan.cannot_explore,
        samples=plan.samples,
        assumes_order=plan.assumes_order,
    )
