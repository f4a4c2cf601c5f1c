"""Keras's LSTM has hard-sigmoid gates in TensorFlow 1, and sigmoid gates in TensorFlow 2."""

from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.defaults import has_weight
from policyserve.errors import CheckpointError, Cure, InputError, UnsupportedError

_UNKNOWN = (
    "it is an LSTM, whose gates differ between TensorFlow 1 and 2, and no file tells which of them "
    "trained it."
)


def has_hard_gates(policy: SavedPolicy) -> bool:
    config = policy.config
    if policy.torch or not config["model"].get("use_lstm") or config["model"].get("custom_model"):
        return False
    # RLlib refuses tf2 on TensorFlow 1, and only later releases of 2 name the cell in its weights.
    if config["framework"] == "tf2" or has_weight(policy.weights, "/lstm_cell"):
        return False
    if policy.release >= (2, 0):  # which holds its config, so that none can be given
        raise UnsupportedError(f"{_UNKNOWN} Export it with --python.")
    if (version := config.get("tensorflow_version")) is None:
        raise CheckpointError(
            f'{_UNKNOWN} Put `tensorflow_version: "1"` or `"2"` in a YAML file, and give that with '
            "--training-config. It amends any config that is beside the checkpoint.",
            Cure.TRAINING_CONFIG,
        )
    if (major := str(version).strip().partition(".")[0]) not in ("1", "2"):
        raise InputError(f'tensorflow_version: expected one such as "1.15", received {version!r}.')
    return major == "1"
