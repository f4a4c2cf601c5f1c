"""RLModules from before RLlib saved its connectors. They run as the installed Ray's classes."""

from policyserve.checkpoints.base import ModuleSummary
from policyserve.checkpoints.readers.new_stack.earlier_modules import (
    input_casts,
    is_earlier_default,
    upgrade,
)
from policyserve.checkpoints.readers.old_stack import pipeline
from policyserve.checkpoints.readers.old_stack.contents import class_name, explaining
from policyserve.checkpoints.readers.old_stack.reader import OldStackCheckpoint
from policyserve.checkpoints.readers.old_stack.refusals import RETRAIN, check_config
from policyserve.checkpoints.remedies import IncurableError
from policyserve.checkpoints.rllib.saved import SavedCode, SavedModule
from policyserve.errors import UnsupportedError
from policyserve.policy.function import PolicyFunction
from policyserve.policy.transforms import Transform


class EarlyModuleCheckpoint(OldStackCheckpoint):
    format = "early new API stack"

    def summarize(self, module_id: str) -> ModuleSummary:
        module, before, after = self._parts(module_id)
        observations, actions = self._spaces(self._run.policies[module_id]())
        return ModuleSummary(
            network=module.name,
            observation_space=observations,
            action_space=actions,
            transforms=[transform.describe() for transform in before + after],
        )

    def _build(self, module_id: str, device: str, runtime: str) -> PolicyFunction:
        module, before, after = self._parts(module_id)
        policy = self._run.policies[module_id]()
        observations, actions = self._spaces(policy)

        from policyserve.checkpoints.rllib.assembly import Parts, assemble, has_mask
        from policyserve.checkpoints.rllib.modules.restoring import ModuleRecipe

        parts = Parts(
            ModuleRecipe.of(module),
            observation_space=observations,
            action_space=actions,
            input_transforms=before,
            action_transforms=after,
            masked=has_mask(observations) and has_mask(module.observation_space),
            algorithm=self.algorithm,
            timestep=policy.timestep,
            env=self.env,
        )
        return assemble(parts, device, runtime)

    def _parts(self, module_id: str) -> tuple[SavedModule, list[Transform], list[Transform]]:
        policy, where = self._run.policies[module_id](), self._subject(module_id)
        with explaining(where):
            module, config = policy.module, policy.config
            assert module is not None
            if policy.release < (2, 6):
                raise UnsupportedError(
                    f"it is an RLModule of Ray {self.ray_version}, where that API was a preview "
                    f"with other networks. {RETRAIN}"
                )
            if not is_earlier_default(module.cls, module.catalog):
                raise UnsupportedError(
                    f"it is a {class_name(module.cls)} with the catalog {module.catalog}, written "
                    f"for Ray {self.ray_version}; of that release we read only RLlib's default "
                    "torch modules. Port the class, and save it with the installed Ray."
                )
            if config.get("_env_to_module_connector") or config.get("_module_to_env_connector"):
                raise IncurableError(
                    f"it was trained with connectors, and Ray {self.ray_version} saved neither "
                    "them nor a filter's statistics. Train it again with Ray 2.40 or later."
                )
            check_config(config)
            observations, actions = self._spaces(policy)
            observing = pipeline.observing(policy, observations)
            saved = SavedModule(
                name=class_name(module.cls),
                known_class=None,
                observation_space=observing.network_space,
                action_space=actions,
                model_config=module.model_config,
                weights=dict(policy.weights),
                weights_file=where,
                constructor=SavedCode(where, b""),
                pickled_state=None,
            )
            saved = upgrade(saved, module.cls, model_config_dict=True)
            return (
                saved,
                observing.transforms + input_casts(saved),
                pipeline.action_transforms(policy, actions),
            )
