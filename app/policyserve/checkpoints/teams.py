"""Build the modules that play a multi-agent source, with its mapping from agents to modules."""

from collections.abc import Mapping
from functools import partial

from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.errors import CheckpointError, InputError
from policyserve.policy.agents.mapping import takes_integers
from policyserve.policy.agents.team import Team
from policyserve.policy.versions import combine


def build_team(
    checkpoint: Checkpoint, assigned: Mapping[str, str], *, device: str, runtime: str
) -> Team:
    """`assigned` gives some agents a module in place of the mapping's."""
    source, build = checkpoint.agents, partial(checkpoint.build, device=device, runtime=runtime)
    known, agents = source.modules, list(map(str, source.agent_ids))
    for agent, module in assigned.items():
        if module not in known or (agents and agent not in agents):
            raise InputError(
                f"agents: expected modules from {list(known)}"
                f"{f' for agents from {agents}' if agents else ''}, received {agent}={module}."
            )
    mapping = default = replaced = None
    fixed = dict(assigned)
    # One module of several must not answer for the others' agents, where we know which they are.
    has_sides = source.unsaved_modules or (source.partial and source.fixed())
    if len(known) == 1 and not has_sides:
        default = known[0]
        functions = {default: build(default)}
    elif source.fixed() or _has_mapping(source, required=not assigned):
        functions = checkpoint.build_playing(assigned, device=device, runtime=runtime)
        fixed, replaced = (source.fixed() or {}) | fixed, source.replaced_mapping()
        if not agents or any(agent not in fixed for agent in agents):
            mapping = source.mapping()
    else:
        functions = {module: build(module) for module in sorted(set(assigned.values()))}
    if absent := sorted(set(fixed.values()) - functions.keys()):
        raise CheckpointError(
            f"The mapping of {checkpoint.location} uses {absent}, whose weights are not there. "
            f"Give those agents one of {list(known)}, with load_agents(agents=...)."
        )
    versions = combine(functions, assigned, replaced)
    return Team(
        functions=functions,
        agent_ids=source.agent_ids,
        fixed=fixed,
        mapping=mapping,
        default=default,
        integer_ids=mapping is not None and not agents and takes_integers(mapping, known),
        version=versions.current,
        earlier_versions=versions.earlier,
    )


def plays_whole(checkpoint: Checkpoint) -> bool:
    """Whether the source has every module that played, and a mapping that runs here."""
    if not checkpoint.multi_agent or checkpoint.agents.unsaved_modules:
        return False
    if len(checkpoint.module_ids) == 1 and not checkpoint.agents.partial:
        return True
    if fixed := checkpoint.agents.fixed():
        return set(fixed.values()) <= set(checkpoint.module_ids)
    return not checkpoint.agents.partial and _has_mapping(checkpoint.agents, required=False)


def acting_modules(checkpoint: Checkpoint) -> list[str]:
    """All but the likes of a shared critic, which no agent plays and which cannot act."""
    playing = checkpoint.agents.playing()

    def acts(module: str) -> bool:
        try:
            if module not in playing and checkpoint.plan(module).rllib_runs:
                checkpoint.build(module, device="cpu", runtime="torch")
        except CheckpointError:
            return False
        return True

    return list(filter(acts, checkpoint.module_ids))


def _has_mapping(agents: AgentMap, *, required: bool) -> bool:
    try:
        agents.mapping()
    except CheckpointError as error:
        if required:
            raise error.reworded(f"{error} In Python that is load_agents(agents=...).") from error
        return False
    return True
