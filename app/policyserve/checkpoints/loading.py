"""`policyserve.load`."""

import logging
from collections.abc import Mapping
from typing import Any

from policyserve.checkpoints.base import SourceOptions
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.policy.policy import Policy

logger = logging.getLogger("policyserve")


def load(
    source: Any,
    *,
    module_id: str | None = None,
    device: str = "auto",
    runtime: str = "auto",
    assume_default_connectors: bool = False,
    env: str | None = None,
    env_config: Mapping[str, Any] | None = None,
    metric: str | None = None,
    mode: str | None = None,
) -> Policy:
    """Load a trained policy. No Algorithm, Ray cluster or env is started.

    Args:
        source: A path, an `s3://` or `gs://` URI, or Ray's Checkpoint or Result.
        module_id: Picks one module of a multi-agent checkpoint.
        device: `auto` (CUDA if there is a GPU), `cpu`, `cuda` or `cuda:N`.
        runtime: `auto`, `torch` or `onnx`. `auto` logs a warning if it falls back to torch.
        assume_default_connectors: Accept a module that was copied out without its connectors.
        env, env_config: Supply the spaces to a checkpoint that stores none.
        metric, mode: Which checkpoint of a Tune folder is the best.
    """
    options = SourceOptions(
        assume_default_connectors=assume_default_connectors,
        env=env,
        env_config=env_config,
        metric=metric,
        mode=mode,
    )
    function = open_checkpoint(source, options).build(module_id, device=device, runtime=runtime)
    for note in function.notes:
        logger.warning(note)
    return Policy(function)
