"""A checkpoint's two connector pipelines, as saved."""

from dataclasses import dataclass
from typing import Any

from policyserve.checkpoints.layout import (
    CONSTRUCTOR_FILE,
    ENV_TO_MODULE,
    MODULE_TO_ENV,
)
from policyserve.checkpoints.pickles.inert import damaged, is_name, name_of
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.readers.new_stack.files import read_constructor
from policyserve.checkpoints.readers.new_stack.unlisted_connectors import infer_connectors
from policyserve.errors import UnsupportedError
from policyserve.spaces import Space
from policyserve.storage import Location

# RLlib's plumbing only moves data between episodes, batches and tensors, which the policy
# function does itself. Between these it is a batch of tensors, and no other connector may run.
_INTO_NETWORK = (
    "AddTimeDimToBatchAndZeroPad",
    "AddStatesFromEpisodesToBatch",
    "AgentToModuleMapping",
    "BatchIndividualItems",
    "NumpyToTensor",
)
_OUT_OF_NETWORK = (
    "GetActions",
    "TensorToNumpy",
    "UnBatchToIndividualItems",
    "ModuleToAgentUnmapping",
    "RemoveSingleTsTimeRankFromBatch",
)
ADD_OBSERVATIONS = "AddObservationsFromEpisodesToBatch"
MARK_FIRST_STEP = "AddIsFirstsToBatch"
_DREAMERS = f"ray.rllib.algorithms.dreamerv3.utils.add_is_firsts_to_batch:{MARK_FIRST_STEP}"
_KNOWN = {
    *_INTO_NETWORK,
    *_OUT_OF_NETWORK,
    ADD_OBSERVATIONS,
    "ListifyDataForVectorEnv",
    "FlattenObservations",
    "FrameStacking",
    "MeanStdFilter",
    "NormalizeAndClipActions",
    "PrevActionsPrevRewards",
}


@dataclass(frozen=True)
class SavedConnector:
    name: str
    known: bool
    """Whether it is exactly one of RLlib's classes that we reproduce. A subclass is not."""
    kwargs: dict[str, Any]
    position: int
    folder: Location | None
    """Where its state is, if it saved any."""


@dataclass(frozen=True)
class Pipelines:
    """The connectors that affect the action, without the plumbing."""

    folder: Location | None
    observation_space: Space
    """The env's. With several agents, both spaces are Dicts by agent ID."""
    action_space: Space
    multi_agent: bool
    before_network: list[SavedConnector]
    after_network: list[SavedConnector]

    @property
    def has_user_code(self) -> bool:
        return not all(c.known for c in (*self.before_network, *self.after_network))


def read_pipelines(folder: Location, config: dict[str, Any]) -> Pipelines:
    inward, spaces = _read_pipeline(folder / ENV_TO_MODULE, config)
    outward, _ = _read_pipeline(folder / MODULE_TO_ENV, config)
    multi_agent = any(c.known and c.name == "AgentToModuleMapping" for c in inward)
    inward = _without_plumbing(inward, _INTO_NETWORK)
    outward = _without_plumbing(outward[::-1], _OUT_OF_NETWORK)[::-1]
    if inward and inward[-1].known and inward[-1].name == ADD_OBSERVATIONS:
        inward.pop()
    if outward and outward[-1].known and outward[-1].name == "ListifyDataForVectorEnv":
        outward.pop()
    return Pipelines(folder, *spaces, multi_agent, inward, outward)


def default_pipelines(observations: Space, actions: Space, config: dict[str, Any]) -> Pipelines:
    """What RLlib builds for a config that adds no connectors."""
    flags = {
        "normalize_actions": config.get("normalize_actions", True),
        "clip_actions": config.get("clip_actions", False),
    }
    scaling = SavedConnector("NormalizeAndClipActions", True, flags, 0, None)
    return Pipelines(None, observations, actions, False, [], [scaling])


def saved_connector(
    cls: Any, kwargs: dict[str, Any], position: int, pipeline: Location | None
) -> SavedConnector:
    """`cls` is a class or a stand-in for one."""
    origin = name_of(cls) if is_name(cls) else f"{cls.__module__}:{cls.__qualname__}"
    name = origin.rpartition(":")[2].rpartition(".")[2]
    folder = pipeline / name if pipeline else None
    if origin == "ray.rllib.connectors.common.frame_stacking:_FrameStacking":  # its earlier name
        name = "FrameStacking"
    known = (origin.startswith("ray.rllib.connectors.") and name in _KNOWN) or origin == _DREAMERS
    return SavedConnector(name, known, kwargs, position, folder)


def _read_pipeline(
    folder: Location, config: dict[str, Any]
) -> tuple[list[SavedConnector], tuple[Space, Space]]:
    saved = read_constructor(folder)
    listed = saved.kwargs.get("connectors") if saved.kwargs else infer_connectors(folder, config)
    if len(saved.args) != 2 or not isinstance(listed, list):
        raise damaged(folder / CONSTRUCTOR_FILE, "it does not hold a pipeline")
    connectors = [
        saved_connector(cls, kwargs, position, folder)
        for position, (cls, _, kwargs) in enumerate(listed)
    ]
    return connectors, (rebuild_space(saved.args[0]), rebuild_space(saved.args[1]))


def _without_plumbing(
    connectors: list[SavedConnector], plumbing: tuple[str, ...]
) -> list[SavedConnector]:
    """`connectors` run from the env's side to the network's."""
    kept: list[SavedConnector] = []
    first_plumbing = None
    for connector in connectors:
        if connector.known and connector.name in plumbing:
            first_plumbing = first_plumbing or connector.name
        elif first_plumbing is None or (connector.known and connector.name == MARK_FIRST_STEP):
            kept.append(connector)
        elif not (connector.known and connector.name == ADD_OBSERVATIONS and kept):
            raise UnsupportedError(
                f"The connector {connector.name} sits between {first_plumbing} and the network, "
                "where it works on RLlib's internal batch. Move its work into the RLModule, or "
                "place it before RLlib's default connectors."
            )
    return kept
