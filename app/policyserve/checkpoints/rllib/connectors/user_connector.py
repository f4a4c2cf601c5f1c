"""Run a connector that we do not know as its own code, on an episode rebuilt from the state."""

import copy
import threading
from contextlib import nullcontext
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.columns import Columns

from policyserve import nests
from policyserve.checkpoints.rllib.code_identity import identify_class
from policyserve.checkpoints.rllib.connectors.episode_window import (
    UNKNOWN_STEP,
    Needs,
    OneAgent,
    Unavailable,
    Window,
    WindowEpisode,
)
from policyserve.checkpoints.rllib.connectors.rebuilding import identify_attributes, own_attributes
from policyserve.checkpoints.rllib.modules.device_arrays import close
from policyserve.checkpoints.rllib.modules.torch_network import TorchNetwork
from policyserve.checkpoints.rllib.process_state import hushed, seeded
from policyserve.checkpoints.rllib.saved import SavedState
from policyserve.checkpoints.rllib.unpickling import open_state
from policyserve.errors import ActionError, CheckpointError, UnsupportedError, summarize
from policyserve.nests import Nest
from policyserve.policy.fingerprint import Revised
from policyserve.policy.networks.network import ACTIONS, LOG_PROB, Q_VALUES, VALUE
from policyserve.policy.state.memory import Lookback
from policyserve.policy.transforms import Transform, Turn
from policyserve.spaces import Space

LONGEST_HISTORY = 64
_PASSED_BY_RUNNER = ("obs", "actions", "rewards", "infos", "terminateds", "truncateds")


