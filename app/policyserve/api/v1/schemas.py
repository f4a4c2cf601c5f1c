"""The routes and their bodies, for the OpenAPI documents. A policy's own checks validate."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import GenericAlias
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, GetJsonSchemaHandler, create_model

from policyserve.api.problems import PROBLEM_JSON
from policyserve.wire import fields
from policyserve.wire.outcomes import MAX_MEASURES
from policyserve.wire.packing import MSGPACK
from policyserve.wire.steps import INCLUDES

BEARER = HTTPBearer(auto_error=False, description="Needed if the server has API keys.")
REDIRECT = "The ID is an alias: repeat at `Location`."
_CLOSED = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class Part:
    """Marks a type that a policy's own document replaces with one from its spaces."""

    KEYWORD: ClassVar = "x-policy-part"
    name: str

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Any:
        return handler(core) | {self.KEYWORD: self.name}


Observation = Annotated[Any, Part("observation")]
Action = Annotated[Any, Part("action")]
ActionsByAgent = Annotated[dict[str, Any], Part("actions_by_agent")]


def _type(field: fields.Field) -> Any:
    if field.name == "prev_action":
        return Action
    if field.name == "prev_actions":
        return ActionsByAgent
    return Annotated[field.json_type, Field(**field.bounds)]


def _optional(table: Iterable[fields.Field]) -> dict[str, Any]:
    return {
        it.name: (
            _type(it) | None if it.default is None else _type(it),
            Field(it.default, description=it.description),
        )
        for it in table
    }


def _lists(table: Iterable[fields.Field]) -> dict[str, Any]:
    def listed(field: fields.Field) -> Any:
        rows = GenericAlias(list, _type(field) | None)
        return rows | _type(field) if field.plural == field.name else rows  # or one for all

    return {str(it.plural): (listed(it) | None, None) for it in table}


_SHARED = _optional(it for it in fields.ACT if not it.plural)
_PER_ROW = [it for it in fields.ACT if it.plural]
_BY_AGENT: Any = Annotated[dict[str, Any], Part("observations_by_agent")]
_OBSERVATIONS: Any = Annotated[
    list[Any]
    | Annotated[dict[str, Any], Field(description="For a Dict space: a list at each key.")],
    Part("observations"),
]

ActRequest = create_model(
    "ActRequest",
    __config__=_CLOSED,
    **_SHARED,
    observation=(Observation, Field(description="Raw, as the env gives it.")),
    **_optional(_PER_ROW),
)
ActBatchRequest = create_model(
    "ActBatchRequest",
    __config__=_CLOSED,
    __doc__="Each list has an item for each observation, which means what it does for `act`.",
    **_SHARED,
    observations=(_OBSERVATIONS, Field(description="Raw, as a vector env gives them.")),
    **_lists(_PER_ROW),
)
ActAgentsRequest = create_model(
    "ActAgentsRequest",
    __config__=_CLOSED,
    observations=(_BY_AGENT, Field(description="By agent, as the env gives them.")),
    **_optional(fields.ACT_AGENTS),
)


class ActAgentsAnswer(BaseModel):
    actions: ActionsByAgent = Field(description="By agent, ready for `env.step`.")
    state: str | None
    version: str


class Reward(BaseModel):
    """What `env.step` gave for the action of this episode and step."""

    model_config = _CLOSED

    episode_id: Annotated[str, Field(**fields.BY_NAME["episode_id"].bounds)]
    step: Annotated[int, Field(**fields.BY_NAME["step"].bounds)]
    reward: float
    terminated: bool = False
    truncated: bool = False
    observation: Observation = Field(
        None, description="The final one. Required at the episode's end."
    )
    agent_id: str | int | None = Field(
        None, description="Required if `act` had one, and after `act_agents`."
    )
    info: Annotated[dict[str, float], Field(max_length=MAX_MEASURES)] | None = Field(
        None, description="This step's measures, such as a cost."
    )
    applied_action: Action = Field(
        None, description="What was really done, if something overrode the policy."
    )


class RewardList(BaseModel):
    model_config = _CLOSED

    rewards: list[Reward]


class RewardAnswer(BaseModel):
    accepted: int
    dropped: int = Field(description="Those for which the log's queue had no room.")


class _Answer(BaseModel):
    version: str = Field(description="Of the policy that acted.")


_INCLUDED: dict[str, Any] = {name: Annotated[Any, Part(name)] for name in INCLUDES}
_ONE: dict[str, Any] = {name: (it, None) for name, it in _INCLUDED.items()}
_MANY: dict[str, Any] = {name: (GenericAlias(list, it), None) for name, it in _INCLUDED.items()}

ActAnswer = create_model(
    "ActAnswer",
    __base__=_Answer,
    action=(Action, Field(description="Ready for `env.step`.")),
    state=(str | None, Field(description="For the episode's next step; null if stateless.")),
    **_ONE,
)
ActBatchAnswer = create_model(
    "ActBatchAnswer", __base__=_Answer, actions=list[Action], states=list[str | None], **_MANY
)


