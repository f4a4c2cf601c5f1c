"""`policyserve.load`."""

import logging
from collections.abc import Mapping
from typing import Any, Unpack

from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.checkpoints.teams import build_team
from policyserve.errors import InputError
from policyserve.policy.agents.agents import Agents
from policyserve.policy.policy import Policy
from policyserve.policy.queries import require_alone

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
    """Load a trained policy. No Algorithm or Ray cluster is started.

    Args:
        source: A path, an `s3://` or `gs://` URI, or Ray's Checkpoint or Result.
        module_id: Picks one module of a multi-agent checkpoint.
        device: `auto` (CUDA if there is a GPU), `cpu`, `cuda` or `cuda:N`.
        runtime: `auto`, `torch` or `onnx`. `auto` logs a warning if it falls back to torch.
    """
    checkpoint = open_checkpoint(source, SourceOptions.of(options))
    function = checkpoint.build(module_id, device=device, runtime=runtime)
    require_alone(function)
    for note in function.notes:
        logger.warning(note)
    policy = Policy(function)
    policy._origin = checkpoint.location, options, checkpoint.choose_module(module_id)
    return policy


@spelling_out_options
def load_agents(
    source: Any,
    *,
    agents: Mapping[Any, str] | None = None,
    device: str = "auto",
    runtime: str = "auto",
    **options: Unpack[SourceKeywords],
) -> Agents:
    """Load the modules that play a multi-agent checkpoint, to act for a whole env step at once.

    Args:
        agents: Gives some agents a module, in place of the one that the checkpoint maps them to.
        source, device, runtime: As for `load`.
    """
    if not isinstance(agents, Mapping | None):
        raise InputError(f"agents: expected a dict from agent to module, received {agents!r}.")
    checkpoint = open_checkpoint(source, SourceOptions.of(options))
    assigned = {str(agent): module for agent, module in (agents or {}).items()}
    team = build_team(checkpoint, assigned, device=device, runtime=runtime)
    for note in dict.fromkeys(note for f in team.functions.values() for note in f.notes):
        logger.warning(note)
    return Agents(team)
