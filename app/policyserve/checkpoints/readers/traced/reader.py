"""Read the networks that the helper traced in the owner's Python, as a source like any other."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete

from policyserve import nests, spaces
from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.assembly import assemble
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.onnx.batching import choose_graph, fed_with
from policyserve.checkpoints.onnx.check import is_close
from policyserve.checkpoints.plan import GraphSource, ModulePlan
from policyserve.checkpoints.readers.new_stack.connectors import merge, raw_filters
from policyserve.checkpoints.readers.old_stack import pipeline
from policyserve.checkpoints.readers.old_stack.action_rules import default_rule
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.graphs.models import flat_size
from policyserve.checkpoints.recordings import Recording
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.env_samples import Sample
from policyserve.checkpoints.training.given_types import as_given
from policyserve.checkpoints.training.releases import release_of
from policyserve.checkpoints.training.sampling import rules_of_release
from policyserve.envs import EnvSpec
from policyserve.errors import (
    ActionError,
    IncurableError,
    UnsupportedError,
)
from policyserve.nests import Array, Nest
from policyserve.policy import old_stack_transforms as old
from policyserve.policy import transforms as t
from policyserve.policy.distributions import Distribution, EpsilonGreedy, ReadActions
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import LOGITS, Q_VALUES, STATE_IN
from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, feeds
from policyserve.policy.old_stack_transforms import FeedPast
from policyserve.policy.state.memory import History
from policyserve.spaces import MASK_KEY, Space
from policyserve.storage import Location

_MATCHED_COLUMNS, _TRIED_ROWS = 32, 64
_GREEDY_ONLY = "Its graph holds the greedy action alone, and not the distribution."


Repeats = Callable[[Recording, dict[str, PolicyFunction]], object]
"""True if the modules choose the recording's actions."""


def read_traced(
    folder: Location,
    options: SourceOptions,
    answer: dict[str, Any],
    recording: Recording,
    repeats: Repeats,
) -> Checkpoint:
    env = answer["env"] or {"name": None, "config": {}}
    rules = rules_of_release(answer["format"], answer["ray_version"], answer["sampling"])
    return Checkpoint(
        location=folder,
        options=options,
        planner=_Planner(folder, answer, recording, repeats),
        agents=AgentMap(
            modules=tuple(answer["modules"]),
            multi_agent=answer["multi_agent"],
            stated=answer["agents"],
        ),
        trained_format=answer["format"],
        algorithm=answer["algorithm"],
        ray_version=answer["ray_version"],
        trained_env=(played := EnvSpec(env["name"], env["config"], rules=rules)),
        chosen_env=played,
    )


