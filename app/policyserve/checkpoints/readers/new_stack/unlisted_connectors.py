"""Before Ray 2.40 a pipeline saved a folder for each connector, but not their order or options.

Each folder has the space that its connector saw, and the config has the action flags. That
determines the usual pipelines, and the others are refused.
"""

from typing import Any

from gymnasium.spaces import Dict, Discrete, flatdim

from policyserve import spaces
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.readers.new_stack.files import Constructor, read_constructor
from policyserve.errors import UnsupportedError
from policyserve.storage import Location

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_USUAL_ORDER = (
    "FlattenObservations",
    "MeanStdFilter",
    "AddObservationsFromEpisodesToBatch",
    "AddStatesFromEpisodesToBatch",
    "AgentToModuleMapping",
    "BatchIndividualItems",
    "NumpyToTensor",
    "GetActions",
    "TensorToNumpy",
    "UnBatchToIndividualItems",
    "ModuleToAgentUnmapping",
    "RemoveSingleTsTimeRankFromBatch",
    "NormalizeAndClipActions",
    "ListifyDataForVectorEnv",
)


def infer_connectors(pipeline: Location, config: dict[str, Any]) -> list[Call]:
    """As later releases list them: each one's class, arguments and keywords."""
    found = {folder.name: read_constructor(folder) for folder in pipeline.folders()}
    inward = pipeline.name.startswith("env_to_module")
    defaults = config.get(f"add_default_connectors_to_{pipeline.name[:13]}_pipeline")
    added = [name for name in found if name not in _USUAL_ORDER[2:]]
    if defaults and inward and (first := _looking_back(pipeline, found, set(added))):
        return first + [(found[name].cls, (), {}) for name in _USUAL_ORDER[2:] if name in found]
    if not defaults or not set(added) <= set(_USUAL_ORDER[:2] if inward else ()):
        raise _cannot_tell(pipeline, f"has {', '.join(added) or 'connectors of your choosing'}")
    if bool(added) != bool(config.get(f"_{pipeline.name}")):
        raise _cannot_tell(pipeline, "does not have the connectors that the config adds")
    order = [name for name in _USUAL_ORDER if name in found]
    if len(added) == 2:
        filtered, raw = (
            rebuild_space(saved.args[0])
            for saved in (found["MeanStdFilter"], read_constructor(pipeline))
        )
        if spaces.same_layout(filtered, raw):  # the filter came first, or either order will do
            order[:2] = reversed(order[:2])
    if not inward and "NormalizeAndClipActions" not in found:
        raise _cannot_tell(pipeline, "has lost NormalizeAndClipActions")
    flags = {key: config[key] for key in ("normalize_actions", "clip_actions")}
    return [(found[name].cls, (), flags) for name in order]


def _looking_back(pipeline: Location, found: dict[str, Constructor], added: set[str]) -> list[Call]:
    """The two usual setups that read an episode's past. The next connector's space says how far."""
    if "AgentToModuleMapping" in found:
        return []
    raw = rebuild_space(read_constructor(pipeline).args[0])
    if added == {"_FrameStacking"}:
        stacked = rebuild_space(found["AddObservationsFromEpisodesToBatch"].args[0])
        if stacked.shape and raw.shape == (*stacked.shape[:-1], 1):
            return [(found["_FrameStacking"].cls, (), {"num_frames": stacked.shape[-1]})]
    if added == {"PrevActionsPrevRewards", "FlattenObservations"}:
        previous, flatten = found["PrevActionsPrevRewards"], found["FlattenObservations"]
        extended, actions = map(rebuild_space, flatten.args)
        parts = extended.spaces if isinstance(extended, Dict) else {}
        if isinstance(actions, Discrete) and parts.get("_orig_obs") == raw:
            sizes = {key: flatdim(part) for key, part in parts.items()}
            counts = {
                "n_prev_actions": sizes.get("prev_n_actions", 0) // int(actions.n),
                "n_prev_rewards": sizes.get("prev_n_rewards", 0),
            }
            return [(previous.cls, (), counts), (flatten.cls, (), {})]
    return []


def _cannot_tell(pipeline: Location, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"{pipeline} {why}, and Ray saved no connector's options or place before 2.40. Copy the "
        "whole checkpoint, or restore it with the Ray that wrote it and save it with a later one."
    )
