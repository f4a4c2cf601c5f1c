"""Rebuild an RLModule with every one of its trained weights.

RLlib's own restore builds an empty base class when an import fails, and ignores missing weights.
"""

import importlib
import inspect
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from typing import Any, Protocol

import numpy as np
from ray import cloudpickle
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.rl_module import RLModule

from policyserve.checkpoints.rllib.code_identity import identify_class, is_users
from policyserve.checkpoints.rllib.process_state import hushed, seeded
from policyserve.checkpoints.rllib.saved import SavedModule
from policyserve.checkpoints.rllib.unpickling import require_present, unpickle
from policyserve.errors import CheckpointError, Cure, PolicyServeError, summarize


class Recipe(Protocol):
    """All it takes to build a module again. It pickles even if the class is a script's."""

    @property
    def name(self) -> str: ...

    @property
    def known(self) -> bool:
        """Whether it is one of RLlib's default modules, which need few probes."""

    def build(self, *, inference_only: bool = False, seed: int = 0) -> Any:
        """`inference_only` gives the variant that EnvRunners act with."""

    @property
    def classes(self) -> list[Any]:
        """Those that the checkpoint names, whose files are part of the policy's version."""

    def identity(self, module: Any) -> Any:
        """What makes this module act as it does, for the policy's version."""


@contextmanager
def building(what: str, seed: int) -> Iterator[None]:
    try:
        with hushed(), seeded(seed):
            yield
    except PolicyServeError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(frame.filename)} line {frame.lineno}"
        raise CheckpointError(
            f"Building {what} failed ({summarize(error)}, at {place}). Use the versions of "
            "its code, Ray and Python that training used, which --python does.",
            Cure.PYTHON,
        ) from error


@dataclass(frozen=True)
class ModuleRecipe:
    cls: type
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weights: dict[str, Any]
    weights_file: str
    known: bool

    @classmethod
    def of(cls, saved: SavedModule) -> "ModuleRecipe":
        if saved.known_class is not None:
            module_name, _, class_name = saved.known_class.partition(":")
            kwargs = {
                "observation_space": saved.observation_space,
                "action_space": saved.action_space,
                "model_config": saved.model_config,
                "inference_only": saved.actor_only,
            }
            module_class = getattr(importlib.import_module(module_name), class_name)
            return cls(module_class, (), kwargs, saved.weights, saved.weights_file, True)
        call = unpickle(saved.constructor)
        args, kwargs = call["ctor_args_and_kwargs"]
        require_present([call["class"], kwargs.get("catalog_class")])
        kwargs = _accepted(call["class"], kwargs)
        weights = unpickle(saved.pickled_state) if saved.pickled_state else saved.weights
        return cls(call["class"], tuple(args), kwargs, weights, saved.weights_file, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (cloudpickle.dumps(vars(self)),)

    @property
    def name(self) -> str:
        return self.cls.__name__

    def build(self, *, inference_only: bool = False, seed: int = 0) -> Any:
        kwargs = dict(self.kwargs)
        # Only a module built by hand keeps a dataclass, which RLlib's slim variants cannot read.
        by_hand = is_dataclass(kwargs.get("model_config"))
        if inference_only and "inference_only" in kwargs and not by_hand:
            kwargs["inference_only"] = True
        with building(f"{self.name} for {self.weights_file}", seed):
            return self.restore(self.cls(*self.args, **kwargs), allow_unused=inference_only)

    def restore(self, module: Any, *, allow_unused: bool) -> Any:
        assert isinstance(module, RLModule)
        has_targets = isinstance(module, TargetNetworkAPI) and not module.inference_only
        if has_targets and self.weights.keys() - module.get_state().keys():
            module.make_target_networks()
        misfit = f"The weights in {self.weights_file} do not fit {self.name}"
        check_fit(self.weights, module.get_state(), misfit, allow_unused=allow_unused)
        module.set_state(self.weights)
        return module.eval() if hasattr(module, "eval") else module

    @property
    def classes(self) -> list[Any]:
        return [self.cls, self.kwargs.get("catalog_class")]

    def identity(self, module: Any) -> Any:
        parts = module.modules() if hasattr(module, "modules") else []
        classes = dict.fromkeys([self.cls, *(type(p) for p in parts if is_users(type(p)))])
        config = self.kwargs.get("model_config") or {}
        return {
            "code": [identify_class(cls) for cls in classes],
            "config": config if isinstance(config, dict) else vars(config),
            "weights": {k: _as_array(v) for k, v in self.weights.items()},
        }


def check_fit(
    saved: dict[str, Any], expected: dict[str, Any], misfit: str, *, allow_unused: bool = False
) -> None:
    faults = {
        "missing": [key for key in expected if key not in saved],
        "unused": [key for key in saved if key not in expected and not allow_unused],
        "of another shape": [
            f"{key} {saved[key].shape}, not {wanted.shape}"
            for key, wanted in expected.items()
            if isinstance(wanted, np.ndarray)
            and isinstance(saved.get(key), np.ndarray)
            and saved[key].shape != wanted.shape
        ],
        "not a number": [
            key
            for key in expected
            if isinstance(saved.get(key), np.ndarray)
            and saved[key].dtype.kind == "f"
            and np.isnan(saved[key]).any()
        ],
    }
    found = "; ".join(f"{len(keys)} {what}: {keys[0]}" for what, keys in faults.items() if keys)
    if found:
        raise CheckpointError(
            f"{misfit} ({found}). "
            "Use the files of one sound checkpoint, and the module's code as it was trained."
        )


def _accepted(cls: type, kwargs: dict[str, Any]) -> dict[str, Any]:
    """RLlib saves all of `RLModule`'s arguments, also those that a subclass does not take."""
    parameters = inspect.signature(cls).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return kwargs
    unused = ("learner_only", "inference_only", "catalog_class")
    return {k: v for k, v in kwargs.items() if k in parameters or k not in unused}


def _as_array(value: Any) -> Any:
    return value.detach().numpy() if hasattr(value, "detach") else value


def _from_bytes(data: bytes) -> ModuleRecipe:
    with hushed():
        return ModuleRecipe(**cloudpickle.loads(data))
