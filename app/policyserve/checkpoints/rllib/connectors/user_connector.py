"""Run a connector that we do not know as its own code, on an episode rebuilt from the state."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.columns import Columns

from policyserve import nests
from policyserve.checkpoints.rllib.code_identity import identify_class
from policyserve.checkpoints.rllib.connectors.agents_episode import (
    AllAgents,
    OneAgent,
    made_up_past,
)
from policyserve.checkpoints.rllib.connectors.episode_window import (
    UNKNOWN_STEP,
    Needs,
    Unavailable,
    Window,
    WindowEpisode,
)
from policyserve.checkpoints.rllib.connectors.rebuilding import identify_attributes, own_attributes
from policyserve.checkpoints.rllib.modules.device_arrays import close
from policyserve.checkpoints.rllib.modules.network import TorchNetwork
from policyserve.checkpoints.rllib.process_state import hushed, seeded
from policyserve.checkpoints.rllib.rllib_private import freeze_filter
from policyserve.checkpoints.rllib.saved import SavedState
from policyserve.checkpoints.rllib.unpickling import open_state
from policyserve.errors import (
    ActionError,
    CheckpointError,
    IncurableError,
    UnsupportedError,
    summarize,
)
from policyserve.nests import Nest
from policyserve.policy.fingerprint import Revised
from policyserve.policy.networks.network import ACTIONS, LOG_PROB, Q_VALUES, VALUE
from policyserve.policy.noise import fresh_seeds
from policyserve.policy.state.memory import Lookback
from policyserve.policy.transforms import Transform, Turn
from policyserve.spaces import Space

LONGEST_HISTORY = 64
_PASSED_BY_RUNNER = ("obs", "actions", "rewards", "infos", "terminateds", "truncateds")
_REMEMBERS = "changes its own attributes as it runs, and its result with them"


class UserConnector(Transform):
    """Starts with the longest history; `settle_connectors` cuts that to what it really reads."""

    name = "user_connector"
    random = False
    """Whether it draws random numbers even when it does not explore."""
    _takes_notes = _remembers = False
    _as_saved: Any = None

    def __init__(self, connector: Any, state: SavedState | None, *, after_network: bool) -> None:
        self.class_name = type(connector).__name__
        self._connector, self.after_network = connector, after_network
        self._restore(state)
        self._attributes = own_attributes(connector)
        self._identity = identify_attributes(connector)
        with suppress(Exception):  # it holds a lock or a file
            self._as_saved = copy.deepcopy(connector)
        self._needs = Needs()
        self._lookback = Lookback(LONGEST_HISTORY, LONGEST_HISTORY, LONGEST_HISTORY, True)
        self._module_id: str | None = None
        self._agents: dict[str, Any] = {}
        self._settled, self._reads_agent = False, True
        self._network: TorchNetwork | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: value for name, value in vars(self).items() if name != "_lock"}
        return _from_bytes, (cloudpickle.dumps(fields),)  # plain pickle fails on a script's class

    def serve(self, module_id: str, agents: list[Any]) -> None:
        if agents != [None]:
            self._module_id, self._agents = module_id, {str(agent): agent for agent in agents}

    def attach(self, network: TorchNetwork, *, ragged: bool) -> None:
        """Observations that differ in size do not fit the state, so no earlier one is kept."""
        self._network = network
        if ragged:
            self._lookback = self._lookback._replace(observations=0)

    def settle(self) -> None:
        self._lookback = Lookback(**self._needs.depth, step=self._needs.step)
        self._settled, self._reads_agent = True, self._needs.agent

    def declared_space(self, agent: Any) -> Space | None:
        space = self._connector.observation_space
        return space if agent is None else getattr(space, "spaces", {}).get(agent)

    @property
    def lookback(self) -> Lookback:
        return self._lookback

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(self._agents) if self._reads_agent and len(self._agents) > 1 else ()

    @property
    def cls(self) -> type:
        return type(self._connector)

    def describe(self) -> str:
        return f"{self.class_name} (your own connector, run as its own code)"

    def settings(self) -> dict[str, Any]:
        attributes = Revised(self._attributes, self._identity)
        return {"code": identify_class(type(self._connector)), "attributes": attributes}

    def apply(self, turn: Turn) -> None:
        with self._lock:
            rows = [self._run([AgentRow(self, turn, row)])[0] for row in range(turn.size)]
            if self._starts_taking_notes():
                rows = [self._run([AgentRow(self, turn, row)])[0] for row in range(turn.size)]
            if not self._settled and turn.seeds is None and not self.random:
                self._find_randomness(AgentRow(self, turn, 0), rows[0])
        self._take(turn, rows)

    def apply_together(self, step: Sequence[tuple["UserConnector", Turn]]) -> None:
        """Once for all agents of an env step. Each module has its own copy of the connector."""
        rows = [AgentRow(twin, turn, row) for twin, turn in step for row in range(turn.size)]
        with self._lock:
            results = self._run(rows, real=True)
            if self._starts_taking_notes():
                results = self._run(rows, real=True)
        remaining = iter(results)
        for twin, turn in step:
            twin._take(turn, list(islice(remaining, turn.size)))

    def _take(self, turn: Turn, rows: list[dict[str, Nest]]) -> None:
        batch = _stacked([row["batch"] for row in rows])
        if self.after_network:
            turn.module_actions, turn.actions = batch[ACTIONS], batch.get(Columns.ACTIONS_FOR_ENV)
            return
        observations, turn.inputs = [row["observation"] for row in rows], batch
        try:
            turn.observations = _stacked(observations)
        except ValueError:  # they still differ in size
            turn.observations = nests.as_objects(observations)
        if self._lookback.rewards and turn.history and turn.history.rewards is not None:
            turn.history.rewards[:, -1] = [row["reward"] for row in rows]  # it may reshape them

    def _starts_taking_notes(self) -> bool:
        if self._takes_notes or own_attributes(self._connector) == self._attributes:
            return False
        if self._as_saved is None or own_attributes(self._as_saved) != self._attributes:
            raise self._refusal(_REMEMBERS)
        self._takes_notes = True
        return True

    def _find_randomness(self, agent_row: "AgentRow", first: dict[str, Nest]) -> None:
        if _same(first, self._run([agent_row])):
            return
        if not _same(self._run([agent_row], seed=0), self._run([agent_row], seed=0)):
            raise IncurableError(
                f"The connector {self.class_name} gives another result for the same input and "
                "seed. Let it keep nothing between calls, and draw from NumPy's global generator."
            )
        self.random = True

    def _run(
        self, rows: list["AgentRow"], *, real: bool = False, seed: int | None = None
    ) -> list[dict[str, Nest]]:
        _, turn, row = rows[0]
        seeds = turn.greedy_seeds if turn.seeds is None else turn.seeds
        if seed is None and (seeds is not None or self._takes_notes):
            seed = int(fresh_seeds(1)[0] if seeds is None else seeds[row])
        results = self._call(self._connector, rows, real, seed)
        if self._takes_notes:  # they are harmless while it acts as if it had taken none
            unused = self._call(copy.deepcopy(self._as_saved), rows, real, seed)
            self._remembers = self._remembers or not _same(results, unused)
            if self._remembers:
                raise self._refusal(_REMEMBERS)
        return results

    def _call(
        self, connector: Any, rows: list["AgentRow"], real: bool, seed: int | None
    ) -> list[dict[str, Nest]]:
        needs, turn = self._needs, rows[0].turn
        needs.refused = None
        episodes = {it.agent: it.owner._episode(it, needs) for it in rows}
        batch: dict[str, Any] = {}
        for (_, its_turn, row), episode in zip(rows, episodes.values(), strict=True):
            for column, values in self._columns(its_turn).items():
                connector.add_batch_item(batch, column, _row_copy(values, row), episode)
        shared: dict[str, Any] = {}
        extras = {name: Unavailable(needs, f"the runner's {name}") for name in _PASSED_BY_RUNNER}
        modules = {it.owner._module_id: it.owner._actor for it in rows}
        try:
            with nullcontext() if seed is None else seeded(seed):
                batch = connector(
                    rl_module=modules.get(None, modules),
                    batch=batch,
                    data=batch,
                    episodes=[self._whole(episodes, real)],
                    explore=turn.seeds is not None,
                    shared_data=shared,
                    metrics=_NoMetrics(),
                    **({} if self.after_network else extras),
                )
            results = [self._result(batch, *pair) for pair in episodes.items()]
        except Exception as error:
            if needs.refused is None:
                raise ActionError(
                    f"The connector {self.class_name} failed ({summarize(error)})."
                ) from error
        if needs.others and not (self.joint or self._settled or self.after_network):
            self.joint = needs.agent = True
            return self._call(connector, rows, real, seed)
        if needs.refused or shared:
            raise self._refusal(needs.refused or "keeps things in shared_data")
        return results

    @property
    def _actor(self) -> Any:
        assert self._network is not None
        return self._network.actor

    def _whole(self, episodes: dict[Any, WindowEpisode], real: bool) -> Any:
        """The episode that RLlib would give the connector."""
        first = next(iter(episodes.values()))
        if self._module_id is None:
            return first
        if not self.joint:
            return OneAgent(self._needs, first)
        everyone = self._connector.input_observation_space.spaces
        if not real:
            episodes = {a: self._made_up(a, first) for a in everyone} | episodes
        return AllAgents(self._needs, episodes, len(everyone))

    def _result(self, batch: dict[str, Any], agent: Any, episode: WindowEpisode) -> dict[str, Nest]:
        key = episode.id_, agent, episode.module_id
        items = {
            column: _only_item(items[key] if self.joint else items)
            for column, items in batch.items()
            if not self.joint or key in items
        }
        if self.after_network:
            kept = (ACTIONS, Columns.ACTIONS_FOR_ENV)
            return {"batch": {column: items[column] for column in kept if column in items}}
        rewards = episode.rewards.data.latest
        return {
            "observation": episode.observations.data.latest[-1],
            "reward": float(rewards[-1]) if rewards else 0.0,
            "batch": items,
        }

    def _columns(self, turn: Turn) -> dict[str, Nest]:
        if not self.after_network:
            return turn.inputs
        columns = {LOG_PROB: np.zeros(turn.size, np.float32)} | turn.outputs
        columns = {name: nest for name, nest in columns.items() if name not in (VALUE, Q_VALUES)}
        for_env = {} if turn.actions is None else {Columns.ACTIONS_FOR_ENV: turn.actions}
        return columns | {ACTIONS: turn.module_actions} | for_env

    def _episode(self, agent_row: "AgentRow", needs: Needs) -> WindowEpisode:
        _, turn, row = agent_row
        history = turn.history
        return self._window_episode(
            needs,
            agent_row.agent,
            None if history is None else int(history.step[row]),
            _row_copy(turn.observations, row),
            lambda what, age: _row_copy(getattr(history, what), (row, -age)),
            known=bool(turn.agents) or len(self._agents) == 1,
        )

    def _made_up(self, agent: Any, real: WindowEpisode) -> WindowEpisode:
        items, step = made_up_past(self._connector, agent), real.known_step
        if real.observation_space == self._connector.input_observation_space[agent]:
            # A connector may take only what its env gives, and this is the one such at hand.
            items["current"] = copy.deepcopy(real.observations.data.latest[-1])
        return self._window_episode(
            self._needs, agent, step, items["current"], lambda what, _: items[what], known=True
        )

    def _window_episode(
        self,
        needs: Needs,
        agent: Any,
        step: int | None,
        observation: Any,
        past: Callable[[str, int], Any],
        known: bool,
    ) -> WindowEpisode:
        length = UNKNOWN_STEP if step is None else step
        windows = {}
        for what in ("observations", "actions", "rewards"):
            kept = min(length, getattr(self._lookback, what))
            current = [observation] if what == "observations" else []
            latest = [past(what, age) for age in range(kept, 0, -1)] + current
            windows[what] = Window(needs, what, latest, length + len(current), len(current))
        connector = self._connector
        spaces: Any = tuple(
            space if agent is None else getattr(space, "spaces", {}).get(agent)
            for space in (connector.input_observation_space, connector.input_action_space)
        )
        return WindowEpisode(needs, windows, step, spaces, agent, known, self._module_id)

    def _restore(self, state: SavedState | None) -> None:
        connector = self._connector
        if isinstance(connector, MeanStdFilter):
            freeze_filter(connector)
        if state is None or not (state.content or connector.get_state()):
            return
        if state.content is None:
            raise CheckpointError(
                f"{state.file} is missing, and {self.class_name} would run untrained. Copy the "
                "whole checkpoint folder again."
            )
        saved = open_state(state)
        try:
            connector.set_state(saved)
        except Exception as error:
            raise CheckpointError(
                f"{self.class_name} cannot take the state in {state.file} ({summarize(error)}). "
                "Use the version of its code that training used."
            ) from error

    def _refusal(self, what: str) -> UnsupportedError:
        return IncurableError(
            f"The connector {self.class_name} {what}. A served connector can use the last "
            f"{LONGEST_HISTORY} observations, actions and rewards, the step number, and what "
            "other agents observe. Move the rest into an env wrapper, and so into the observation."
        )


class AgentRow(NamedTuple):
    """One agent's row, and the copy of the connector that its module has."""

    owner: UserConnector
    turn: Turn
    row: int

    @property
    def agent(self) -> Any:
        known = self.owner._agents
        if not (known and self.turn.agents):
            return next(iter(known.values()), None)
        return known.get(name := self.turn.agents[self.row], name)


class _NoMetrics:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: nullcontext()


def _row_copy(nest: Nest, index: Any) -> Nest:
    """Connectors write to what they are given."""
    return nests.map_leaves(
        lambda leaf: (copy.deepcopy if leaf.dtype.hasobject else copy.copy)(leaf[index]), nest
    )


def _stacked(rows: list[Nest]) -> Nest:
    return nests.stack([nests.map_leaves(np.asarray, row) for row in rows])


def _same(first: Nest, second: Nest) -> bool:
    return close(*(nests.map_leaves(np.asarray, nests.leaves(r)) for r in (first, second)))


def _only_item(items: Any) -> Nest:
    (item,) = next(iter(items.values())) if isinstance(items, dict) else items
    return item


def _from_bytes(data: bytes) -> UserConnector:
    connector = UserConnector.__new__(UserConnector)
    with hushed():
        vars(connector).update(cloudpickle.loads(data), _lock=threading.Lock())
    return connector
