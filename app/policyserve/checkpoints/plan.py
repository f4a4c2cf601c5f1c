"""What a reader says of one module: its spaces, transforms and action rule, and its network."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gymnasium.spaces import Dict

from policyserve import spaces
from policyserve.envs import EnvSpec
from policyserve.nests import Nest
from policyserve.policy.distributions import Distribution
from policyserve.policy.transforms import Transform
from policyserve.spaces import MASK_KEY, Space

if TYPE_CHECKING:
    from policyserve.checkpoints.rllib.modules.restoring import Recipe
    from policyserve.policy.networks.onnx_network import Graphs


@dataclass(frozen=True)
class GraphSource:
    """A network that is an ONNX graph already, so that it needs neither Ray nor torch."""

    graphs: Callable[[], "Graphs"]
    initial_state: dict[str, Nest]
    version: Callable[[], str]


@dataclass(frozen=True)
class TorchSource:
    """A network that the installed RLlib builds. Probes then find its rule and its version."""

    recipes: Callable[[], Iterable["Recipe"]]
    """The ways to build it. The first that can act is taken."""
    env: EnvSpec
    """Made only if the network fails on every made-up observation."""
    timestep: int | None
    several_agents: bool = False
    """Whether RLlib may have given it more than one agent's rows at once."""
    cpu_only: bool = False


@dataclass(frozen=True, kw_only=True)
class ModulePlan:
    """The fields that PolicyFunction also has mean the same here."""

    observation_space: Space
    action_space: Space
    input_transforms: Sequence[Transform]
    action_transforms: Sequence[Transform]
    network_space: Space | None = None
    """The observation space after the transforms, where the reader has worked it out."""
    network_name: str = ""
    network: GraphSource | TorchSource | None = field(default=None, repr=False)
    """None until the reader has found how to run it."""
    rule: Distribution | None = None
    algorithm: str = ""
    masked: bool = False
    cannot_explore: str | None = None
    samples: Nest = None
    assumes_order: bool = False
    notes: Sequence[str] = ()
    unproved: Sequence[str] = ()
    """Notes that hold only until the RLlib that trained it has been compared with it."""
    rllib_runs: Sequence[str] = ()
    """The parts for which there is no fast path, so that RLlib's or the user's code runs."""
    scripted: bool = False
    """It has no weights, like a random opponent."""

    @property
    def fed_space(self) -> Space:
        return self.observation_space if self.network_space is None else self.network_space

    def around_network(self) -> list[Any]:
        """All but the network and its rule, as a version hashes it."""
        sides = self.input_transforms, self.action_transforms
        return [self.observation_space, self.action_space, *sides]


def has_mask(space: Space) -> bool:
    return isinstance(space, Dict) and bool(getattr(space.spaces.get(MASK_KEY), "shape", None))


def describe(plan: ModulePlan) -> dict[str, Any]:
    """As `inspect` gives a module."""
    return {
        "network": plan.network_name,
        "observation_space": spaces.to_json(plan.observation_space),
        "action_space": spaces.to_json(plan.action_space),
        "transforms": [it.describe() for it in (*plan.input_transforms, *plan.action_transforms)],
        "path": "rllib" if plan.rllib_runs else "fast",
        "rllib_runs": list(plan.rllib_runs),
    }
