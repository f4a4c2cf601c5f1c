"""Read a bundle. It holds no code, and needs neither Ray nor torch."""

from collections.abc import Callable
from dataclasses import replace

from policyserve import spaces
from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.pickles.inert import reading
from policyserve.checkpoints.plan import GraphSource, ModulePlan
from policyserve.checkpoints.readers.bundle import parts
from policyserve.checkpoints.readers.bundle.manifest import (
    FILE,
    FORMAT,
    GraphFile,
    Module,
    Origin,
    damaged,
    read_manifest,
    sha256,
)
from policyserve.checkpoints.readers.bundle.stored_env import read_env
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.errors import (
    CheckpointError,
)
from policyserve.policy.distributions import EpsilonGreedy
from policyserve.policy.networks.onnx_network import Graphs
from policyserve.storage import Location


def find_bundle(folder: Location) -> Location | None:
    """Also one that lost its manifest, so that the error can name that file."""
    names = [file.name for file in folder.files()]
    has_graph = any(name.endswith(".act.onnx") for name in names)
    is_bundle = has_graph or (FILE in names and FORMAT.encode() in (folder / FILE).read_bytes())
    return folder if is_bundle else None


def read_bundle(folder: Location, options: SourceOptions) -> Checkpoint:
    manifest = read_manifest(folder)
    if manifest.guards and options.guards not in (None, manifest.guards):
        raise CheckpointError(
            f"The bundle {folder} has its own guards, {manifest.guards}, and they cannot be "
            "replaced. Export it again from its checkpoint, with the guards that you want."
        )

    def planner(module_id: str, _run_code: bool) -> ModulePlan:
        with reading(folder / FILE):
            module = manifest.modules[module_id]
            return plan_module(module, manifest.origin, lambda graph: _read_graph(folder, graph))

    return Checkpoint(
        location=folder,
        options=replace(options, guards=manifest.guards or options.guards),
        planner=planner,
        agents=AgentMap(
            modules=tuple(manifest.modules),
            multi_agent=manifest.multi_agent,
            agent_ids=tuple(manifest.agents or ()),
            partial=manifest.multi_agent,
            stated=manifest.agents,
        ),
        trained_format=manifest.origin.format,
        is_bundle=True,
        algorithm=manifest.origin.algorithm,
        ray_version=manifest.origin.ray_version,
        trained_env=read_env(manifest.env, manifest.origin, folder),
    )


def plan_module(module: Module, origin: Origin, read: Callable[[GraphFile], bytes]) -> ModulePlan:
    value = read(module.value_graph) if module.value_graph else None
    graphs, rule = Graphs(read(module.act_graph), value), parts.from_json(module.distribution)
    if isinstance(rule, EpsilonGreedy):
        rule = replace(rule, old_stack=origin.format == "old API stack")
    state = parts.from_json(module.initial_state)
    return ModulePlan(
        observation_space=spaces.from_json(module.observation_space),
        action_space=spaces.from_json(module.action_space),
        input_transforms=parts.from_json(module.input_transforms),
        action_transforms=parts.from_json(module.action_transforms),
        network_name=module.network,
        network=GraphSource(lambda: graphs, state, lambda: module.version),
        rule=rule,
        masked=module.masked,
        cannot_explore=module.cannot_explore,
        samples=parts.from_json(module.samples),
        assumes_order=module.assumes_order,
    )


def _read_graph(folder: Location, graph: GraphFile) -> bytes:
    file = folder / graph.file
    if file.parent != folder or "\\" in graph.file or not file.is_file():
        raise damaged(file, "it is not in the bundle's folder")
    data = file.read_bytes()
    if sha256(data) != graph.sha256:
        raise damaged(file, "its content does not match its checksum")
    return data
