"""A served policy, with a local one's methods."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from policyserve import nests, spaces
from policyserve.client import batches
from policyserve.client.agents import AgentSpaces, by_name
from policyserve.client.assignments import AliasRoutes, mark, policy_path
from policyserve.client.deadlines import FALLBACK, Deadline, carried, carrying
from policyserve.client.episodes import AsyncEpisode, Episode
from policyserve.client.session import Session
from policyserve.client.sockets import awaitable, blocking
from policyserve.errors import (
    InputError,
    NotFoundError,
    ServerError,
    StateVersionError,
    TooLargeError,
    UnknownPolicyError,
)
from policyserve.wire.fields import BaseAgents, BasePolicy, Document
from policyserve.wire.observations import agent_keys
from policyserve.wire.outcomes import read_number
from policyserve.wire.packing import pack
from policyserve.wire.steps import INCLUDES, AgentsStep, Step, Steps

logger = logging.getLogger("policyserve")

E = TypeVar("E", Episode, AsyncEpisode)


class _Remote(Generic[E]):
    """The attributes are as the server described the policy when this was made."""

    _episodes: type[E]
    _deadline: Deadline | None = None
    _told_of_no_log = False

    def __init__(
        self,
        session: Session,
        name: str,
        description: Document,
        stream: bool,
        deadline: float | None = None,
        fallback: Any = None,
    ) -> None:
        self.id = name
        self.observation_space = spaces.from_json(description["observation_space"])
        self.action_space = spaces.from_json(description["action_space"])
        self.version: str = description["version"]
        self.stateful: bool = description["stateful"]
        self.algorithm: str = description["algorithm"]
        self.includes: tuple[str, ...] = tuple(description["include"])
        self.agent_ids: tuple[str, ...] = tuple(description["agent_ids"])
        self._session = session
        self._stream = stream
        self._path = policy_path(name)
        self._max_body_bytes = description["limits"]["max_body_bytes"]
        self._max_rewards: int = description["limits"]["max_observations"]
        self._agents = AgentSpaces(description)
        self._alias = None if description["id"] == name else AliasRoutes(session, name)
        # An alias may come to have such a policy at any time.
        self._tells_fallbacks = bool(self._alias or description.get("reads_prev_action"))
        if deadline is not None or fallback is not None:
            self._deadline = Deadline(deadline, fallback, self.action_space, self._agents)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._session.url}{self._path} {self.version}>"

    def episode(
        self,
        episode_id: str | None = None,
        *,
        agent_id: str | int | None = None,
        explore: bool = False,
        tags: Mapping[str, str] | None = None,
    ) -> E:
        """A new episode, which keeps its ID, step and state and stays with one policy.

        Args:
            episode_id: Never used before. The default is a random one.
            agent_id: For `act`, each of several agents has an episode of its own, under the same
                ID. `act_agents` plays them all in one.
            tags: A few short texts for the log, such as `{"site": "s07"}`.
        """
        return self._episodes(self, episode_id, agent_id, explore, tags)

    def _pack(self, request: Document) -> bytes:
        try:
            body = pack(request)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InputError(f"The request cannot be sent: {error}.") from None
        # A server that refuses a body may hang up on the rest, which would look like a reset.
        if len(body) > self._max_body_bytes:
            raise TooLargeError(
                f"The server takes {self._max_body_bytes} bytes a request, and this one has "
                f"{len(body)}. Split the batch."
            )
        return body

    async def _ask(
        self, path: str, route: str, request: Document, stream: bool = False
    ) -> Document:
        body = self._pack(request)
        if stream and route == "act":
            answer = await self._session.stream_packed(f"{path}/stream", body)
        else:
            answer = await self._session.post_packed(f"{path}/{route}", body)
        if type(answer) is not dict or "version" not in answer:
            raise ServerError(f"{self._session.url}{path} gave an answer that holds no action.")
        return answer

    async def _step(self, request: Document, holder: str | None) -> tuple[Step, str | None]:
        """Also gives the ID that acted. `holder` is the one that did so at the last step."""
        state, done = carried(request.get("state"))
        if done is not None:
            request["state"] = state
            if request.get("prev_action") is None:
                request["prev_action"] = done
        if self._deadline is None:
            answer = await self._answer("act", request, holder)
        elif not (answer := await self._deadline.within(self._answer("act", request, holder))):
            action = nests.row_of(self._deadline.actions([request["observation"]]), 0)
            return Step(action, self._after_fallback(state, action), FALLBACK), holder
        step = Step(answer["action"], answer["state"], answer["version"])
        if "include" in request:
            for name in INCLUDES:
                setattr(step, name, answer.get(name))
        return step, answer.get("holder", self.id)

    async def _agents_step(
        self, request: Document, holder: str | None
    ) -> tuple[AgentsStep, str | None]:
        """As `_step`."""
        observations = request["observations"]
        keys = agent_keys("observations", observations)
        request["observations"] = {name: observations[key] for name, key in keys.items()}
        for field in ("prev_rewards", "prev_actions"):
            if request.get(field) is not None:
                request[field] = by_name(field, request[field])
        if isinstance(done := request.get("done", ()), list | tuple | Set) and "done" in request:
            request["done"] = done = list(map(str, done))
        _tell_missed(request)
        asked = self._answer("act_agents", request, holder)
        if answer := await (self._deadline.within(asked) if self._deadline else asked):
            actions = {keys[name]: action for name, action in answer["actions"].items()}
            step = AgentsStep(actions, answer["state"], answer["version"])
            return step, answer.get("holder", self.id)
        assert self._deadline is not None
        acting = {key: observations[key] for name, key in keys.items() if name not in done}
        actions, state = self._deadline.agents_actions(acting), request.get("state")
        if self.stateful or self._alias:
            told, earned = by_name("fallback", actions), request.get("prev_rewards") or {}
            missed = {
                "prev_actions": (request.get("prev_actions") or {}) | told,
                "prev_rewards": {agent: it for agent, it in earned.items() if agent not in told},
            }
            state = carrying(state, missed)
        return AgentsStep(actions, state, FALLBACK), holder

    def _after_fallback(self, state: Any, action: Any) -> Any:
        return carrying(state, action) if self._tells_fallbacks else state

    async def _report(self, rewards: list[Document], holder: str | None) -> bool | None:
        """Whether the server takes rewards, or None if it was late and there is a fallback."""
        body = self._pack({"rewards": rewards} if len(rewards) > 1 else rewards[0])

        async def post() -> Any:
            if holder not in (None, self.id):
                with suppress(UnknownPolicyError):  # it has gone, and any other may take it
                    return await self._session.post_packed(f"{policy_path(holder)}/rewards", body)
            return await self._session.post_packed(f"{self._path}/rewards", body)

        try:
            answer = await (self._deadline.within(post()) if self._deadline else post())
        except UnknownPolicyError:
            raise
        except NotFoundError:
            if not self._told_of_no_log:
                self._told_of_no_log = True
                logger.warning(f"{holder} keeps no decision log, so its rewards are not stored.")
            return False
        return True if answer else None

    def _answer(
        self, route: str, request: Document, holder: str | None = None
    ) -> Awaitable[Document]:
        if self._alias is not None:
            return self._follow(self._alias, route, request, holder)
        return self._ask(self._path, route, request, self._stream)

    async def _follow(
        self, alias: AliasRoutes, route: str, request: Document, holder: str | None
    ) -> Document:
        """If an episode's ID has gone or changed, another may serve its version."""
        if hasattr(request.get("include"), "__next__"):  # the request may be packed more than once
            request["include"] = list(request["include"])
        one = partial(self._by_alias, route, holder)
        ask = self._batch_by_alias if route == "act_batch" else one
        try:
            return await ask(alias, request, False)
        except (UnknownPolicyError, StateVersionError):
            return await ask(alias, request, True)

    async def _by_alias(
        self, route: str, holder: str | None, alias: AliasRoutes, request: Document, refresh: bool
    ) -> Document:
        if holder is None or refresh:
            [holder], log_fields = await alias.choose(
                [request.get("state")], [request.get("episode_id")], refresh
            )
            request = request | log_fields
        stream = self._stream and holder != self.id  # an alias cannot redirect a stream
        answer = await self._ask(policy_path(holder), route, request, stream)
        return {**answer, "state": answer["state"] or mark(holder), "holder": holder}

    async def _batch_by_alias(
        self, alias: AliasRoutes, request: Document, refresh: bool
    ) -> Document:
        columns = batches.by_row(self.observation_space, request)
        states = columns.get("states") or [None] * len(columns["observations"])
        episode_ids = columns.get("episode_ids") or [None] * len(states)
        groups: dict[str, list[int]] = {}
        holders, log_fields = await alias.choose(states, episode_ids, refresh)
        for row, holder in enumerate(holders):
            groups.setdefault(holder, []).append(row)
        answers = []
        for holder, rows in groups.items():
            part = batches.take(self.observation_space, columns, rows)
            answer = await self._ask(policy_path(holder), "act_batch", request | part | log_fields)
            answers.append({**answer, "states": [s or mark(holder) for s in answer["states"]]})
        return batches.join(answers, [row for rows in groups.values() for row in rows])