class PolicyDescription(BaseModel):
    id: str
    ready: Literal[True]
    algorithm: str
    version: str
    stateful: bool
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    needs_prev_reward: bool
    reads_prev_action: bool = Field(False, description="Whether `prev_action` changes anything.")
    agent_ids: list[str] = Field(description="The agents that it tells apart, if any.")
    include: list[str]
    runtime: str
    device: str
    limits: dict[str, int]
    example_request: dict[str, Any] = Field(
        description="A body that `act` accepts, or `act_agents` if the policy takes only that."
    )
    keeps_log: bool = Field(False, description="Whether it writes a decision log.")
    guards: dict[str, Any] | None = Field(None, description="The owner's limits, if any.")
    modules: dict[str, Any] | None = Field(None, description="If it takes `act_agents`: spaces.")
    agents: dict[str, str] | None = Field(None, description="Each agent's module, where fixed.")


class LoadingPolicy(BaseModel):
    id: str
    ready: Literal[False]


class Listing(BaseModel):
    policies: list[PolicyDescription | LoadingPolicy]
    aliases: dict[str, dict[str, float]]


class AliasTable(BaseModel):
    weights: dict[str, float] = Field(description="The policies that take new episodes.")
    versions: dict[str, str] = Field(description="The policy that takes each version's tokens.")
    split: str | None = Field(None, description="If they keep a log: for an episode's first step.")


class Status(BaseModel):
    status: str


class Problem(BaseModel):
    """RFC 9457."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable; branch on this.")
    detail: str = Field(description="The field, what was expected and what came.")
    request_id: str


class InferRequest(BaseModel):
    """A tensor has `name`, `datatype`, `shape`, and `data` or `parameters.binary_data_size`."""

    model_config = _CLOSED

    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]] | None = None
    parameters: dict[str, Any] | None = Field(None, examples=[{"explore": False}])
    id: str | None = None
    model_name: Any = Field(None, description="KServe's client sends it. The path decides.")


class InferError(BaseModel):
    error: str


class Operation(NamedTuple):
    """A route under a policy's path."""

    name: str
    description: str
    takes: tuple[type[BaseModel], ...]
    """The forms of its body, the usual one first. With none, it is the path's own GET."""
    gives: type[BaseModel]
    status: int = 200

    @property
    def path(self) -> str:
        return f"/{self.name}" if self.takes else ""


DESCRIBE = Operation(
    "describe_policy", "Spaces, version and an example request.", (), PolicyDescription
)
POSTS = (
    Operation(
        "act",
        "The action for one observation.\n\n"
        "A WebSocket at `stream`, beside this route, takes this body message by message.",
        (ActRequest,),
        ActAnswer,
    ),
    Operation(
        "act_batch",
        "Actions for many episodes, in one forward pass.",
        (ActBatchRequest,),
        ActBatchAnswer,
    ),
    Operation(
        "act_agents",
        "Every agent's action for one env step, by the checkpoint's own mapping to modules.",
        (ActAgentsRequest,),
        ActAgentsAnswer,
    ),
    Operation(
        "rewards",
        'Add a reward to the decision log, or several as `{"rewards": [...]}`.\n\n'
        "They may come late, twice and in any order. A policy that keeps no log answers 404.",
        (Reward, RewardList),
        RewardAnswer,
        202,
    ),
)


def takes(model: type[BaseModel], binary_type: str = MSGPACK) -> dict[str, Any]:
    """A route's `openapi_extra`, for a body that FastAPI does not read."""
    body = {"schema": model.model_json_schema()}
    opaque = {"schema": {"type": "string", "format": "binary"}}
    content = {"application/json": body, binary_type: body if binary_type == MSGPACK else opaque}
    return {"requestBody": {"required": True, "content": content}}


def gives(model: type[BaseModel], status: int = 200) -> dict[int | str, dict[str, Any]]:
    """A policy route's `responses`."""
    packed: dict[str, Any] = {MSGPACK: {}} if issubclass(model, _Answer | ActAgentsAnswer) else {}
    return {
        status: {"model": model, "content": packed},
        307: {"model": AliasTable, "description": REDIRECT},
    }


def refusals() -> dict[int | str, dict[str, Any]]:
    """Any route's other `responses`. Naming 4XX also keeps FastAPI's own 422 shape out."""
    content = {PROBLEM_JSON: {"schema": Problem.model_json_schema()}}
    return {
        "4XX": {
            "description": "401 no key, 403 foreign web page or too weak a key, 404 unknown, "
            "409 state of another version, 413 too large, 422 bad input.",
            "content": content,
        },
        "503": {"description": "Full or not ready: see `Retry-After`.", "content": content},
    }


def v2_refusals() -> dict[int | str, dict[str, Any]]:
    return {
        status: {"description": refusal["description"], "model": InferError}
        for status, refusal in refusals().items()
    }
