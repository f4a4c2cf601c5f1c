"""Run an RLModule from before RLlib saved its connectors as the installed Ray's class."""

from dataclasses import replace
from typing import Any

from policyserve.checkpoints.plan import ModulePlan, TorchSource
from policyserve.checkpoints.readers.new_stack.earlier_modules import (
    input_casts,
    is_earlier_default,
    upgrade,
)
from policyserve.checkpoints.readers.old_stack import pipeline
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy, class_name
from policyserve.checkpoints.readers.old_stack.refusals import RETRAIN
from policyserve.checkpoints.rllib.saved import SavedCode, SavedModule
from policyserve.envs import EnvSpec
from policyserve.errors import IncurableError, UnsupportedError


def as_module(
    plan: ModulePlan, policy: SavedPolicy, env: EnvSpec, where: str, ray_version: str | None
) -> ModulePlan:
    module, config = policy.module, policy.config
    assert module is not None
    if policy.release < (2, 6):
        raise UnsupportedError(
            f"it is an RLModule of Ray {ray_version}, where that API was a preview with other "
            f"networks. {RETRAIN}"
        )
    if not is_earlier_default(module.cls, module.catalog):
        raise UnsupportedError(
            f"it is a {class_name(module.cls)} with the catalog {module.catalog}, written for Ray "
            f"{ray_version}; of that release we read only RLlib's default torch modules. Port the "
            "class, and save it with the installed Ray."
        )
    if config.get("_env_to_module_connector") or config.get("_module_to_env_connector"):
        raise IncurableError(
            f"it was trained with connectors, and Ray {ray_version} saved neither them nor a "
            "filter's statistics. Train it again with Ray 2.40 or later."
        )
    before = pipeline.flat_transforms(plan, policy)
    saved = SavedModule(
        name=class_name(module.cls),
        known_class=None,
        observation_space=plan.fed_space,
        action_space=plan.action_space,
        model_config=module.model_config,
        weights=dict(policy.weights),
        weights_file=where,
        constructor=SavedCode(where, b""),
        pickled_state=None,
    )
    saved = upgrade(saved, module.cls, model_config_dict=True)

    def recipes() -> list[Any]:
        from policyserve.checkpoints.rllib.modules.restoring import ModuleRecipe

        return [ModuleRecipe.of(saved)]

    return replace(
        plan,
        input_transforms=before + input_casts(saved),
        network_name=saved.name,
        network=TorchSource(recipes, env, policy.timestep),
    )