class AsyncRemotePolicy(_Remote[AsyncEpisode]):
    _episodes = AsyncEpisode
    act = awaitable(BasePolicy.act)
    act_batch = awaitable(BasePolicy.act_batch)
    act_agents = awaitable(BaseAgents.act_agents)

    async def _act(self, arguments: Document) -> Step:
        return (await self._step(_request(BasePolicy.act, arguments), None))[0]

    async def _act_batch(self, arguments: Document) -> Steps:
        request = _request(BasePolicy.act_batch, arguments)
        space = self.observation_space
        request["observations"] = batches.for_the_wire(space, request["observations"])
        _tell_fallbacks(request)
        if self._deadline is None:
            answer = await self._answer("act_batch", request)
        elif not (answer := await self._deadline.within(self._answer("act_batch", request))):
            columns = batches.by_row(space, request)
            rows = range(len(columns["observations"]))
            actions = self._deadline.actions(columns["observations"])
            if not isinstance(actions, np.ndarray):
                actions = [nests.row_of(actions, row) for row in rows]
            states = columns.get("states") or [None] * len(rows)
            return Steps(actions, list(map(self._after_fallback, states, actions)), FALLBACK)
        values = (answer.get(name) for name in ("actions", "states", "version", *INCLUDES))
        fields: list[Any] = [list(value) if type(value) is tuple else value for value in values]
        return Steps(*fields)

    async def _act_agents(self, arguments: Document) -> AgentsStep:
        return (await self._agents_step(_request(BaseAgents.act_agents, arguments), None))[0]


