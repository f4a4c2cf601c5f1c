"""The old stack's preprocessor, filter and action scaling, as transforms."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from policyserve import nests, spaces
from policyserve.checkpoints.pickles.inert import attributes
from policyserve.checkpoints.pickles.serialized import filter_moments
from policyserve.checkpoints.plan import ModulePlan
from policyserve.checkpoints.readers.old_stack import part_order
from policyserve.checkpoints.readers.old_stack.action_rules import has_sorted_keys
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.graphs.layers import WeightsError
from policyserve.checkpoints.readers.old_stack.graphs.models import flat_size
from policyserve.checkpoints.readers.old_stack.refusals import RETRAIN
from policyserve.checkpoints.training.env_samples import Sampler
from policyserve.checkpoints.training.given_types import NAME_THE_ENV, as_given
from policyserve.checkpoints.training.releases import Release
from policyserve.errors import CheckpointError, Cure, UnsupportedError
from policyserve.nests import Array
from policyserve.policy import old_stack_transforms as old
from policyserve.policy.transforms import Clip, Flatten, Normalize, Transform, Unsquash
from policyserve.spaces import Space

_ATARI_SCREEN = (210, 160, 3)
_ATARI_RAM = (128,)
_FILTER_CONNECTORS = (
    "MeanStdObservationFilterAgentConnector",
    "ConcurrentMeanStdObservationFilterAgentConnector",
)
_ASSUMES_ORDER = (
    "RLlib joined the parts of an OrderedDict in the env's order, and the env could not be made. "
    f"They are taken to have come as a plain dict or as declared. {NAME_THE_ENV}"
)
_KNOWN_CONNECTORS = {
    *_FILTER_CONNECTORS,
    "ClipRewardAgentConnector",
    "ObsPreprocessorConnector",
    "StateBufferConnector",
    "ViewRequirementAgentConnector",
    "ConvertToNumpyConnector",
    "NormalizeActionsConnector",
    "ClipActionsConnector",
    "ImmutableActionsConnector",
}


def _check_connectors(policy: SavedPolicy) -> None:
    for name, _ in policy.connectors or ():
        if name not in _KNOWN_CONNECTORS:
            raise UnsupportedError(
                f"it has the connector {name}, whose code old-stack checkpoints do not hold. "
                "Port it to a ConnectorV2 and train on the new API stack."
            )


def is_preprocessed(policy: SavedPolicy) -> bool:
    config = policy.config
    return not config.get("_disable_preprocessor_api") and bool(
        config.get("preprocessor_pref", True)
    )


def plan_transforms(
    policy: SavedPolicy, declared: Space, actions: Space, sampler: Sampler
) -> ModulePlan:
    """All but the network. It gets a nest only if there was no preprocessor, and lists raw."""
    _check_connectors(policy)
    before, assumes_order = _arranging(policy, declared, sampler)
    plan = ModulePlan(
        observation_space=declared,
        action_space=actions,
        input_transforms=before,
        action_transforms=action_transforms(policy, actions),
        assumes_order=assumes_order,
        notes=[_ASSUMES_ORDER] * assumes_order,
    )
    preprocessed, is_box = is_preprocessed(policy), isinstance(declared, Box)
    if spaces.is_ragged(declared):
        if policy.config["observation_filter"] != "NoFilter" or not preprocessed:
            raise UnsupportedError("its lists of observations are filtered, or not preprocessed.")
        return replace(plan, observation_space=as_given(declared, sampler, {}).space)
    shape = declared.shape if isinstance(declared, Box) else (flat_size(declared),)
    if preprocessed:
        before += counting(declared, policy.release)
        before += [] if is_box else [Flatten(declared)]
        before += _preprocess(declared, policy.release, order_seen=not assumes_order)
    normalize = _normalize(policy, shape)
    is_joined = preprocessed and isinstance(declared, Dict | Tuple | Discrete | MultiDiscrete)
    if normalize and not (is_box or is_joined):
        raise UnsupportedError(
            f"it filters {spaces.shorthand(declared)} observations without a preprocessor. "
            + RETRAIN
        )
    if isinstance(declared, Box) and not before:
        return _for_raw_box(plan, policy, declared, sampler, normalize)
    casts_parts = not preprocessed and policy.config["framework"] == "tf"  # as its graph is fed
    return replace(
        plan,
        observation_space=declared if casts_parts else as_given(declared, sampler, {}).space,
        input_transforms=[*before, normalize] if normalize else before,
        network_space=Box(0, 1, shape, np.float32),
    )


def flat_transforms(plan: ModulePlan, policy: SavedPolicy) -> list[Transform]:
    """For a network that takes one array, even where RLlib's model took the nest."""
    space = plan.observation_space
    if spaces.is_ragged(space):
        raise UnsupportedError(f"its observations are lists. {RETRAIN}")
    is_flat = is_preprocessed(policy) or isinstance(space, Box)
    return [*plan.input_transforms, *([] if is_flat else [Flatten(space)])]


