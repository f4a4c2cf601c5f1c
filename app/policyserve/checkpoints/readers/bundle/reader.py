"""Read a bundle. It holds no code, and needs neither Ray nor torch."""

from dataclasses import replace

from policyserve import spaces
from policyserve.checkpoints.base import AgentMapping, Checkpoint, ModuleSummary, SourceOptions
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
from policyserve.errors import (
    ActionError,
    CheckpointError,
    InputError,
    PolicyServeError,
    summarize,
)
from policyserve.policy.distributions import EpsilonGreedy
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, choose_device
from policyserve.storage import Location


def is_bundle(folder: Location) -> bool:
    """Also one that lost its manifest, so that the error can name that file."""
    names = [file.name for file in folder.files()]
    if any(name.endswith(".act.onnx") for name in names):
        return True
    return FILE in names and FORMAT.encode() in (folder / FILE).read_bytes()


class BundleCheckpoint(Checkpoint):
    format = "bundle"

    def __init__(self, location: Location, options: SourceOptions | None = None) -> None:
        self._manifest = manifest = read_manifest(location)
        options = options or SourceOptions()
        if manifest.guards and options.guards not in (None, manifest.guards):
            raise CheckpointError(
                f"The bundle {location} has its own guards, {manifest.guards}, and they cannot be "
                "replaced. Export it again from its checkpoint, with the guards that you want."
            )
        self.location = location
        self.options = replace(options, guards=manifest.guards or options.guards)
        self.algorithm, self.ray_version = manifest.origin.algorithm, manifest.origin.ray_version
        self.module_ids, self.multi_agent = tuple(manifest.modules), manifest.multi_agent
        self.partial = manifest.multi_agent
        self.agent_ids = tuple(manifest.agents or ())
        self.trained_env = read_env(manifest.env, manifest.origin, location)
        self.env = self.trained_env.overridden(options.env, options.env_config)

    @property
    def trained_format(self) -> str:
        return self._manifest.origin.format

    def summarize(self, module_id: str) -> ModuleSummary:
        module = self._manifest.modules[module_id]
        self._graphs(module)
        steps = parts.from_json([*module.input_transforms, *module.action_transforms])
        return ModuleSummary(
            network=module.network,
            observation_space=spaces.from_json(module.observation_space),
            action_space=spaces.from_json(module.action_space),
            transforms=[step.describe() for step in steps],
        )

    def agent_mapping(self) -> AgentMapping:
        agents = self._manifest.agents or {}

        def module_of(agent: object, _episode_id: str) -> str:
            if str(agent) not in agents:
                raise CheckpointError(
                    f"The bundle {self.location} does not say which module acts for {agent!r}. "
                    f"Name one of {list(self.module_ids)} with --agent AGENT=MODULE."
                )
            return agents[str(agent)]

        return module_of

    def fixed_agents(self) -> dict[str, str] | None:
        return self._manifest.agents

    def _build(self, module_id: str, device: str, runtime: str) -> PolicyFunction:
        if runtime == "torch":
            raise InputError("runtime: a bundle holds only ONNX graphs. Use auto or onnx.")
        module = self._manifest.modules[module_id]
        try:
            return build_function(module, self._graphs(module), self._manifest.origin, device)
        except Exception as error:
            if isinstance(error, PolicyServeError) and not isinstance(error, ActionError):
                raise
            raise CheckpointError(
                f"The module {module_id} of the bundle {self.location} cannot act "
                f"({summarize(error)}). Upgrade onnxruntime, or export it again."
            ) from error

    def _graphs(self, module: Module) -> Graphs:
        value = self._read_graph(module.value_graph) if module.value_graph else None
        return Graphs(self._read_graph(module.act_graph), value)

    def _read_graph(self, graph: GraphFile) -> bytes:
        file = self.location / graph.file
        if file.parent != self.location or "\\" in graph.file or not file.is_file():
            raise damaged(file, "it is not in the bundle's folder")
        data = file.read_bytes()
        if sha256(data) != graph.sha256:
            raise damaged(file, "its content does not match its checksum")
        return data


def build_function(module: Module, graphs: Graphs, origin: Origin, device: str) -> PolicyFunction:
    device, notes = choose_device(device)
    rule = parts.from_json(module.distribution)
    if isinstance(rule, EpsilonGreedy):
        rule = replace(rule, old_stack=origin.format == "old API stack")
    return PolicyFunction(
        observation_space=spaces.from_json(module.observation_space),
        action_space=spaces.from_json(module.action_space),
        input_transforms=parts.from_json(module.input_transforms),
        network=OnnxNetwork(graphs, parts.from_json(module.initial_state), device),
        distribution=rule,
        action_transforms=parts.from_json(module.action_transforms),
        version=module.version,
        algorithm=origin.algorithm,
        masked=module.masked,
        assumes_order=module.assumes_order,
        samples=parts.from_json(module.samples),
        cannot_explore=module.cannot_explore,
        notes=notes,
    )
