"""The helper's answer as a source like any other."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete

from policyserve import nests, spaces
from policyserve.checkpoints.base import AgentMapping, Checkpoint, ModuleSummary
from policyserve.checkpoints.onnx.batching import choose_graph, fed_with
from policyserve.checkpoints.onnx.check import is_close
from policyserve.checkpoints.readers.new_stack.chains import Chain, merge, raw_filters
from policyserve.checkpoints.readers.old_stack import pipeline
from policyserve.checkpoints.readers.old_stack.action_rules import default_rule
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.graphs.models import flat_size
from policyserve.checkpoints.remedies import IncurableError
from policyserve.checkpoints.rllib.env_samples import Sample
from policyserve.checkpoints.rllib.given_types import as_given
from policyserve.checkpoints.rllib.releases import release_of
from policyserve.checkpoints.rllib.sampling import rules_of_release
from policyserve.envs import EnvSpec
from policyserve.errors import ActionError, CheckpointError, InputError, UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy import old_transforms as old
from policyserve.policy import transforms as t
from policyserve.policy.distributions import Distribution, EpsilonGreedy, ReadActions
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import LOGITS, Q_VALUES, STATE_IN
from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, choose_device, feeds
from policyserve.policy.old_transforms import FeedPast
from policyserve.policy.state.memory import History
from policyserve.spaces import MASK_KEY, Space
from policyserve.storage import Location
from policyserve.verification.comparison import compare
from policyserve.verification.recordings import Recording

_MATCHED_COLUMNS, _TRIED_ROWS = 32, 64
_GREEDY_ONLY = "Its graph holds the greedy action alone, and not the distribution."


class HandedOverCheckpoint(Checkpoint):
    def __init__(self, location: Location, answer: dict[str, Any], recording: Recording) -> None:
        self._answer, self._recording, self.location = answer, recording, location
        self.format, self.algorithm = answer["format"], answer["algorithm"]
        self.ray_version, self.multi_agent = answer["ray_version"], answer["multi_agent"]
        self.module_ids = tuple(answer["modules"])
        self._release = release_of(answer["ray_version"])
        env = answer["env"] or {"name": None, "config": {}}
        rules = rules_of_release(self.format, self.ray_version, answer["sampling"])
        self.env = self.trained_env = EnvSpec(env["name"], env["config"], rules=rules)

    def summarize(self, module_id: str) -> ModuleSummary:
        module = self._answer["modules"][module_id]
        chain = self._chain(module)
        return ModuleSummary(
            network=module["network"],
            observation_space=chain.observation_space,
            action_space=chain.action_space,
            transforms=[step.describe() for step in (*chain.before_network, *chain.after_network)],
        )

    def agent_mapping(self) -> AgentMapping:
        raise CheckpointError("The policy_mapping_fn stays in the interpreter that ran it.")

    def fixed_agents(self) -> dict[str, str] | None:
        agents: dict[str, str] | None = self._answer["agents"]
        return agents

    def _build(self, module_id: str, device: str, runtime: str) -> PolicyFunction:
        if runtime == "torch":
            raise InputError("runtime: with --python, the network comes as a graph. Use auto.")
        try:
            return self._function(module_id, *choose_device(device))
        except (UnsupportedError, ActionError) as error:
            raise IncurableError(
                f"RLlib {self.ray_version} plays {self.location}, but {module_id} cannot be "
                f"made a bundle: {str(error).rstrip('.')}."
            ) from error

    def _function(self, module_id: str, device: str, notes: list[str]) -> PolicyFunction:
        module = self._answer["modules"][module_id]
        if "refusal" in module:
            raise UnsupportedError(module["refusal"])
        chain, rows = self._as_given(module_id, self._chain(module)), module["rows"]
        state = {
            name.removeprefix(f"{STATE_IN}."): column[0]
            for name, column in rows.items()
            if name.startswith(f"{STATE_IN}.")
        }
        act, takes_batches = choose_graph(module["act"], rows, module["expected"])
        if module.get("gives_q_values"):
            act.graph.node.add(op_type="Identity", input=[LOGITS], output=[Q_VALUES])
            act.graph.output[0].name = Q_VALUES
        fed = _example_feeds(chain, state)
        used, value = {each.name.partition(".")[0] for each in act.graph.input}, None
        with suppress(KeyError, UnsupportedError):  # acting needs no critic
            critic, _ = choose_graph(module["value"], rows, module["expected_value"])
            value = fed_with(critic, fed)
            used |= {each.name.partition(".")[0] for each in critic.graph.input}
        before = [s for s in chain.before_network if not isinstance(s, FeedPast) or s.key in used]
        graphs = Graphs(fed_with(act, fed), value)
        rule, observations = self._rule(module, chain.action_space), chain.observation_space
        assemble = partial(
            PolicyFunction,
            observation_space=observations,
            action_space=chain.action_space,
            network=OnnxNetwork(graphs, state, device),
            distribution=rule,
            action_transforms=chain.after_network,
            algorithm=self.algorithm,
            cannot_explore=_GREEDY_ONLY if module["leaves"] else module["cannot_explore"],
            notes=[*notes, *_notes(module_id, module, takes_batches)],
            masked=_obeys_mask(self._recording.only([module_id]), chain),
        )
        samples = None
        try:
            trial = assemble(input_transforms=before, version="")
            trial(trial.example_batch(_TRIED_ROWS))
        except ActionError:  # such as a logarithm of what the env never makes negative
            samples = _first_observations(self._recording.only([module_id]), observations)
        candidates = [
            assemble(
                samples=samples,
                input_transforms=steps,
                version=fingerprint([chain.settings(), steps, rule, state, graphs.act]),
            )
            for steps in _with_each_lag(before)
        ]
        return self._choose(module_id, candidates, module["expected"])

    def _chain(self, module: dict[str, Any]) -> Chain:
        chains = {}
        for agent, own in module["agents"].items():
            observations, actions = map(spaces.from_json, own["spaces"])
            before, space = list[t.Transform](), observations
            for step in own["before"]:
                before += pipeline.counting(space, self._release) * (step["name"] == "preprocess")
                for transform in _transforms(step, space, actions):
                    before.append(transform)
                    space = transform.output_space(space)
            if before and isinstance(before[-1], t.FixInput):
                before.pop()
            after = self._scaling(module["scaling"], actions)
            chains[agent] = Chain(observations, actions, before, after, space)
        return merge(chains)

    def _as_given(self, module_id: str, chain: Chain) -> Chain:
        if self.format != "old API stack" and not self.multi_agent:
            return chain
        real = [each for each in self._recording.only([module_id]).episodes if not each.drawn]
        samples = [Sample(s.agent, not s.step, s.observation) for each in real for s in each.steps]
        space, casts_back = chain.observation_space, self._release >= (1, 10)
        given = as_given(space, samples.copy, raw_filters(chain), casts_back=casts_back)
        return replace(chain, observation_space=given.space)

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
        self, module_id: str, candidates: list[PolicyFunction], expected: Array
    ) -> PolicyFunction:
        """By the network's outputs: equal actions prove little, if it seldom changes its action."""
        recording = self._recording.only([module_id])
        columns = slice(None, None, 1 + expected.shape[1] // _MATCHED_COLUMNS)
        expected = expected[:, columns]

        def share_matched(function: PolicyFunction) -> float:
            assert isinstance(function.network, OnnxNetwork)
            listener = _Listener(function.network.graphs, function.network.initial_state)
            if not compare(recording, {module_id: replace(function, network=listener)}):
                return -1  # the caller's comparison shows where it differs
            heard = np.concatenate(listener.heard)[:, columns]
            found = [is_close(heard, np.broadcast_to(row, heard.shape)).any() for row in expected]
            return float(np.mean(found))

        shares = list(map(share_matched, candidates))
        # RLlib also calls the network for an agent that then leaves without acting.
        if 0 <= max(shares) < 0.9:
            raise UnsupportedError("something that is not handed over changes its network's input")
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


def _transforms(step: dict[str, Any], space: Space, actions: Space) -> Iterator[t.Transform]:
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
            yield old.NormalizeParts(tuple(part and t.Normalize(**part) for part in each))
        case {"name": "flatten", "drop": drop}:
            yield t.Flatten(space, drop)
        case {"name": "add_previous"}:
            yield t.AddPrevious(actions, step["actions"], step["rewards"])
        case {"name": name, **fields}:
            fields |= {k: np.asarray(v) for k, v in fields.items() if isinstance(v, np.generic)}
            plain = (t.Normalize, old.NormalizeAsFloat, t.StackFrames, t.FixInput, FeedPast)
            yield {cls.name: cls for cls in plain}[name](**fields)


def _example_feeds(chain: Chain, state: dict[str, Array]) -> dict[str, Array]:
    """What the graph will be fed, for the types and shapes."""
    observations = spaces.examples(chain.observation_space, 1)
    agents = [agent for step in chain.before_network for agent in step.agents][:1]
    turn = t.Turn(observations, 1, History(np.zeros(1, np.int64)), agents or None, None)
    turn.state = {name: leaf[None] for name, leaf in state.items()}
    for step in chain.before_network:
        step.apply(turn)
    return feeds(turn.network_inputs())


def _first_observations(recording: Recording, space: Space) -> Nest:
    firsts = [episode.steps[0].observation for episode in recording.episodes[:3]]
    parts = spaces.structure(space)
    return nests.map_leaves(lambda part, *rows: np.array(rows, part.dtype), parts, *firsts)


def _obeys_mask(recording: Recording, chain: Chain) -> bool:
    observations, actions = chain.observation_space, chain.action_space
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
