"""Run a Policy's own greedy step on tensors that are being traced, in each of its frameworks."""

from __future__ import annotations

import sys
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

import tree

from ..failures import Refusal
from ..patching import replaced
from .passes import LOGITS, VALUE, ForwardPass, renested, state_name


def shifts(view: Any) -> Any:
    """Which steps a view requirement looks at: a number, or a list of them."""
    if isinstance(view.shift, str):
        first, last, *stride = map(int, view.shift.split(":"))
        return list(range(first, last + 1, *stride))
    return view.shift


class PolicyPasses:
    def __init__(
        self, policy: Any, batch: dict[str, Any], rows: dict[str, Any], logits: str | None
    ) -> None:
        """`logits` names the policy's output that the graph gives. None stands for the action."""
        self._policy, self._rows, self._logits = policy, rows, logits
        self._columns = {k: v for k, v in batch.items() if not k.startswith("state_in_")}
        self._states = len(batch) - len(self._columns)

    def graphs(self) -> dict[str, Any]:
        policy = self._policy

        def greedy(*, action_distribution: Any, **_: Any) -> tuple[Any, Any]:
            return action_distribution.deterministic_sample(), None

        # A Policy around an RLModule has no exploration, and is greedy by itself.
        with replaced(policy.exploration or SimpleNamespace(), get_exploration_action=greedy):
            if policy.config["framework"] == "torch":
                from . import torch_graphs

                self._ops: Any = torch_graphs
                return torch_graphs.graphs(ForwardPass(self._rows, self._in_torch))
            from . import tf_graphs

            self._ops = tf_graphs
            is_graph = getattr(policy, "_sess", None) is not None
            found = self._of_session() if is_graph else self._of_eager()
        kinds = {kind for each in found.values() for kind in each}
        return {k: {size: each[k] for size, each in found.items() if k in each} for k in kinds}

    def _of_eager(self) -> dict[str, Any]:
        found = {"row": self._ops.from_function(ForwardPass(self._rows, self._in_eager), 1)}
        with suppress(Exception):  # RLlib's own step needs to know the size of the batch
            found["batch"] = self._ops.from_function(ForwardPass(self._rows, self._in_keras), None)
        return found

    def _of_session(self) -> dict[str, Any]:
        policy, ops = self._policy, self._ops
        fixed = {policy._is_exploring: False, policy._is_training: False, policy._timestep: 0}
        with policy._sess.graph.as_default():
            given = {**getattr(policy, "_input_dict", {}), "obs": policy._obs_input}
            inputs = {
                ".".join(map(str, (key, *path))): leaf
                for key in self._columns
                if key in given
                for path, leaf in tree.flatten_with_path(given[key])
            }
            inputs.update((state_name("in", i), s) for i, s in enumerate(policy._state_inputs))
            extras = {**policy.extra_compute_action_fetches(), LOGITS: policy._dist_inputs}
            outputs = self._outputs(inputs, policy._sampled_action, policy._state_outputs, extras)
            if not self._states:
                with suppress(ops.LoopError):
                    return {"row": ops.from_graph(policy._sess, inputs, outputs, fixed)}
            inputs = {
                name: ops.tf1.placeholder(rows.dtype, (None, *rows.shape[1:]))
                for name, rows in self._rows.items()
            }
            with ops.unrolled():
                outputs = self._in_keras(inputs)
            return {"row": ops.from_graph(policy._sess, inputs, outputs, fixed)}

    def _in_torch(self, tensors: dict[str, Any]) -> dict[str, Any]:
        import torch

        policy, (batch, _) = self._policy, self._batch(tensors)
        step = policy._compute_action_helper

        def with_traced_lengths(input_dict: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._states:
                states, _, *rest = arguments
                first = tensors[state_name("in", 0)]
                lengths = torch.ones_like(first.reshape(first.shape[0], -1)[:, 0]).long()
                arguments = (states, lengths, *rest)
            return step(input_dict, *arguments, **keywords)

        unconverted = dict.fromkeys(("convert_to_numpy", "convert_to_non_torch_type"), lambda x: x)
        with ExitStack() as stack:
            stack.enter_context(replaced(policy, _compute_action_helper=with_traced_lengths))
            for name, module in list(sys.modules.items()):
                if name.startswith("ray.rllib.policy."):
                    stack.enter_context(replaced(module, **unconverted))
            results = type(policy).compute_actions_from_input_dict(policy, batch, explore=False)
        return self._outputs(tensors, *results)

    def _in_eager(self, tensors: dict[str, Any]) -> dict[str, Any]:
        policy, (batch, states) = self._policy, self._batch(tensors)
        step = getattr(policy, "_compute_actions_helper", None) or policy._compute_action_helper
        return self._outputs(tensors, *step(batch, states, None, False, 0))

    def _in_keras(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The model alone, as a policy with no action_distribution_fn calls it."""
        tf, policy, (batch, states) = self._ops.tf, self._policy, self._batch(tensors)
        lengths = tf.ones(tf.shape(states[0])[:1], tf.int32) if states else None
        logits, states = policy.model(batch, states, lengths)
        extras = {LOGITS: logits, "q_values": logits}
        with suppress(Exception):
            extras["vf_preds"] = policy.model.value_function()
        if self._logits:
            return self._outputs(tensors, None, states, extras)
        actions = policy.dist_class(logits, policy.model).deterministic_sample()
        return self._outputs(tensors, actions, states, extras)

    def _batch(self, tensors: dict[str, Any]) -> tuple[Any, list[Any]]:
        from ray.rllib.policy.sample_batch import SampleBatch

        states = [tensors[state_name("in", index)] for index in range(self._states)]
        batch = SampleBatch({"obs": [0]})  # it would ask each column for its length
        dict.update(batch, {k: renested(v, k, tensors) for k, v in self._columns.items()})
        dict.update(batch, {f"state_in_{index}": state for index, state in enumerate(states)})
        return batch, states

    def _outputs(
        self, tensors: dict[str, Any], actions: Any, states: list[Any], extras: dict[str, Any]
    ) -> dict[str, Any]:
        first = extras[self._logits] if self._logits else self._ops.joined(tree.flatten(actions))
        outputs = {LOGITS: first}
        for index in range(self._states):
            view, state = self._policy.view_requirements[f"state_in_{index}"], states[index]
            looked_at = shifts(view)
            if isinstance(looked_at, list) and looked_at == list(range(-len(looked_at), 0)):
                # Attention looks at a window of its last outputs, so the window is the state.
                window = tensors[state_name("in", index)]
                latest = state if len(state.shape) == len(window.shape) else state[:, None]
                state = self._ops.concatenate([window[:, 1:], latest])
            elif looked_at != -1:
                raise Refusal(f"its model looks at the steps {view.shift} of its own state")
            outputs[state_name("out", index)] = state
        return {**outputs, VALUE: extras["vf_preds"]} if "vf_preds" in extras else outputs
