"""The parts of a multi-agent checkpoint that are the user's code."""

from collections.abc import Callable
from typing import Any

from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from policyserve.checkpoints.rllib.modules.forward import ACTING_METHODS
from policyserve.checkpoints.rllib.process_state import hushed
from policyserve.checkpoints.rllib.saved import SavedCode
from policyserve.checkpoints.rllib.unpickling import require_present, unpickle
from policyserve.errors import CheckpointError, UnsupportedError, summarize


def load_agent_mapping(saved: SavedCode) -> Callable[[Any, str], str]:
    with hushed():
        function = unpickle(saved)
    require_present(function)

    def module_of(agent: Any, episode_id: str) -> str:
        try:
            return str(function(agent, MultiAgentEpisode(id_=episode_id)))
        except Exception as error:
            raise CheckpointError(
                f"The policy_mapping_fn failed for the agent {agent!r} ({summarize(error)}). "
                "Name the modules with --agent AGENT=MODULE."
            ) from error

    return module_of


def refuse_joint_forward_pass(container: SavedCode) -> None:
    with hushed():
        cls = unpickle(container)["class"]
    require_present(cls)
    for method in (*ACTING_METHODS, "_forward"):
        if getattr(cls, method) is not getattr(MultiRLModule, method):
            raise UnsupportedError(
                f"{cls.__name__} overrides {method}, so its modules act together, as with a shared "
                "encoder, and one cannot be served alone. Give each module its whole network."
            )
