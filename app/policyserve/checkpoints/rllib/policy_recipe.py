"""Rebuild an old-stack Policy with the installed RLlib, as `Policy.from_state` would."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.rllib.algorithms.registry import get_policy_class
from ray.rllib.policy.policy import PolicySpec

from policyserve.checkpoints.rllib.code_identity import identify_class, is_users
from policyserve.checkpoints.rllib.modules.policy_module import PolicyModule
from policyserve.checkpoints.rllib.modules.restoring import building, check_fit
from policyserve.checkpoints.rllib.process_state import hushed
from policyserve.checkpoints.rllib.rllib_private import policy_to_act, register, registered
from policyserve.checkpoints.rllib.saved import SavedCode
from policyserve.checkpoints.rllib.unpickling import require_present, unpickle
from policyserve.errors import CheckpointError, Cure
from policyserve.policy.distributions import Distribution

_ON_THE_CPU = {
    "num_gpus": 0,
    "worker_index": 0,
    "_fake_gpus": False,
    "torch_compile_learner": False,
}
_OF_ACTING = ("model", "q_model_config", "policy_model_config", "num_atoms", "v_min", "v_max")


@dataclass(frozen=True)
class PolicyRecipe:
    name: str
    cls: type
    spaces: tuple[Any, Any]
    config: dict[str, Any]
    registered: dict[tuple[str, str], Any]
    """The models and distributions that the config names, since a worker may not know them."""
    weights: dict[str, Any]
    rule: Distribution | None
    known: bool
    by_its_model: bool = True
    """False leaves all of acting to the Policy's own `compute_actions`."""

    @classmethod
    def of(
        cls, name: str, saved: SavedCode, weights: Any, rule: Distribution | None, *, known: bool
    ) -> "PolicyRecipe":
        with hushed():
            fields = unpickle(saved)
        kind, config = fields["policy_class"], fields["config"]
        require_present(kind)
        if isinstance(kind, str) and get_policy_class(kind) is None:
            raise CheckpointError(
                f"it is a {kind}, which the installed RLlib does not have. "
                "Export it with --python.",
                Cure.PYTHON,
            )
        with building(name, 0):
            spec = PolicySpec.deserialize(fields)
        config = (config if isinstance(config, dict) else config.to_dict()) | _ON_THE_CPU
        found = registered(config)
        spaces = spec.observation_space, spec.action_space
        return cls(name, spec.policy_class, spaces, config, found, weights, rule, known)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (cloudpickle.dumps(vars(self)),)

    def build(self, *, inference_only: bool = False, seed: int = 0) -> PolicyModule:
        with building(self.name, seed):
            register(self.registered)
            config = self.config | {"model": dict(self.config["model"])}
            policy = policy_to_act(self.cls, *self.spaces, config)
            if isinstance(expected := policy.get_weights(), dict):
                check_fit(self.weights, expected, f"The saved weights do not fit {self.name}")
            policy.set_weights(self.weights)
            return PolicyModule(policy, self.rule, by_its_model=self.by_its_model).eval()

    @property
    def classes(self) -> list[Any]:
        return [self.cls, *self.registered.values()]

    def identity(self, module: Any) -> Any:
        classes = [self.cls, *self.registered.values(), *map(type, list(module.modules())[1:])]
        own = [c for c in dict.fromkeys(classes) if isinstance(c, type) and is_users(c)]
        return {
            "code": [identify_class(kind) for kind in (self.cls, *own)],
            "config": {key: self.config.get(key) for key in _OF_ACTING},
            "weights": {name: np.asarray(value) for name, value in self.weights.items()},
        }


def _from_bytes(data: bytes) -> PolicyRecipe:
    with hushed():
        return PolicyRecipe(**cloudpickle.loads(data))
