"""`policyserve.load`."""

import logging
from typing import Any, Unpack

from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.policy.policy import Policy

logger = logging.getLogger("policyserve")


@spelling_out_options
def load(
    source: Any,
    *,
    module_id: str | None = None,
    device: str = "auto",
    runtime: str = "auto",
    **options: Unpack[SourceKeywords],
) -> Policy:
    """Load a trained policy. No Algorithm, Ray cluster or env is started.

    Args:
        source: A path, an `s3://` or `gs://` URI, or Ray's Checkpoint or Result.
        module_id: Picks one module of a multi-agent checkpoint.
        device: `auto` (CUDA if there is a GPU), `cpu`, `cuda` or `cuda:N`.
        runtime: `auto`, `torch` or `onnx`. `auto` logs a warning if it falls back to torch.
    """
    checkpoint = open_checkpoint(source, SourceOptions.of(options))
    function = checkpoint.build(module_id, device=device, runtime=runtime)
    for note in function.notes:
        logger.warning(note)
    return Policy(function)
