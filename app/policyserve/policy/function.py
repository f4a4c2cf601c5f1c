"""The policy function: the one path from observations to actions, whoever calls it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from policyserve import nests, spaces
from policyserve.errors import ActionError, InputError, PolicyServeError, summarize
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.distributions import (
    Categorical,
    Distribution,
    MultiCategorical,
    log_softmax,
    split,
)
from policyserve.policy.drift import TrainingRange
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.guards import Guards
from policyserve.policy.networks.network import (
    ACTIONS,
    LOG_PROB,
    LOGITS,
    Q_VALUES,
    STATE_OUT,
    VALUE,
    Network,
)
from policyserve.policy.noise import Noise
from policyserve.policy.state.memory import History, Lookback, MemoryLayout
from policyserve.policy.transforms import PerAgent, RowMap, Transform, Turn
from policyserve.policy.unsquashing import bounds_of, to_module_actions
from policyserve.policy.versions import known_versions
from policyserve.spaces import Space

ACTION_PROBABILITIES = "action_probabilities"
"""For datasets: under the rule that really chose the action, so one-hot when it was greedy."""

# torch and ONNX Runtime tell it only in their messages.
_NO_MEMORY = re.compile(r"out of memory|(can't|cannot|failed to) allocate memory|bad_alloc", re.I)


@dataclass(eq=False, kw_only=True)
class PolicyFunction:
    """Maps a Batch to a PolicyOutput and keeps nothing. Building one proves that it can act."""

    observation_space: Space
    action_space: Space
    input_transforms: Sequence[Transform]
    network: Network
    distribution: Distribution | None
    """None where the network chooses the actions itself."""
    action_transforms: Sequence[Transform]
    version: str
    earlier_versions: tuple[str, ...] = ()
    algorithm: str
    masked: bool = False
    """Whether the network obeys the observation's `action_mask`."""
    cannot_explore: str | None = None
    """Why `explore` is refused, if it is."""
    notes: Sequence[str] = ()
    """What the user should be told, such as why the runtime is torch."""
    random_when_greedy: bool = False
    joint: bool = False
    """Whether one agent's action depends on what the others observe at the same step."""
    needs_all_agents: str | None = None
    """Why it cannot act for one agent alone, if it cannot."""
    samples: Nest = None
    """A batch of observations that it can act on, where made-up ones would not do."""
    assumes_order: bool = False
    """Whether a Dict's parts are taken to have come in the space's order, for want of the env."""
    guards: Guards | None = None

    lookback: Lookback = field(init=False)
    agents: tuple[str, ...] = field(init=False)
    """The agents that it tells apart; empty if it needs no `agent_id`."""
    includes: tuple[str, ...] = field(init=False)
    memory: MemoryLayout | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        transforms = [*self.input_transforms, *self.action_transforms]
        self.lookback = reduce(Lookback.covering, (t.lookback for t in transforms), Lookback())
        self.agents = max((transform.agents for transform in transforms), key=len, default=())
        self.includes = self._find_includes()
        turn = self.trial_step()
        given = nests.take(turn.actions, 0) if self.guards and self.guards.remembers else None
        state = self.network.initial_state
        if any(self.lookback) or state or given is not None:
            self.memory = MemoryLayout(
                self.lookback, turn.observations, turn.module_actions, state, given
            )

    def __call__(self, batch: Batch, turn: Turn | None = None) -> PolicyOutput:
        """`turn` is given where it has been through the network already, with other agents'."""
        if self.guards:
            self.guards.check(batch.observations)
        if batch.prev_actions:
            batch = self.after_prev_actions(batch)
        turn = turn or self.begin(batch)
        self._play(turn, VALUE in batch.include)
        history, memory = turn.history, None
        if self.memory is not None and history is not None:
            memory = self.memory.remember(
                history, turn.observations, turn.module_actions, turn.outputs.get(STATE_OUT)
            )
        included = {name: self._include(name, turn) for name in batch.include}
        outcome = PolicyOutput(
            turn.actions, turn.module_actions, memory, included, unfiltered=turn.unfiltered
        )
        if self.guards and self.guards.limits_actions:
            self._limit(self.guards, batch, outcome)
        return outcome

    @property
    def reads_prev_action(self) -> bool:
        return bool(self.lookback.actions or (self.guards and self.guards.remembers))

    def guarded(self, given: Mapping[str, Any]) -> "PolicyFunction":
        guards = Guards(given, self.observation_space, self.action_space)
        if not (guards.limits_actions or guards.strict):
            return self
        if guards.limits_actions and self.masked:
            raise InputError(
                "guards: the actions of a masked policy cannot be limited, since the nearest one "
                "that is allowed may be masked. Put the limits into the action mask."
            )
        known = known_versions(self).map(lambda it: fingerprint([it, guards.settings()]))
        return replace(self, guards=guards, version=known.current, earlier_versions=known.earlier)

    def begin(self, batch: Batch) -> Turn:
        history = state = None
        if self.memory is not None:
            assert batch.memory is not None
            history, state = self.memory.recall(batch.memory, batch.prev_rewards)
        observations, seeds = batch.observations, batch.seeds
        return Turn(
            observations, batch.size, history, batch.agents, seeds, state, batch.greedy_seeds
        )

    def example_batch(self, count: int, seed: int = 0) -> Batch:
        """First steps of made-up episodes, for warm-up and for probes."""
        return Batch(
            spaces.examples(self.observation_space, count, seed, self.samples),
            count,
            self.memory.initial(count) if self.memory else None,
            np.random.default_rng(seed).normal(size=count),
            [self.agents[(seed + i) % len(self.agents)] for i in range(count)]
            if self.agents
            else None,
        )

    def drift(self, batch: Batch, outcome: PolicyOutput) -> int:
        """How many of the observations lie outside the range of training."""
        return self._range.count_outside(batch, outcome.unfiltered)

    @cached_property
    def _range(self) -> TrainingRange:
        return TrainingRange(self.observation_space, self.input_transforms)

    def describe_transforms(self) -> list[str]:
        steps = (*self.input_transforms, *self.action_transforms, self.guards)
        return [step.describe() for step in steps if step is not None]

    def after_prev_actions(self, batch: Batch) -> Batch:
        """With the memory as it would be, had the policy itself done what was done."""
        if not (batch.prev_actions and self.reads_prev_action):
            return batch
        assert self.memory and batch.memory is not None
        memory = batch.memory.copy()
        for row, done in enumerate(batch.prev_actions):
            if done is not None:
                record, agents = memory[row : row + 1], batch.agents and [batch.agents[row]]
                reads = self.lookback.actions and record["step"][0]
                if reads and not self._gave(record, done, agents):
                    own = to_module_actions(bounds_of(self.action_transforms), done, agents)
                    self.memory.replace_last_actions(record, own)
                self.memory.keep_given(record, done)
        return replace(batch, memory=memory)

    def _gave(self, record: Array, action: Nest, agents: Sequence[str] | None) -> bool:
        """Whether that was its own answer. Then it reads it unclipped, as it did in training."""
        assert self.memory is not None
        if self.guards and self.guards.remembers:
            given = self.memory.last_given(record)[0]
        else:
            turn = Turn(None, 1, None, agents, None)
            turn.actions = turn.module_actions = self.memory.last_actions(record)
            for transform in self.action_transforms:
                if isinstance(transform, RowMap | PerAgent):
                    transform.apply(turn)
            given = self.guards.limit(turn.actions, None, None)[0] if self.guards else turn.actions
        pairs = zip(nests.leaves(given), nests.leaves(action), strict=True)
        return all(np.array_equal(own.astype(done.dtype), done) for own, done in pairs)

    def _limit(self, guards: Guards, batch: Batch, outcome: PolicyOutput) -> None:
        layout = self.memory if guards.remembers else None
        last, steps = layout.last_given(batch.memory) if layout else (None, None)
        if steps is not None and batch.prev_actions:  # even an episode's first step then has a last
            steps = steps + np.array([it is not None for it in batch.prev_actions])
        outcome.own_actions = outcome.actions
        outcome.actions, outcome.interventions = guards.limit(outcome.actions, last, steps)
        if layout:
            layout.keep_given(outcome.memory, outcome.actions)

    def _play(self, turn: Turn, want_value: bool) -> None:
        try:
            if not turn.outputs:
                for transform in self.input_transforms:
                    transform.apply(turn)
                turn.outputs = self.network.run(turn.network_inputs(), turn.seeds, want_value)
            self._choose(turn)
            for transform in self.action_transforms:
                transform.apply(turn)
        except Exception as error:
            if _is_out_of_memory(error):  # the machine's fault, not the input's
                raise MemoryError(summarize(error)) from error
            if isinstance(error, PolicyServeError):
                raise
            raise ActionError(f"The policy failed on this input: {summarize(error)}") from error
        if turn.actions is None:
            turn.actions = turn.module_actions
        for leaf in nests.leaves(turn.actions):
            if leaf.dtype.kind == "f" and not nests.all_true(np.isfinite(leaf)):
                raise _not_finite()

    def _choose(self, turn: Turn) -> None:
        logits = turn.outputs.get(LOGITS)
        # Minus infinity is how some networks mask an action; the row's maximum is still finite.
        suspect = isinstance(logits, np.ndarray) and not nests.all_true(np.isfinite(logits))
        if suspect and not np.isfinite(turn.outputs[LOGITS].max(axis=-1)).all():
            raise _not_finite()
        if self.distribution is None:
            turn.module_actions = turn.outputs[ACTIONS]
        elif turn.seeds is None:
            turn.module_actions = self.distribution.greedy(turn.outputs[LOGITS])
        else:
            turn.module_actions, turn.outputs[LOG_PROB] = self.distribution.sample(
                turn.outputs[LOGITS], Noise(turn.seeds)
            )

    def _include(self, name: str, turn: Turn) -> Nest:
        rule, outputs = self.distribution, turn.outputs
        if name == "log_prob":
            if turn.seeds is not None:
                return outputs[LOG_PROB].astype(np.float32)
            log_probs = outputs[LOG_PROB] if rule is None else np.zeros(turn.size, np.float32)
            if self.random_when_greedy:  # the greedy rule's 0 leaves out the draws before it
                log_probs = np.where(log_probs == 0, np.nan, log_probs)
            return log_probs.astype(np.float32)
        if name == "probabilities":
            if isinstance(rule, MultiCategorical):
                return tuple(_softmax(part) for part in split(outputs[LOGITS], rule.sizes))
            return _softmax(outputs[Q_VALUES if Q_VALUES in outputs else LOGITS])
        if name == ACTION_PROBABILITIES:
            assert isinstance(rule, Categorical)
            if turn.seeds is not None:
                return np.exp(rule.sampling_log_probs(outputs[LOGITS])).astype(np.float32)
            if self.random_when_greedy:
                return np.full(outputs[LOGITS].shape, np.nan, np.float32)
            chosen = np.zeros(outputs[LOGITS].shape, np.float32)
            chosen[np.arange(turn.size), turn.module_actions] = 1
            return chosen
        return outputs[name]

    def _find_includes(self) -> tuple[str, ...]:
        rule, extras = self.distribution, self.network.extras
        # A user's connector may replace the action, and then no probability of it is known.
        rule_decides = all(isinstance(t, RowMap | PerAgent) for t in self.action_transforms)
        offered = {
            "probabilities": isinstance(rule, Categorical | MultiCategorical) or Q_VALUES in extras,
            "log_prob": rule_decides and (rule is not None or LOG_PROB in extras),
            Q_VALUES: Q_VALUES in extras,
            VALUE: VALUE in extras,
            ACTION_PROBABILITIES: rule_decides and isinstance(rule, Categorical),
        }
        return tuple(name for name, available in offered.items() if available)

    def trial_step(self) -> Turn:
        batch = self.example_batch(1)
        turn = Turn(batch.observations, 1, History(np.zeros(1, np.int64)), batch.agents, None)
        turn.state = nests.map_leaves(lambda leaf: leaf[None].copy(), self.network.initial_state)
        self._play(turn, want_value=False)
        return turn


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Also where a connector's failure was wrapped in an error of ours."""
    if isinstance(error, PolicyServeError):
        return _is_out_of_memory(error.__cause__)
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _softmax(logits: Array) -> Array:
    return np.exp(log_softmax(logits)).astype(np.float32)


def _not_finite() -> ActionError:
    return ActionError(
        "The network's output is not finite, so no action is given. The observation is far "
        "outside what it was trained on, or training diverged."
    )
