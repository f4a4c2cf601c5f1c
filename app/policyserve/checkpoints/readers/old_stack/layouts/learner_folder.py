"""The first layout of the new API stack, from Ray 2.10: modules in `learner/module_state/<id>/`."""

from functools import cache, partial
from typing import Any

from policyserve.checkpoints.agent_map import DEFAULT_MODULE
from policyserve.checkpoints.layout import MODULE_METADATA, Layout
from policyserve.checkpoints.pickles.inert import attributes, read_inert, reading
from policyserve.checkpoints.pickles.serialized import space_from_dict
from policyserve.checkpoints.pickles.state_files import read_json
from policyserve.checkpoints.pickles.torch_files import read_torch_file
from policyserve.checkpoints.readers.old_stack.contents import (
    EarlyModule,
    SavedPolicy,
    SavedRun,
    class_name,
)
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.config_file import read_training_config
from policyserve.checkpoints.training.releases import release_of
from policyserve.checkpoints.training.required_keys import require_module_keys
from policyserve.errors import CheckpointError, Cure, UnsupportedError
from policyserve.storage import Location

_DEFAULT_CONFIG = {"framework_str": "torch", "normalize_actions": True, "clip_actions": False}


def read_learner_folder(layout: Layout, options: SourceOptions) -> SavedRun:
    if layout.root is None:
        return _read_lone_module(layout.modules, options)
    modules, only, file = layout.modules, layout.only, layout.root / "algorithm_state.pkl"
    state, metadata = read_inert(file), read_json(modules / MODULE_METADATA)
    with reading(file):
        config, algorithm = attributes(state["config"]), class_name(state["algorithm_class"])
    with reading(modules / MODULE_METADATA):
        names = [only] if only else sorted(metadata["module_spec_dict"]["module_specs"])
        return SavedRun(
            ray_version=str(metadata["ray_version"]),
            algorithm=algorithm,
            policies={n: cache(partial(_read_module, modules / n, config)) for n in names},
            partial=only is not None,
        )


def _read_lone_module(folder: Location, options: SourceOptions) -> SavedRun:
    given = read_training_config(options.training_config) if options.training_config else {}
    if not (given or options.assume_default_connectors):
        raise CheckpointError(
            f"{folder} is a module without its config, which says how actions are scaled. Give "
            "the whole checkpoint, or the config with --training-config. Or pass "
            "assume_default_connectors=True "
            "(--assume-default-connectors) if training left the connectors as they were.",
            Cure.TRAINING_CONFIG,
        )
    policy = _read_module(folder, _DEFAULT_CONFIG | given)
    if not options.assume_default_connectors and policy.action_space is not None:
        require_module_keys(given, policy.action_space)
    return SavedRun(
        ray_version=read_json(folder / MODULE_METADATA).get("ray_version"),
        algorithm="RLModule",
        policies={DEFAULT_MODULE: lambda: policy},
        uses_given_config=bool(options.training_config),
    )


def _read_module(folder: Location, config: dict[str, Any]) -> SavedPolicy:
    metadata = read_json(folder / MODULE_METADATA)
    if config.get("framework_str") != "torch":
        raise UnsupportedError(
            f"{folder} is a TensorFlow RLModule, which RLlib has since dropped. Load it with the "
            "Ray that wrote it, or train it again with torch."
        )
    weights = read_torch_file(folder / "module_state_dir/module_state.pt")
    with reading(folder / MODULE_METADATA):
        spec = metadata["module_spec_dict"]
        saved = spec["module_config"]
        # The EnvRunner never read `observation_filter` or ran a preprocessor.
        acting = {"framework": "torch", "observation_filter": "NoFilter", "preprocessor_pref": None}
        return SavedPolicy(
            release=release_of(metadata["ray_version"]),
            config=config | acting,
            weights=weights,
            by_rollout_worker=False,
            observation_space=space_from_dict(saved["observation_space"]),
            action_space=space_from_dict(saved["action_space"]),
            module=EarlyModule(
                spec["module_class"], saved["catalog_class_path"], saved["model_config_dict"]
            ),
        )
