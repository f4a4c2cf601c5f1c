"""Find the config of a `checkpoint-N` file. Ray 1 kept it beside the file, if anywhere."""

import json
from typing import Any

from policyserve.checkpoints.pickles.inert import attributes, is_name, read_inert
from policyserve.checkpoints.training.config_file import as_config, read_training_config
from policyserve.storage import Location


def trial_config(folder: Location, metadata: dict[str, Any]) -> dict[str, Any]:
    """Empty if there is none. Results have all of it, and `params` what the owner set."""
    pickled = _pickled_params(folder)
    if logged := _logged_config(folder):
        # JSON has only the text of arrays, objects and classes; the pickle has their values.
        kept = ("env_config", "multiagent", *["env"] * is_name(pickled.get("env")))
        return logged | {key: pickled[key] for key in kept if key in pickled}
    if config := as_config(attributes(metadata.get("last_result")).get("config")) or pickled:
        return dict(config)
    file = _beside(folder, "params.json")
    return dict(read_training_config(file)) if file else {}


def _logged_config(folder: Location) -> dict[str, Any] | None:
    for place in (folder.parent, folder):
        if (log := place / "result.json").is_file():
            for line in log.read_bytes().splitlines():
                try:
                    return dict(as_config(json.loads(line)["config"]))
                except (ValueError, KeyError, TypeError):
                    continue
    return None


def _pickled_params(folder: Location) -> dict[str, Any]:
    file = _beside(folder, "params.pkl")
    return dict(as_config(read_inert(file))) if file else {}


def _beside(folder: Location, name: str) -> Location | None:
    return next((file for file in (folder.parent / name, folder / name) if file.is_file()), None)
