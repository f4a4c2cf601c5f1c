"""The fields of `act`, `act_batch` and `act_agents`. A new one is declared here and nowhere else.

It needs a row in a table, which the protocols and the OpenAPI document follow, and a parameter in
the methods below, which local and remote policies inherit. Those are written out for editors.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from policyserve.nests import Array
from policyserve.wire.step_keys import MAX_ID_LENGTH
from policyserve.wire.steps import INCLUDES, OMITTED, AgentsStep, Omitted, Step, Steps
from policyserve.wire.tags import MAX_NAME_LENGTH, MAX_TAGS, MAX_VALUE_LENGTH

Document = dict[Any, Any]
"""A request or an answer, by field."""


class Field(NamedTuple):
    name: str
    json_type: Any
    description: str | None = None
    plural: str | None = None
    """What `act_batch` calls its list of them. With none, one value holds for the whole batch."""
    tensor: str | None = None
    """Its datatype as an input of `/v2`, unless that follows a space."""
    bounds: Mapping[str, Any] = {}
    """For the OpenAPI document, in pydantic's words."""
    default: Any = None


# Every route also takes the observations. Errors list the fields in this order.
ACT = (
    Field(
        "state",
        str,
        "A stateful policy requires it: null starts an episode, and after that it is the last "
        "answer's.",
        "states",
        "BYTES",
    ),
    Field(
        "prev_reward",
        float,
        "Required after the first step if the policy `needs_prev_reward`.",
        "prev_rewards",
        "FP64",
    ),
    Field("agent_id", str | int, "Required if the policy has `agent_ids`.", "agent_ids", "BYTES"),
    Field("explore", bool, "Sample as in training. The default is greedy.", default=False),
    Field(
        "seed",
        int,
        "Fixes this one draw, so vary it by step.",
        "seeds",
        "UINT64",
        {"ge": 0, "lt": 2**64},
    ),
    Field(
        "include",
        list[Literal[INCLUDES]],  # type: ignore[valid-type]
        "More fields for the answer, from the policy's own `include`.",
    ),
    Field(
        "episode_id",
        str,
        "Your name for the episode. An alias gives all of it to one policy.",
        "episode_ids",
        "BYTES",
        {"min_length": 1, "max_length": MAX_ID_LENGTH},
    ),
    Field(
        "step",
        int,
        "From 0. With `episode_id` it seeds the draw, and rewards refer to it.",
        "steps",
        "INT64",
        {"ge": 0, "lt": 2**53},
    ),
    Field(
        "tags",
        dict[str, str],
        f"For the log: what the episode is, such as its site. Names have up to {MAX_NAME_LENGTH} "
        f"characters, and values up to {MAX_VALUE_LENGTH}.",
        "tags",
        "BYTES",
        {"max_length": MAX_TAGS},
    ),
    Field(
        "prev_action",
        Any,
        "What was really done at the last step, if that was not the policy's action.",
        "prev_actions",
    ),
    Field("split", str, "If an alias chose this policy: the `split` in its redirect, for the log."),
)
BY_NAME = {field.name: field for field in ACT}
PLURALS = {field.name: field.plural for field in ACT if field.plural}

ACT_AGENTS = (
    Field("state", str, "As for `act`, but one for all the agents."),
    Field("prev_rewards", dict[str, float], "The last step's, by agent."),
    Field("done", list[str | int], "The agents whose observation is their last.", default=[]),
    BY_NAME["explore"]._replace(description=None),
    BY_NAME["seed"]._replace(description=None),
    BY_NAME["episode_id"],
    BY_NAME["step"]._replace(description="The env's, from 0, whichever agents act in it."),
    BY_NAME["tags"],
    Field("prev_actions", dict[str, Any], "By agent, what was really done at the last step."),
    BY_NAME["split"],
)


class BasePolicy(ABC):
    def act(
        self,
        observation: Any,
        *,
        state: str | Omitted | None = OMITTED,
        prev_reward: float | None = None,
        agent_id: str | int | None = None,
        explore: bool = False,
        seed: int | None = None,
        include: Iterable[str] = (),
        episode_id: str | None = None,
        step: int | None = None,
        tags: Mapping[str, str] | None = None,
        prev_action: Any = None,
    ) -> Step:
        """The action for one raw observation, ready for `env.step`.

        Args:
            state: None starts an episode; after that, the last step's `state`. A stateful policy
                requires it.
            prev_reward: The last reward. Required after the first step if the policy reads it.
            agent_id: Required if agents that share the policy are treated apart.
            explore: Sample as in training. The default is RLlib's greedy action.
            seed: Fixes this one draw, so vary it from step to step.
            include: Any of `probabilities`, `log_prob`, `q_values` and `value`.
            episode_id, step: Name this step. Without a `seed`, a sampled action is seeded from
                them. A server logs its decision under them.
            tags: A few short texts that a server logs, such as `{"site": "s07"}`.
            prev_action: What was really done at the last step, if that was not the policy's
                action. `max_change`, and a policy that reads its last action, go on from it.
        """
        return self._act(locals())

    def act_batch(
        self,
        observations: Any,
        *,
        states: Sequence[str | None] | Omitted | None = OMITTED,
        prev_rewards: Sequence[float | None] | Array | None = None,
        agent_ids: Sequence[str | int] | None = None,
        explore: bool = False,
        seeds: Sequence[int | None] | Array | None = None,
        include: Iterable[str] = (),
        episode_ids: Sequence[str | None] | None = None,
        steps: Sequence[int | None] | Array | None = None,
        tags: Sequence[Mapping[str, str] | None] | Mapping[str, str] | None = None,
        prev_actions: Sequence[Any] | Array | None = None,
    ) -> Steps:
        """`act` for many episodes in one forward pass, with an item of each list an episode.

        `tags` may also be one mapping for them all.
        """
        return self._act_batch(locals())

    @abstractmethod
    def _act(self, arguments: Document) -> Step: ...

    @abstractmethod
    def _act_batch(self, arguments: Document) -> Steps: ...


class BaseAgents(ABC):
    def act_agents(
        self,
        observations: Mapping[Any, Any],
        *,
        state: str | Omitted | None = OMITTED,
        prev_rewards: Mapping[Any, float] | None = None,
        done: Collection[Any] = (),
        explore: bool = False,
        seed: int | None = None,
        episode_id: str | None = None,
        step: int | None = None,
        tags: Mapping[str, str] | None = None,
        prev_actions: Mapping[Any, Any] | None = None,
    ) -> AgentsStep:
        """The actions for one env step's observations, ready for `env.step`.

        Args:
            state: None starts an episode; after that, the last answer's `state`. Required if
                `stateful`.
            prev_rewards: The last step's rewards. Those of agents that wait for their turn are
                added up in the state.
            done: The agents whose observation is their last. They get no action.
            explore: Sample as in training. The default is RLlib's greedy action.
            seed: Fixes this step's draws, so vary it from step to step.
            episode_id, step, tags: As for `act`. `step` counts the env's steps, whoever acts.
            prev_actions: By agent, what was really done at the last step, if that was not the
                policy's action. The state keeps it for an agent that waits for its turn.
        """
        return self._act_agents(locals())

    @abstractmethod
    def _act_agents(self, arguments: Document) -> AgentsStep: ...