def _arranging(policy: SavedPolicy, space: Space, sampler: Sampler) -> tuple[list[Transform], bool]:
    """Where the parts of a Dict go, and whether that had to be assumed."""
    if not (is_preprocessed(policy) and part_order.can_vary(space)):
        return [], False
    values = [sample.value for sample in sampler() if part_order.fits(space, sample.value)]
    sources = values and part_order.sources(space, values)
    return [old.SwapParts(sources)] if sources else [], not values


def counting(space: Space, release: Release) -> list[Transform]:
    """Since Ray 2.1 the preprocessor's one-hot form begins at a discrete part's `start`."""
    starts = (getattr(part, "start", 0) for part in nests.leaves(spaces.structure(space)))
    has_start = release >= (2, 1) and any(map(np.any, starts))
    return [old.CountFromZero(space)] if has_start else []


def _for_raw_box(
    plan: ModulePlan,
    policy: SavedPolicy,
    declared: Box,
    sampler: Sampler,
    normalize: Normalize | None,
) -> ModulePlan:
    """A Box goes to the filter, and on to the model, in whichever type the env gave it."""
    casts_back = policy.release >= (1, 10)
    transforms: list[Transform] = [normalize] if normalize else []
    if normalize and casts_back:
        firsts = {np.asarray(s.value).dtype for s in sampler() if s.first}
        later = [sample for sample in sampler() if not sample.first]
        then_floats = {np.asarray(s.value).dtype.kind for s in later} == {"f"}
        if then_floats and len(firsts) == 1 and (first := firsts.pop()).kind != "f":
            transforms.append(old.DropFractions(first.name, first_step_only=True))
            sampler = later.copy
    filters = {"": [normalize]} if normalize else {}
    space, notes = as_given(declared, sampler, filters, casts_back=casts_back)
    dtype: Any = np.dtype(space.dtype)
    if policy.config["framework"] == "tf" and dtype.kind == "f" != np.dtype(declared.dtype).kind:
        transforms.append(old.DropFractions(str(declared.dtype)))  # as its graph is fed
    if isinstance(normalize, old.NormalizeAsFloat):
        dtype = np.dtype(np.float32)
    fed = Box(0, 1, declared.shape, dtype.type)
    return replace(
        plan, observation_space=space, input_transforms=transforms, network_space=fed, notes=notes
    )


def recurrent_inputs(policy: SavedPolicy, action_space: Space) -> list[Transform]:
    model, transforms = policy.config["model"], list[Transform]()
    if model.get("use_lstm") and model["lstm_use_prev_action"]:
        transforms.append(old.FeedPreviousAction(action_space))
    if model.get("use_lstm") and model["lstm_use_prev_reward"]:
        transforms.append(old.FeedPreviousReward(*reward_clipping(policy)))
    return transforms


def reward_clipping(policy: SavedPolicy) -> tuple[bool, float | None]:
    """To their sign, or to a limit. Without connectors, rewards are clipped only for training."""
    clip = dict(policy.connectors or ()).get("ClipRewardAgentConnector", {})
    return bool(clip.get("sign")), clip.get("limit")


def action_transforms(policy: SavedPolicy, space: Space) -> list[Transform]:
    boxes = [part for part in nests.leaves(spaces.structure(space)) if isinstance(part, Box)]
    if not boxes:
        return []
    unsquash, clip = policy.config["normalize_actions"], policy.config["clip_actions"]
    if policy.connectors is not None:
        names = dict(policy.connectors)
        unsquash, clip = "NormalizeActionsConnector" in names, "ClipActionsConnector" in names
        if unsquash and clip and not all(box.is_bounded() for box in boxes):
            return [old.UnsquashThenClip(space)]
    elif policy.release < (1, 13):
        in_wrapper = policy.release < (1, 5)
        unsquash = unsquash and (isinstance(space, Box) or not in_wrapper)
        if unsquash and not all(box.is_bounded() and box.low.dtype.kind == "f" for box in boxes):
            raise UnsupportedError(f"it normalizes actions that have no float bounds. {RETRAIN}")
        if unsquash and clip and in_wrapper:
            return [old.ClipThenUnsquash(space)]
    return [Unsquash(space)] if unsquash else [Clip(space)] if clip else []


