"""Feed a recording's observations to our policies, and compare each action."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Literal

import numpy as np

from policyserve import nests
from policyserve.checkpoints.recordings import PlayedEpisode, Recording
from policyserve.errors import UnsupportedError
from policyserve.policy.agents.agents import Agents
from policyserve.policy.agents.team import Team
from policyserve.policy.function import PolicyFunction
from policyserve.policy.policy import Policy
from policyserve.wire.steps import Step

TOLERANCE = 1e-4
_TIE = 1e-5
ACTIONS_A_TIE = 100
"""A network that has lost its weights ties at every step, so only rare ties are excused."""


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    seed: int
    step: int
    agent_id: Any
    module_id: str
    observation: Any
    ours: Any
    rllib: Any


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Where our episode loop, given RLlib's actions, met something else than RLlib did."""

    what: str
    seed: int
    step: int
    agent_id: Any
    ours: str
    rllib: str

    @classmethod
    def of(cls, what: str, seed: int, step: int, agent: Any, ours: Any, rllib: Any) -> "Difference":
        ours, rllib = _first_unlike(ours, rllib)
        return cls(what=what, seed=seed, step=step, agent_id=agent, ours=ours, rllib=rllib)


@dataclass(frozen=True, kw_only=True)
class Verification:
    """True in a condition if everything that was compared agreed."""

    episodes: int
    actions: int
    """How many agreed."""
    largest_difference: float
    runtimes: dict[str, str]
    """Of each module that acted."""
    disagreement: Disagreement | None
    """The first one; the comparison stops there."""
    reference: str = "RLlib"
    """Who played the steps, such as `RLlib 2.9.3`."""
    notes: tuple[str, ...] = ()
    """What limits the check, such as observations that came from no env."""
    checked: Literal["episodes", "actions"] = "actions"
    checked_reason: str | None = None
    """Why it is not `episodes`, or what else the comparison of episodes left out."""
    difference: Difference | None = None
    callback_change: str | None = None
    """Set if the difference or the disagreement comes only with the checkpoint's callbacks."""
    task_set_by: str | None = None
    """A callback that sets the env's task in a way that no comparison can show."""
    ties: int = 0

    @property
    def ok(self) -> bool:
        return not (self.disagreement or self.difference or self.task_set_by)

    def __bool__(self) -> bool:
        return self.ok

    def without_callbacks(self, why: str) -> "Verification":
        reason = f"The checkpoint's callbacks could not be run: {why.rstrip('.')}."
        return replace(self, checked="actions", checked_reason=reason)


def compare(recording: Recording, functions: Mapping[str, PolicyFunction]) -> Verification:
    policies = {module_id: Policy(function) for module_id, function in functions.items()}
    agreed, ties, largest = 0, 0, 0.0
    runtimes: dict[str, str] = {}

    def result(episodes: int, disagreement: Disagreement | None) -> Verification:
        tied = [f"At {ties} step(s) two actions tied to within rounding."] if ties else []
        return Verification(
            episodes=episodes,
            actions=agreed,
            largest_difference=largest,
            runtimes=runtimes,
            disagreement=disagreement,
            reference=recording.played_by,
            notes=(*recording.notes(), *tied),
            ties=ties,
        )

    for count, episode in enumerate(recording.episodes, 1):
        states: dict[Any, str | None] = {}
        parted = set()  # agents whose memory now holds the other of two tied actions
        together = _act_together(episode, functions)
        for played in episode.steps:
            if played.agent in parted:
                continue
            policy = policies[played.module_id]
            act = partial(
                policy.act,
                played.observation,
                state=states.get(played.agent),
                prev_reward=played.prev_reward,
                agent_id=played.agent,
                seed=played.seed,
            )
            step = together.get((played.step, played.agent)) or act()
            states[played.agent], runtimes[played.module_id] = step.state, policy.runtime
            difference = action_difference(step.action, played.action)
            if difference <= TOLERANCE:
                agreed, largest = agreed + 1, max(largest, difference)
            elif (
                ties < agreed // ACTIONS_A_TIE
                and not together
                and "probabilities" in functions[played.module_id].includes
                and _is_tie(act(include=["probabilities"]).probabilities, played.action)
            ):
                ties += 1
                parted |= {played.agent} if policy.stateful else set()
            elif played.seed is None and functions[played.module_id].random_when_greedy:
                raise UnsupportedError(
                    f"{played.module_id} draws random numbers even when it does not explore, in a "
                    "place where RLlib's draws cannot be repeated, such as a connector. So its "
                    "actions cannot be compared. Compare its return, with `policyserve evaluate`."
                )
            else:
                disagreement = Disagreement(
                    seed=episode.seed,
                    step=played.step,
                    agent_id=played.agent,
                    module_id=played.module_id,
                    observation=played.observation,
                    ours=step.action,
                    rllib=played.action,
                )
                return result(count, disagreement)
    return result(len(recording.episodes), None)