class RemotePolicy(_Remote[Episode], BasePolicy, BaseAgents):
    _episodes = Episode
    _act = blocking(AsyncRemotePolicy._act)
    _act_batch = blocking(AsyncRemotePolicy._act_batch)
    _act_agents = blocking(AsyncRemotePolicy._act_agents)


def _tell_fallbacks(request: Document) -> None:
    """Turns the actions that a batch's states carry into its `prev_actions`."""
    states, given = request.get("states"), request.get("prev_actions")
    if not isinstance(states, list | tuple | np.ndarray) or not np.iterable(states):
        return
    pairs = list(map(carried, states))
    if any(done is not None for _, done in pairs):
        request["states"] = [state for state, _ in pairs]
        given = [None] * len(pairs) if given is None else given
        if isinstance(given, list | tuple) and len(given) == len(pairs):
            both = zip(given, pairs, strict=True)
            request["prev_actions"] = [done if it is None else it for it, (_, done) in both]


def _tell_missed(request: Document) -> None:
    """Adds what a fallback's state carries: its actions, and the rewards of agents that waited."""
    state, missed = carried(request.get("state"))
    if not (type(missed) is dict and missed.keys() == {"prev_actions", "prev_rewards"}):
        return
    request["state"] = state
    request["prev_actions"] = missed["prev_actions"] | (request.get("prev_actions") or {})
    if (rewards := request.get("prev_rewards")) is not None:
        for agent, earlier in missed["prev_rewards"].items():
            both = earlier, rewards.get(agent, 0.0)
            rewards[agent] = sum(read_number(it, f"prev_rewards.{agent[:80]}") for it in both)


def _request(method: Callable[..., Any], arguments: Document) -> Document:
    """The method's arguments, but for those that are at their defaults."""
    defaults = method.__kwdefaults__ or {}
    request = {k: it for k, it in arguments.items() if k not in defaults or it is not defaults[k]}
    del request["self"]
    return request
