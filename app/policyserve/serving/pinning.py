"""Fix a policy's weights when its application is built, so that every replica gets the same ones.

A source can change under a running server: files are overwritten, a Tune run finds a better trial.
"""

import hashlib
import os
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyserve import spaces
from policyserve.checkpoints.agent_map import DEFAULT_MODULE
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.errors import CheckpointError, InputError
from policyserve.policy.versions import known_versions
from policyserve.serving.arguments import PolicyArgs, SpacePair

if TYPE_CHECKING:
    from policyserve.checkpoints.checkpoint import Checkpoint
    from policyserve.policy.function import PolicyFunction

CACHE_VARIABLE = "POLICYSERVE_PINNED_FOLDER"
"""Where the launcher leaves what it has loaded, so that no builder loads it a second time."""

# Serve's controller copies what a replica starts from into the head's store.
_LARGEST_PICKLE = 64 * 2**20
_SUFFIX = ".pinned"


@dataclass(frozen=True)
class PinnedSource:
    location: str
    module_id: str | None
    """None for all the modules of a multi-agent source."""
    options: dict[str, Any]
    version: str

    def build(self, device: str, runtime: str) -> "PolicyFunction":
        function = _build(_open(self.location, self.options), self.module_id, device, runtime)
        _check_version(self.location, function, self.version)
        return function


@dataclass(frozen=True)
class PinnedRule(PinnedSource):
    """A pickle would only name its code, so each replica imports it and checks its version."""

    spaces: SpacePair

    def build(self, device: str, runtime: str) -> "PolicyFunction":
        from policyserve.serving.rules.function import build_rule

        function = build_rule(self.location, SourceOptions.of(self.options), self.spaces)
        _check_version(self.location, function, self.version)
        return function


@dataclass(frozen=True)
class PinnedPolicy:
    source: PinnedSource
    runtime: str
    notes: tuple[str, ...]
    pickled: bytes | None
    """The function on a CPU. In ONNX Runtime it unpickles without torch or RLlib."""
    other_agents: tuple[str, ...] = ()
    """Those that the checkpoint's other modules play."""
    spaces: SpacePair | None = None
    """None for several modules."""

    def load(self, device: str, runtime: str) -> "PolicyFunction":
        if device != "cpu" or self.pickled is None:
            return self.source.build(device, runtime)
        import_modules(self.source.options.get("imports", ()))
        function: PolicyFunction = pickle.loads(self.pickled)
        return function


def pin(args: PolicyArgs, beside: Mapping[str, PinnedPolicy] | None = None) -> PinnedPolicy:
    """A rule that has no spaces takes those of the policies `beside` it."""
    if (path := _cache_path(args)) and path.exists():
        pinned: PinnedPolicy = pickle.loads(path.read_bytes())
        return pinned
    if args.is_rule:
        return _pin_rule(args, beside or {})
    if args.spaces:
        raise InputError(
            "observation_space and action_space are for a rule, since a checkpoint has its own. "
            "Remove them."
        )
    options = args.source_options().given()
    checkpoint = _open(args.source, options)
    whole = args.module_id is None and len(checkpoint.module_ids) > 1
    module_id = None if whole else checkpoint.choose_module(args.module_id)
    function = _build(checkpoint, module_id, "cpu", args.runtime)
    location = str(checkpoint.location)
    _check_version(location, function, args.version or function.version)
    players = checkpoint.agents.fixed() if checkpoint.multi_agent and not whole else None
    return PinnedPolicy(
        PinnedSource(location, module_id, options, function.version),
        function.network.runtime,
        tuple(function.notes),
        _pickled(function),
        tuple(agent for agent, module in (players or {}).items() if module != module_id),
        None
        if whole
        else (spaces.to_json(function.observation_space), spaces.to_json(function.action_space)),
    )


def _pin_rule(args: PolicyArgs, beside: Mapping[str, PinnedPolicy]) -> PinnedPolicy:
    from policyserve.serving.rules.function import build_rule, find_spaces

    options = args.source_options()
    others = {name: it.spaces for name, it in beside.items() if it.spaces}
    pair = args.spaces or find_spaces(args.source, options, others)
    function = build_rule(args.source, options, pair)
    _check_version(args.source, function, args.version or function.version)
    source = PinnedRule(args.source, DEFAULT_MODULE, options.given(), function.version, pair)
    return PinnedPolicy(source, function.network.runtime, (), None, spaces=pair)


def cache_pin(args: PolicyArgs, pinned: PinnedPolicy) -> None:
    """Make `pin` return `pinned` for these arguments, with their version filled in."""
    _pinned_path(args, pinned).write_bytes(pickle.dumps(pinned))


def is_cached(args: PolicyArgs) -> bool:
    path = _cache_path(args)
    return path is not None and path.exists()


def evict_all_but(kept: Iterable[tuple[PolicyArgs, PinnedPolicy]]) -> None:
    """Each file holds a network, and the folder may be in memory."""
    needed = {_pinned_path(args, pinned) for args, pinned in kept}
    for path in set(Path(os.environ[CACHE_VARIABLE]).glob(f"*{_SUFFIX}")) - needed:
        path.unlink()


def _pinned_path(args: PolicyArgs, pinned: PinnedPolicy) -> Path:
    path = _cache_path(args.model_copy(update={"version": pinned.source.version}))
    assert path is not None
    return path


def _cache_path(args: PolicyArgs) -> Path | None:
    folder = os.environ.get(CACHE_VARIABLE)
    if not folder or args.version is None:
        return None
    return Path(folder, hashlib.sha256(args.model_dump_json().encode()).hexdigest() + _SUFFIX)


def _open(source: str, options: dict[str, Any]) -> "Checkpoint":
    from policyserve.checkpoints.sources import open_checkpoint

    return open_checkpoint(source, SourceOptions.of(options))


def _build(
    checkpoint: "Checkpoint", module_id: str | None, device: str, runtime: str
) -> "PolicyFunction":
    from policyserve.checkpoints.teams import build_team, plays_whole
    from policyserve.policy.agents.served import TeamFunction

    sole = len(checkpoint.module_ids) == 1
    if module_id is None or (sole and plays_whole(checkpoint)):
        try:
            return TeamFunction(build_team(checkpoint, {}, device=device, runtime=runtime))
        except CheckpointError as error:
            if sole:
                raise
            raise type(error)(
                f"{error}\nTo serve one module alone, give module_id (--module-id): one of "
                f"{list(checkpoint.module_ids)}."
            ) from error
    return checkpoint.build(module_id, device=device, runtime=runtime)


def _pickled(function: "PolicyFunction") -> bytes | None:
    try:
        pickled = pickle.dumps(function)
    except Exception:  # a user's module may hold a lock or a file; replicas then read the source
        return None
    return pickled if len(pickled) <= _LARGEST_PICKLE else None


def _check_version(location: str, function: "PolicyFunction", expected: str) -> None:
    if expected not in known_versions(function):
        found = function.version
        raise CheckpointError(
            f"{location} holds policy version {found}, but this deployment is pinned to "
            f"{expected}. Restore the files, or deploy the new ones by setting `version: "
            f'"{found}"` in the application\'s args.'
        )