def _act_together(
    episode: PlayedEpisode, functions: Mapping[str, PolicyFunction]
) -> dict[tuple[int, Any], Step]:
    """By env step and agent. Empty unless some module needs all of a step's agents at once."""
    if not any(function.joint for function in functions.values()):
        return {}
    fixed = {str(played.agent): played.module_id for played in episode.steps}
    team = Team(
        functions=dict(functions), agent_ids=(), fixed=fixed, mapping=None, version="0" * 16
    )
    steps: dict[tuple[int, Any], Step] = {}
    state = None
    for number, group in groupby(episode.steps, lambda played: played.step):
        acting = list(group)
        observations = {played.agent: played.observation for played in acting}
        rewards = {played.agent: played.prev_reward for played in acting}
        last = dict(acting[0].leaving)
        answer = Agents(team).act_agents(
            observations | last, state=state, prev_rewards=rewards, done=list(last)
        )
        steps |= {(number, a): Step(action, None, "") for a, action in answer.actions.items()}
        state = answer.state
    return steps


def _first_unlike(ours: Any, theirs: Any) -> tuple[str, str]:
    """As short texts. Of two arrays too long to show, the first entry that differs."""
    plain = [nests.to_plain(value) for value in (ours, theirs)]
    texts = [value if isinstance(value, str) else reprlib.repr(value) for value in plain]
    if texts[0] == texts[1]:
        mine, other = (nests.named_leaves(value, "") for value in (ours, theirs))
        for name in mine.keys() & other.keys():
            a, b = np.asarray(mine[name]), np.asarray(other[name])
            for index in np.argwhere(a != b)[:1].tolist() if a.shape == b.shape else ():
                return f"{a[*index]} at {name}{index}", str(b[*index])
    return texts[0], texts[1]


def _is_tie(probabilities: Any, theirs: Any) -> bool:
    pairs = zip(nests.leaves(probabilities), np.ravel(theirs), strict=False)
    return all(i in np.flatnonzero(each >= each.max() * (1 - _TIE)).tolist() for each, i in pairs)


def is_close_call(probabilities: Any) -> bool:
    """Whether rounding could make another action the best. An exact tie always goes one way."""
    return any(
        ((each >= each.max() * (1 - _TIE)) & (each < each.max())).any()
        for each in nests.leaves(probabilities)
    )


def action_difference(ours: Any, theirs: Any) -> float:
    """Absolute up to 1, and relative for larger floats, where float32 has no fourth decimal."""
    mine, reference = (nests.named_leaves(action, "") for action in (ours, theirs))
    if mine.keys() != reference.keys():
        return np.inf
    gaps = []
    for name, leaf in mine.items():
        a, b = np.asarray(leaf), np.asarray(reference[name])
        if a.size != b.size or b.dtype.kind not in "biuf":
            return np.inf
        scale = np.maximum(1, np.abs(b.ravel())) if b.dtype.kind == "f" else 1
        gaps.append(np.max(np.abs(a.ravel().astype(float) - b.ravel()) / scale))
    return float(np.max(gaps))