class UserConnector(Transform):
    """Starts with the longest history; `settle_connectors` cuts that to what it really reads."""

    name = "user_connector"

    def __init__(self, connector: Any, state: SavedState | None, *, after_network: bool) -> None:
        self.class_name = type(connector).__name__
        self._connector, self.after_network = connector, after_network
        self._restore(state)
        self._attributes = own_attributes(connector)
        self._identity = identify_attributes(connector)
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

    def attach(self, network: TorchNetwork) -> None:
        self._network = network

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

    def describe(self) -> str:
        return f"{self.class_name} (your own connector, run as its own code)"

    def settings(self) -> dict[str, Any]:
        attributes = Revised(self._attributes, self._identity)
        return {"code": identify_class(type(self._connector)), "attributes": attributes}

    def apply(self, turn: Turn) -> None:
        with self._lock:
            rows = [self._apply_to_row(turn, row) for row in range(turn.size)]
            if own_attributes(self._connector) != self._attributes:
                raise self._refusal("changes its own attributes as it runs")
            if not self._settled and turn.seeds is None:
                self._require_repeatable(turn, rows[0])
        results = nests.stack([nests.map_leaves(np.asarray, row) for row in rows])
        if self.after_network:
            turn.module_actions = results["batch"][ACTIONS]
            turn.actions = results["batch"].get(Columns.ACTIONS_FOR_ENV)
        else:
            turn.observations, turn.inputs = results["observation"], results["batch"]
            if self._lookback.rewards and turn.history and turn.history.rewards is not None:
                turn.history.rewards[:, -1] = results["reward"]  # it may have been reshaped

    def _require_repeatable(self, turn: Turn, first: dict[str, Nest]) -> None:
        if not close(
            *(nests.map_leaves(np.asarray, r) for r in (first, self._apply_to_row(turn, 0)))
        ):
            raise UnsupportedError(
                f"The connector {self.class_name} gives another result for the same input, so its "
                "actions could not be checked against RLlib's. Let it keep nothing between calls, "
                "and draw random numbers only when `explore` is true."
            )

    def _apply_to_row(self, turn: Turn, row: int) -> dict[str, Nest]:
        needs = self._needs
        needs.refused = None
        episode = self._episode(turn, row)
        batch: dict[str, Any] = {}
        for column, values in self._columns(turn).items():
            self._connector.add_batch_item(batch, column, _row_copy(values, row), episode)
        shared: dict[str, Any] = {}
        try:
            with nullcontext() if turn.seeds is None else seeded(int(turn.seeds[row])):
                batch = self._call(episode, batch, shared, explore=turn.seeds is not None)
            items = {column: _only_item(items) for column, items in batch.items()}
        except Exception as error:
            if needs.refused is None:
                raise ActionError(
                    f"The connector {self.class_name} failed ({summarize(error)})."
                ) from error
        if needs.refused or shared:
            raise self._refusal(needs.refused or "keeps things in shared_data")
        if self.after_network:
            kept = (ACTIONS, Columns.ACTIONS_FOR_ENV)
            return {"batch": {column: items[column] for column in kept if column in items}}
        rewards = episode.rewards.data.latest
        return {
            "observation": episode.observations.data.latest[-1],
            "reward": float(rewards[-1]) if rewards else 0.0,
            "batch": items,
        }

    def _call(self, episode: Any, batch: dict[str, Any], shared: Any, *, explore: bool) -> Any:
        assert self._network is not None
        connector, needs = self._connector, self._needs
        module, episodes = self._network.actor, [episode]
        if self._module_id is not None:
            module, episodes = {self._module_id: module}, [OneAgent(needs, episode)]
        extras = {name: Unavailable(needs, f"the runner's {name}") for name in _PASSED_BY_RUNNER}
        return connector(
            rl_module=module,
            batch=batch,
            data=batch,
            episodes=episodes,
            explore=explore,
            shared_data=shared,
            metrics=_NoMetrics(),
            **({} if self.after_network else extras),
        )

    def _columns(self, turn: Turn) -> dict[str, Nest]:
        if not self.after_network:
            return turn.inputs
        columns = {LOG_PROB: np.zeros(turn.size, np.float32)} | turn.outputs
        columns = {name: nest for name, nest in columns.items() if name not in (VALUE, Q_VALUES)}
        for_env = {} if turn.actions is None else {Columns.ACTIONS_FOR_ENV: turn.actions}
        return columns | {ACTIONS: turn.module_actions} | for_env

    def _episode(self, turn: Turn, row: int) -> WindowEpisode:
        history = turn.history
        step = None if history is None else int(history.step[row])
        length = UNKNOWN_STEP if step is None else step
        windows = {}
        for what in ("observations", "actions", "rewards"):
            kept = min(length, getattr(self._lookback, what))
            past = getattr(history, what, None)
            latest = [_row_copy(past, (row, -age)) for age in range(kept, 0, -1)]
            current = [_row_copy(turn.observations, row)] if what == "observations" else []
            windows[what] = Window(
                self._needs, what, latest + current, length + len(current), len(current)
            )
        agent = (
            self._agents[turn.agents[row]]
            if turn.agents
            else next(iter(self._agents.values()), None)
        )
        connector = self._connector
        spaces = tuple(
            space if agent is None else getattr(space, "spaces", {}).get(agent)
            for space in (connector.input_observation_space, connector.input_action_space)
        )
        is_known = bool(turn.agents) or len(self._agents) == 1
        return WindowEpisode(self._needs, windows, step, spaces, agent, is_known, self._module_id)  # type: ignore[arg-type]

    def _restore(self, state: SavedState | None) -> None:
        connector = self._connector
        if isinstance(connector, MeanStdFilter):
            connector._update_stats = False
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
        return UnsupportedError(
            f"The connector {self.class_name} {what}. A served connector can use the last "
            f"{LONGEST_HISTORY} observations, actions and rewards of its own agent, and the step "
            "number. Move the rest into an env wrapper, so that it arrives in the observation."
        )


class _NoMetrics:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: nullcontext()


def _row_copy(nest: Nest, index: Any) -> Nest:
    """Connectors write to what they are given."""
    return nests.map_leaves(lambda leaf: copy.copy(leaf[index]), nest)


def _only_item(items: Any) -> Nest:
    (item,) = next(iter(items.values())) if isinstance(items, dict) else items
    return item


def _from_bytes(data: bytes) -> UserConnector:
    connector = UserConnector.__new__(UserConnector)
    with hushed():
        vars(connector).update(cloudpickle.loads(data), _lock=threading.Lock())
    return connector