class _Planner:
    def __init__(
        self, folder: Location, answer: dict[str, Any], recording: Recording, repeats: Repeats
    ) -> None:
        self._folder, self._answer, self._recording = folder, answer, recording
        self._repeats, self._release = repeats, release_of(answer["ray_version"])

    def __call__(self, module_id: str, _run_code: bool) -> ModulePlan:
        try:
            return self._plan(module_id)
        except (UnsupportedError, ActionError) as error:
            raise IncurableError(
                f"RLlib {self._answer['ray_version']} plays {self._folder}, but {module_id} cannot "
                f"be made a bundle: {str(error).rstrip('.')}."
            ) from error

    def _plan(self, module_id: str) -> ModulePlan:
        module, recording = self._answer["modules"][module_id], self._recording.only([module_id])
        if "refusal" in module:
            raise UnsupportedError(module["refusal"])
        plan, rows = self._as_given(recording, self._transforms(module)), module["rows"]
        state = {
            name.removeprefix(f"{STATE_IN}."): column[0]
            for name, column in rows.items()
            if name.startswith(f"{STATE_IN}.")
        }
        act, takes_batches = choose_graph(module["act"], rows, module["expected"])
        if module.get("gives_q_values"):
            act.graph.node.add(op_type="Identity", input=[LOGITS], output=[Q_VALUES])
            act.graph.output[0].name = Q_VALUES
        fed = _example_feeds(plan, state)
        used, value = {each.name.partition(".")[0] for each in act.graph.input}, None
        with suppress(KeyError, UnsupportedError):  # acting needs no critic
            critic, _ = choose_graph(module["value"], rows, module["expected_value"])
            value = fed_with(critic, fed)
            used |= {each.name.partition(".")[0] for each in critic.graph.input}
        before = [s for s in plan.input_transforms if not isinstance(s, FeedPast) or s.key in used]
        graphs, rule = Graphs(fed_with(act, fed), value), self._rule(module, plan.action_space)
        whole = plan.around_network()

        def candidate(steps: list[t.Transform]) -> ModulePlan:
            version = partial(fingerprint, [whole, steps, rule, state, graphs.act])
            source = GraphSource(lambda: graphs, state, version)
            return replace(plan, input_transforms=steps, network=source)

        plan = replace(
            plan,
            network_name=module["network"],
            rule=rule,
            cannot_explore=_GREEDY_ONLY if module["leaves"] else module["cannot_explore"],
            notes=list(_notes(module_id, module, takes_batches)),
            masked=_obeys_mask(recording, plan),
        )
        try:
            trial = assemble(candidate(before), "cpu", "onnx")
            trial(trial.example_batch(_TRIED_ROWS))
        except ActionError:  # such as a logarithm of what the env never makes negative
            plan = replace(plan, samples=_first_observations(recording, plan.observation_space))
        candidates = list(map(candidate, _with_each_lag(before)))
        return self._choose(module_id, recording, candidates, module["expected"])

    def _transforms(self, module: dict[str, Any]) -> ModulePlan:
        plans = {}
        for agent, own in module["agents"].items():
            observations, actions = map(spaces.from_json, own["spaces"])
            before, space = list[t.Transform](), observations
            for step in own["before"]:
                before += pipeline.counting(space, self._release) * (step["name"] == "preprocess")
                for transform in _read_step(step, space, actions):
                    before.append(transform)
                    space = transform.output_space(space)
            if before and isinstance(before[-1], t.FixInput):
                before.pop()
            after = self._scaling(module["scaling"], actions)
            plans[agent] = ModulePlan(
                observation_space=observations,
                action_space=actions,
                input_transforms=before,
                action_transforms=after,
            )
        return merge(plans)

    def _as_given(self, recording: Recording, plan: ModulePlan) -> ModulePlan:
        if self._answer["format"] != "old API stack" and not self._answer["multi_agent"]:
            return plan
        real = [each for each in recording.episodes if not each.drawn]
        samples = [Sample(s.agent, not s.step, s.observation) for each in real for s in each.steps]
        space, casts_back = plan.observation_space, self._release >= (1, 10)
        given = as_given(space, samples.copy, raw_filters(plan), casts_back=casts_back)
        return replace(plan, observation_space=given.space)

    def _scaling(self, flags: dict[str, Any], actions: Space) -> list[t.Transform]:
        names = flags.get("connectors")
        policy = SavedPolicy(
            release=self._release,
            config=flags,
            weights={},
            connectors=None if names is None else [(name, None) for name in names],
        )
        return pipeline.action_transforms(policy, actions)

    def _rule(self, module: dict[str, Any], actions: Space) -> Distribution:
        if module["leaves"]:
            return ReadActions(actions, *zip(*module["leaves"], strict=True))
        if module.get("gives_q_values"):
            return EpsilonGreedy(None)
        return default_rule(actions, self._release)[0]

    def _choose(
        self, module_id: str, recording: Recording, candidates: list[ModulePlan], expected: Array
    ) -> ModulePlan:
        """By the network's outputs: equal actions prove little, if it seldom changes its action."""
        columns = slice(None, None, 1 + expected.shape[1] // _MATCHED_COLUMNS)
        expected = expected[:, columns]

        def share_matched(plan: ModulePlan) -> float:
            function = assemble(plan, "cpu", "onnx")
            assert isinstance(function.network, OnnxNetwork)
            listener = _Listener(function.network.graphs, function.network.initial_state)
            if not self._repeats(recording, {module_id: replace(function, network=listener)}):
                return -1  # the caller's comparison shows where it differs
            heard = np.concatenate(listener.heard)[:, columns]
            found = [is_close(heard, np.broadcast_to(row, heard.shape)).any() for row in expected]
            return float(np.mean(found))

        shares = list(map(share_matched, candidates))
        # RLlib also calls the network for an agent that then leaves without acting.
        if 0 <= max(shares) < 0.9:
            raise UnsupportedError("something that was not traced changes its network's input")
        return candidates[shares.index(max(shares))]


class _Listener(OnnxNetwork):
    def __init__(self, graphs: Graphs, initial_state: dict[str, Nest]) -> None:
        super().__init__(graphs, initial_state)
        self.heard: list[Array] = []

    def run(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        outputs = super().run(inputs, seeds, want_value)
        self.heard.append(outputs[LOGITS])
        return outputs


def _with_each_lag(steps: list[t.Transform]) -> Iterator[list[t.Transform]]:
    """RLlib's connectors read past actions and rewards a step too early, in a ring buffer."""

    def readings(step: t.Transform) -> list[t.Transform]:
        if not isinstance(step, FeedPast) or step.source == t.OBSERVATIONS:
            return [step]
        early = tuple(age + 1 for age in step.ages)
        wrapped = tuple(age % max(step.ages) + 1 for age in step.ages)
        return [replace(step, ages=ages) for ages in dict.fromkeys([step.ages, early, wrapped])]

    return map(list, product(*map(readings, steps)))


def _read_step(step: dict[str, Any], space: Space, actions: Space) -> Iterator[t.Transform]:
    match step:
        case {"name": "preprocess", "parts": centred}:
            parts = nests.named_leaves(spaces.structure(space), "")
            sizes = {path: flat_size(part) for path, part in parts.items()}
            ends = dict(zip(sizes, np.cumsum(list(sizes.values())), strict=True))
            order = np.concatenate([np.arange(ends[p] - sizes[p], ends[p]) for p in centred])
            ram = np.flatnonzero(np.repeat(list(centred.values()), [sizes[p] for p in centred]))
            yield t.Flatten(space)
            yield from [old.Reorder(order)] if list(centred) != list(parts) else []
            yield from [old.CentreBytes(ram)] if len(ram) else []
        case {"name": "normalize_parts", "parts": each}:
            yield t.NormalizeParts(tuple(part and t.Normalize(**part) for part in each))
        case {"name": "flatten", "drop": drop}:
            yield t.Flatten(space, drop)
        case {"name": "add_previous"}:
            yield t.AddPrevious(actions, step["actions"], step["rewards"])
        case {"name": name, **fields}:
            fields |= {k: np.asarray(v) for k, v in fields.items() if isinstance(v, np.generic)}
            plain = (t.Normalize, old.NormalizeAsFloat, t.StackFrames, t.FixInput, FeedPast)
            yield {cls.name: cls for cls in plain}[name](**fields)


def _example_feeds(plan: ModulePlan, state: dict[str, Array]) -> dict[str, Array]:
    """What the graph will be fed, for the types and shapes."""
    observations = spaces.examples(plan.observation_space, 1)
    agents = [agent for step in plan.input_transforms for agent in step.agents][:1]
    turn = t.Turn(observations, 1, History(np.zeros(1, np.int64)), agents or None, None)
    turn.state = {name: leaf[None] for name, leaf in state.items()}
    for step in plan.input_transforms:
        step.apply(turn)
    return feeds(turn.network_inputs())


def _first_observations(recording: Recording, space: Space) -> Nest:
    firsts = [episode.steps[0].observation for episode in recording.episodes[:3]]
    parts = spaces.structure(space)
    return nests.map_leaves(lambda part, *rows: np.array(rows, part.dtype), parts, *firsts)


def _obeys_mask(recording: Recording, plan: ModulePlan) -> bool:
    observations, actions = plan.observation_space, plan.action_space
    if not (isinstance(observations, Dict) and isinstance(actions, Discrete)):
        return False
    steps = [step for episode in recording.episodes for step in episode.steps]
    return (
        getattr(observations.get(MASK_KEY), "shape", None) == (actions.n,)
        and all(step.observation[MASK_KEY][step.action] for step in steps)
        and not all(np.all(step.observation[MASK_KEY]) for step in steps)
    )


def _notes(module_id: str, module: dict[str, Any], takes_batches: bool) -> Iterator[str]:
    if module.get("branches"):
        yield (
            f"{module_id} branches on its data in Python, at {', '.join(module['branches'])}. The "
            "graph holds the ways that the reference took, and gives an error for any other."
        )
    if not takes_batches:
        yield f"The graph of {module_id} works through a batch row by row, which is slower."
