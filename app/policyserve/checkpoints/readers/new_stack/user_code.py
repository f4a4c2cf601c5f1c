"""Bring a checkpoint's own connectors to life, only if it has any."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from policyserve.checkpoints.layout import (
    CONSTRUCTOR_FILE,
    ENV_TO_MODULE,
    MODULE_TO_ENV,
)
from policyserve.checkpoints.readers.new_stack.files import state_file
from policyserve.checkpoints.readers.new_stack.pipelines import (
    Pipelines,
    SavedConnector,
    saved_connector,
)
from policyserve.checkpoints.readers.new_stack.saved_modules import saved_code, saved_state
from policyserve.checkpoints.rllib.saved import SavedState
from policyserve.errors import UnsupportedError
from policyserve.policy.transforms import Transform
from policyserve.spaces import Space
from policyserve.storage import Location

if TYPE_CHECKING:
    from policyserve.checkpoints.rllib.connectors.user_connector import UserConnector

ASSUME = (
    "pass assume_default_connectors=True (--assume-default-connectors) if training added no "
    "connectors and left normalize_actions and clip_actions as they were."
)
_FACTORY_KEYS = ("_env_to_module_connector", "_module_to_env_connector")


class UserConnectors:
    """In each pair, the first is for the way into the network and the second for the way out."""

    def __init__(self, pipelines: Pipelines, root: Location | None, module_id: str) -> None:
        self._pipelines, self._root, self._module_id = pipelines, root, module_id
        self._live: dict[bool, list[Any]] = {}
        self._transforms: dict[tuple[bool, int], UserConnector] = {}

    def transform(
        self, connector: SavedConnector, after_network: bool, agent: Any
    ) -> tuple[Transform, Space | None]:
        from policyserve.checkpoints.rllib.connectors.user_connector import UserConnector

        key = after_network, connector.position
        if key not in self._transforms:
            live = self._connectors(after_network)[connector.position]
            state = _saved_state(connector.folder) if connector.folder else None
            self._transforms[key] = UserConnector(live, state, after_network=after_network)
        return self._transforms[key], self._transforms[key].declared_space(agent)

    def serve(self, agents: list[Any]) -> None:
        for transform in self._transforms.values():
            transform.serve(self._module_id, agents)

    def from_config(self, config: dict[str, Any], *, from_learner: bool) -> Pipelines:
        """Offline algorithms save no connectors, but their config can build them."""
        sides: list[list[SavedConnector]] = [[], []]
        for after_network, key in zip((False, True), _FACTORY_KEYS, strict=True):
            if config.get(key) is not None:
                from policyserve.checkpoints.rllib.connectors.rebuilding import build_from_config

                assert self._root is not None
                built = self._live[after_network] = build_from_config(
                    saved_code(self._root / CONSTRUCTOR_FILE),
                    after_network,
                    self._pipelines.observation_space,
                    self._pipelines.action_space,
                )
                sides[after_network] = [
                    saved_connector(type(c), c.get_ctor_args_and_kwargs()[1], position, None)
                    for position, c in enumerate(built)
                ]
        if config.get("_learner_connector") and not config.get(_FACTORY_KEYS[0]) and from_learner:
            sides[0] = self._flattening_of_learner()
        after = [*sides[1], *self._pipelines.after_network]
        return replace(self._pipelines, before_network=sides[0], after_network=after)

    def _flattening_of_learner(self) -> list[SavedConnector]:
        """Flattening is the one learner connector that tells all that acting must do."""
        from policyserve.checkpoints.rllib.connectors.rebuilding import learner_connectors

        assert self._root is not None
        spaces = self._pipelines.observation_space, self._pipelines.action_space
        built = learner_connectors(saved_code(self._root / CONSTRUCTOR_FILE), *spaces)
        saved = [saved_connector(type(c), c.get_ctor_args_and_kwargs()[1], 0, None) for c in built]
        if [(c.name, c.known) for c in saved] != [("FlattenObservations", True)]:
            raise unmatched_learner_connector()
        return [replace(saved[0], kwargs=saved[0].kwargs | {"as_learner_connector": False})]

    def _connectors(self, after_network: bool) -> list[Any]:
        from policyserve.checkpoints.rllib.connectors.rebuilding import rebuild

        if after_network not in self._live:
            pipelines = self._pipelines
            assert pipelines.folder is not None
            folder = pipelines.folder / (MODULE_TO_ENV if after_network else ENV_TO_MODULE)
            saved = pipelines.after_network if after_network else pipelines.before_network
            self._live[after_network] = rebuild(
                saved_code(folder / CONSTRUCTOR_FILE),
                [connector.position for connector in saved if not connector.known],
                saved_code(self._root / CONSTRUCTOR_FILE) if self._root else None,
                after_network,
            )
        return self._live[after_network]


def unmatched_learner_connector() -> UnsupportedError:
    return UnsupportedError(
        "It was trained with a learner_connector, which may have changed the observations, and "
        f"has no env_to_module_connector to do the same when acting. Add one, or {ASSUME}"
    )


def _saved_state(folder: Location) -> SavedState:
    return saved_state(state_file(folder))