def _preprocess(space: Space, release: Release, *, order_seen: bool) -> list[Transform]:
    """What RLlib's preprocessors do besides flattening in sorted key order."""
    parts = _parts_in_own_order(space, "")
    if any(part.shape == _ATARI_SCREEN for part in parts.values()):
        raise UnsupportedError(
            "its observations are raw Atari screens, which RLlib resized with whichever image "
            "library was installed. Give as --env a factory that returns the env with the "
            "wrappers it was trained with, or resize in an env wrapper and train again.",
            Cure.ENV,
        )
    if release < (1, 2) and any(isinstance(part, MultiDiscrete) for part in parts.values()):
        raise WeightsError(f"its Ray did not encode MultiDiscrete observations. {RETRAIN}")
    transforms: list[Transform] = []
    if not has_sorted_keys(space):
        transforms.append(old.Reorder(_own_order(space, parts, order_seen)))
    ram = [
        np.full(flat_size(part), part.shape == _ATARI_RAM and not isinstance(part, MultiDiscrete))
        for part in parts.values()
    ]
    if len(columns := np.flatnonzero(np.concatenate(ram))):
        if release < (1, 3) and any(part.dtype == np.uint8 for part in parts.values()):
            raise UnsupportedError(f"its Ray let bytes overflow as it centred them. {RETRAIN}")
        transforms.append(old.CentreBytes(columns))
    return transforms


def _parts_in_own_order(space: Space, name: str) -> dict[str, Space]:
    if not isinstance(space, Dict | Tuple):
        return {name: space}
    children = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    found = (_parts_in_own_order(child, f"{name}.{key}") for key, child in children)
    return {path: part for parts in found for path, part in parts.items()}


def _own_order(space: Space, parts: dict[str, Space], order_seen: bool) -> Array:
    """RLlib sorts a plain dict's values but not its space, and fails unless they still fit.

    So an env with such a space gave OrderedDicts, if the sorted values would not have fitted.
    """
    by_key = nests.named_leaves(spaces.structure(space), "")
    pairs = zip(parts.values(), by_key.values(), strict=True)
    if not order_seen and all(a.shape == b.shape for a, b in pairs):
        raise UnsupportedError(
            "its observation Dict's keys are not in sorted order, so the order in which RLlib "
            f"joined the parts depended on the type of dict that the env gave. {NAME_THE_ENV}",
            Cure.ENV,
        )
    ends = dict(zip(by_key, np.cumsum([flat_size(part) for part in by_key.values()]), strict=True))
    return np.concatenate([np.arange(ends[k] - flat_size(p), ends[k]) for k, p in parts.items()])


def _normalize(policy: SavedPolicy, shape: tuple[int, ...]) -> Normalize | None:
    wanted = policy.config["observation_filter"]
    saved = next((p for name, p in policy.connectors or () if name in _FILTER_CONNECTORS), None)
    if saved is None and wanted == "NoFilter":
        return None
    if saved is None and wanted not in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
        raise UnsupportedError(f"it uses an observation_filter of its own. {RETRAIN}")
    fields = attributes(policy.filter if saved is None else saved)
    statistics = fields.get("running_stats", fields.get("rs"))
    if statistics is None:
        raise CheckpointError(
            f"it was trained with a {wanted}, whose statistics are in the algorithm's state file "
            "and not with the policy. Give the whole checkpoint folder, in the pickle format."
        )
    if isinstance(statistics, list) and len(statistics) == 1:
        statistics = statistics[0]
    if fields.get("no_preprocessor"):
        raise UnsupportedError(f"it filters observations without a preprocessor. {RETRAIN}")
    count, mean, squares = filter_moments(attributes(statistics))
    if count < 2:
        raise CheckpointError(
            f"its {wanted} has seen {count} observations, so it was saved before training or "
            "never got the workers' statistics. Use another checkpoint."
        )
    if not (mean.shape == squares.shape == shape and np.isfinite([mean, squares]).all()):
        raise CheckpointError(
            f"its filter's statistics of the shape {mean.shape} are not finite, or do not fit "
            f"observations of {shape}. If you gave an env, check that it is the one it trained on."
        )
    early = "no_preprocessor" not in fields  # that is, before Ray 1.10
    scale = np.sqrt(squares / (count - 1)) + (1e-8 if early else 1e-6)
    # A TensorFlow graph casts to the observation's type when it is fed, whatever the filter gave.
    as_float = early and policy.config["framework"] != "tf"
    return (old.NormalizeAsFloat if as_float else Normalize)(
        mean if fields["demean"] else np.zeros(shape),
        scale if fields["destd"] else np.ones(shape),
        fields["clip"] and float(fields["clip"]),
    )
