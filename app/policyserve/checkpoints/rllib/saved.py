"""What passes between the checkpoint readers and this layer. Imports neither Ray nor torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from policyserve.spaces import Space

_ALGORITHMS = "ray.rllib.algorithms"
MASKING_MODULE = (
    "ray.rllib.examples.rl_modules.classes.action_masking_rlm:ActionMaskingTorchRLModule"
)

KNOWN_MODULES = frozenset(
    [
        f"{_ALGORITHMS}.{name}.torch.default_{name}_torch_rl_module:Default{name.upper()}TorchRLModule"
        for name in ("appo", "bc", "cql", "dqn", "iql", "ppo", "sac", "tqc")
    ]
    + [MASKING_MODULE]
)
"""Classes whose forward pass has no branch on the data, so that tracing them is safe."""

KNOWN_CATALOGS = frozenset(
    f"{_ALGORITHMS}.{name}.{name}_catalog:{name.upper()}Catalog"
    for name in ("bc", "dqn", "ppo", "sac", "tqc")
)


@dataclass(frozen=True)
class SavedCode:
    """A pickle that is not opened yet, since opening it runs its code."""

    file: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class SavedState:
    file: str
    content: SavedCode | dict[Any, Any] | None
    """None if the file is not there."""


@dataclass(frozen=True, kw_only=True)
class SavedModule:
    name: str
    known_class: str | None
    """One of KNOWN_MODULES, if the fields here are all it takes and no pickle need be opened."""
    observation_space: Space
    action_space: Space
    model_config: dict[str, Any]
    weights: dict[str, Any] = field(repr=False)
    weights_file: str
    constructor: SavedCode
    pickled_state: SavedCode | None
    actor_only: bool = False
    """The weights are only those that acting needs."""
    needs_floats: bool = False
    """It took integers, which the installed class does not."""


@dataclass(frozen=True)
class SavedContainer:
    """A MultiRLModule of the user's own class, with the modules that its EnvRunners had."""

    constructor: SavedCode
    state: SavedState
    read_modules: Callable[[], dict[str, SavedModule]]
