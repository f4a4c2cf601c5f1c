"""Rebuild one of RLlib's default networks as an ONNX graph, with neither Ray nor torch."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from policyserve.checkpoints.plan import GraphSource, ModulePlan
from policyserve.checkpoints.readers.old_stack import left_out, pipeline
from policyserve.checkpoints.readers.old_stack.action_rules import has_sorted_keys, why_not_explore
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.graphs.algorithms import algorithm_of, build_actor
from policyserve.checkpoints.readers.old_stack.graphs.gates import has_hard_gates
from policyserve.checkpoints.readers.old_stack.graphs.layers import Layers
from policyserve.checkpoints.readers.old_stack.graphs.models import Catalog
from policyserve.checkpoints.readers.old_stack.refusals import RETRAIN
from policyserve.errors import UnsupportedError
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.networks.network import LOGITS, Q_VALUES, STATE_OUT, VALUE
from policyserve.policy.networks.onnx_network import Graphs
from policyserve.policy.transforms import OBSERVATIONS

_ATARI = (
    "RLlib put its Atari wrappers around the env in training. Give observations as "
    "ray.rllib.env.wrappers.atari_wrappers.wrap_deepmind does."
)


def as_graph(plan: ModulePlan, policy: SavedPolicy) -> ModulePlan:
    observations, actions, config = plan.observation_space, plan.action_space, policy.config
    before = pipeline.flat_transforms(plan, policy)
    slopes = policy.torch and any(str(name).endswith("._beta") for name in policy.weights)
    net = Layers(policy.torch, trained_swish=slopes, hard_gates=has_hard_gates(policy))
    catalog = Catalog(net, policy.release, observations, actions, pipeline.is_preprocessed(policy))
    if not has_sorted_keys(observations) and (
        catalog.needs_branches() or algorithm_of(policy) == "SAC"
    ):
        raise UnsupportedError(f"its observation Dict's keys are not sorted. {RETRAIN}")
    fed = plan.network_space
    assert isinstance(fed, Box)
    actor = build_actor(policy, catalog, net.input(OBSERVATIONS, fed.shape, fed.dtype))
    weights, model = net.fill(policy.weights, actor.unused), actor.model
    state = dict(sorted(model.state.items()))
    before += pipeline.recurrent_inputs(policy, actions)

    def graphs() -> Graphs:
        outputs = {Q_VALUES if actor.gives_q_values else LOGITS: model.output}
        outputs |= {f"{STATE_OUT}.{name}": tensor for name, tensor in state.items()}
        act = net.export(outputs)
        return Graphs(act, net.export({VALUE: net.reshape(model.value)}) if model.value else None)

    def version() -> str:
        steps = [before, actor.rule, plan.action_transforms]
        return fingerprint([[observations, actions], steps, net.recipe, weights])

    first_state = {name: np.zeros(tensor.shape, np.float32) for name, tensor in state.items()}
    is_atari = config.get("_is_atari") and config.get("preprocessor_pref") == "deepmind"
    return replace(
        plan,
        input_transforms=before,
        network_name=f"{model.kind} ({config['framework']})",
        network=GraphSource(graphs, first_state, version),
        rule=actor.rule,
        cannot_explore=why_not_explore(policy, actor.rule)
        or left_out.why_exploration_is_unknown(policy),
        notes=[*plan.notes, _ATARI] if is_atari else plan.notes,
    )
