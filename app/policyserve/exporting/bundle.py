"""Make a bundle's files, and check them against their source before anything is written."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import onnx

from policyserve import nests, spaces
from policyserve.checkpoints.assembly import assemble
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.readers.bundle import manifest, parts
from policyserve.checkpoints.readers.bundle.reader import plan_module
from policyserve.checkpoints.readers.bundle.stored_env import store_env, what_it_lacks
from policyserve.errors import CheckpointError, UnsupportedError
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.onnx_network import OnnxNetwork

_CHECKED_STEPS, _CHECKED_ROWS = 12, 9


@dataclass(frozen=True)
class Draft:
    files: dict[str, bytes]
    """By name, with the manifest last."""
    functions: dict[str, PolicyFunction]
    """Each module, as it is read back from those files."""
    sources: dict[str, PolicyFunction]
    guards: Mapping[str, Any] | None
    """They are not yet in the functions."""
    agents: Mapping[str, str]
    """Each agent's module, if that is fixed."""
    env_notes: list[str]
    notes: list[str]
    unproved: list[str]
    """Notes that a proof by the owner's RLlib makes untrue."""

    def agents_of(self, module_id: str) -> list[str]:
        return [agent for agent, module in self.agents.items() if module == module_id]


def draft_bundle(checkpoint: Checkpoint, module_ids: Collection[str]) -> Draft:
    files: dict[str, bytes] = {}
    modules, sources, functions, unproved = {}, {}, {}, list[str]()
    for index, module_id in enumerate(module_ids):
        plan, source = checkpoint.load(module_id, device="cpu", runtime="onnx")
        source.guarded(checkpoint.options.guards or {})  # raises if they do not fit
        sources[module_id] = source
        stem = module_id if re.fullmatch(r"[a-z0-9_-]+", module_id) else f"module.{index}"
        modules[module_id] = _describe(source, plan.network_name, stem, files)
        unproved += plan.unproved
    agents = checkpoint.agents.fixed() if checkpoint.multi_agent else None
    origin = manifest.Origin(
        algorithm=checkpoint.algorithm,
        format=checkpoint.trained_format,
        ray_version=checkpoint.ray_version,
        checkpoint=checkpoint.location.name,
        exported_by=f"policyserve {metadata.version('policyserve')}",
    )
    env = store_env(checkpoint.env, origin)
    text = manifest.Manifest(
        origin=origin,
        env=env,
        multi_agent=checkpoint.multi_agent,
        agents=agents and {a: m for a, m in agents.items() if m in module_ids},
        modules=modules,
        guards=dict(checkpoint.options.guards or {}) or None,
    ).to_bytes()
    for module_id, form in json.loads(text)["modules"].items():
        module = manifest.Module.model_validate(form)
        plan = plan_module(module, origin, lambda graph: files[graph.file])
        functions[module_id] = assemble(plan, "cpu", "onnx")
        _compare(functions[module_id], sources[module_id])
    notes = [note for source in sources.values() for note in source.notes if note not in unproved]
    files[manifest.FILE] = text
    return Draft(
        files,
        functions,
        sources,
        checkpoint.options.guards,
        agents or {},
        what_it_lacks(env),
        notes,
        unproved,
    )


def _describe(
    function: PolicyFunction, network: str, stem: str, files: dict[str, bytes]
) -> manifest.Module:
    for transform in (*function.input_transforms, *function.action_transforms):
        if not parts.can_store(transform):
            raise UnsupportedError(
                f"An export holds no code, so it cannot hold {transform.describe()}. Serve the "
                "checkpoint itself, or move that step into the RLModule or an env wrapper."
            )
    assert isinstance(function.network, OnnxNetwork)
    graphs = function.network.graphs

    def add(name: str, data: bytes) -> manifest.GraphFile:
        files[name] = data
        graph = onnx.load_from_string(data).graph
        inputs, outputs = (dict(map(_signature, side)) for side in (graph.input, graph.output))
        return manifest.GraphFile(
            file=name, sha256=manifest.sha256(data), inputs=inputs, outputs=outputs
        )

    return manifest.Module(
        version=function.version,
        network=network,
        observation_space=spaces.to_json(function.observation_space),
        action_space=spaces.to_json(function.action_space),
        masked=function.masked,
        assumes_order=function.assumes_order,
        input_transforms=parts.to_json(function.input_transforms),
        act_graph=add(f"{stem}.act.onnx", graphs.act),
        value_graph=add(f"{stem}.value.onnx", graphs.value) if graphs.value else None,
        initial_state=parts.to_json(function.network.initial_state),
        distribution=parts.to_json(function.distribution),
        cannot_explore=function.cannot_explore,
        action_transforms=parts.to_json(function.action_transforms),
        samples=parts.to_json(function.samples),
    )


def _signature(tensor: onnx.ValueInfoProto) -> tuple[str, str]:
    kind = tensor.type.tensor_type
    sizes = ["batch", *(str(size.dim_value or "?") for size in kind.shape.dim[1:])]
    return (
        tensor.name,
        f"{onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)}[{', '.join(sizes)}]",
    )


def _compare(bundled: PolicyFunction, source: PolicyFunction) -> None:
    """Both run the same graph, which was checked against the RLModule, so nothing may differ."""
    memory = source.example_batch(_CHECKED_ROWS).memory
    for step in range(_CHECKED_STEPS):
        batch = source.example_batch(_CHECKED_ROWS, seed=step)
        batch.memory, batch.include = memory, source.includes
        if step % 2 and not source.cannot_explore:
            batch.seeds = np.arange(_CHECKED_ROWS, dtype=np.uint64)
        expected = source(batch)
        batch.observations = _with_text_keys(batch.observations)
        found = bundled(batch)
        sides = [nests.leaves([o.actions, o.included, o.memory]) for o in (expected, found)]
        same_keys = _names(expected.actions) == _names(found.actions)
        if not (same_keys and all(map(np.array_equal, *sides))):
            raise CheckpointError(
                "The bundle would not act as its source does, so it was not written. If a Dict "
                "space has keys that are not strings, that is the cause. Serve the checkpoint."
            )
        memory = expected.memory


def _with_text_keys(nest: nests.Nest) -> nests.Nest:
    if isinstance(nest, dict):
        return {str(key): _with_text_keys(part) for key, part in nest.items()}
    return tuple(map(_with_text_keys, nest)) if isinstance(nest, tuple) else nest


def _names(nest: nests.Nest) -> str:
    return repr(nests.map_leaves(lambda _: None, nest))
