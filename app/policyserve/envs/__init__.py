"""Every way to get an env, and to see what it is."""

from policyserve.envs.env_config import EnvConfig, SubEnvIndex
from policyserve.envs.introspection import (
    Delegate,
    agents_of,
    declared_agents,
    forgets_at_reset,
    innermost,
    is_multi_agent,
    spaces_of,
    takes_seed,
)
from policyserve.envs.making import EnvMaker, EnvSpec
from policyserve.envs.names import name_of
from policyserve.envs.old_gym import OldGymAdapter
from policyserve.verification.helper.envs.insides import has_time_limit, layers, merged_config

__all__ = [
    "Delegate",
    "EnvConfig",
    "EnvMaker",
    "EnvSpec",
    "OldGymAdapter",
    "SubEnvIndex",
    "agents_of",
    "declared_agents",
    "forgets_at_reset",
    "has_time_limit",
    "innermost",
    "is_multi_agent",
    "layers",
    "merged_config",
    "name_of",
    "spaces_of",
    "takes_seed",
]
