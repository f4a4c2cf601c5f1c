"""From the sources that a user names, of every kind, to loaded policies."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from policyserve.checkpoints.agent_map import DEFAULT_MODULE
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import best_checkpoints, find_source, open_checkpoint
from policyserve.errors import CheckpointError, InputError, StorageError
from policyserve.jobs.loaded import LoadedPolicy
from policyserve.jobs.other_python import open_there, with_env_there
from policyserve.jobs.report import caveats
from policyserve.jobs.settings import check_whole
from policyserve.policy.policy import Policy
from policyserve.rollouts.players.baselines import Baseline, is_baseline
from policyserve.rollouts.players.lineup import Lineup
from policyserve.storage import is_uri

logger = logging.getLogger("policyserve")


@dataclass(frozen=True)
class Named:
    name: str | None
    source: Any


@dataclass(frozen=True)
class Opener:
    options: SourceOptions
    device: str
    recording: bool
    simulator: str | None = None
    python: str | None = None
    """The interpreter that runs the env."""
    check: bool = True

    def policies(
        self, sources: Any, top: int | None, module_id: str | None, agents: Mapping[str, str]
    ) -> list[LoadedPolicy]:
        named, opener = _named(sources), self
        if top is not None:
            named = _best_of_each(named, top, self.options)
            opener = replace(self, options=replace(self.options, metric=None, mode=None))
        if (agents or module_id) and not any(_is_stored(item.source) for item in named):
            raise InputError(
                "A served policy or a baseline plays every agent, so --agent and --module-id would "
                "do nothing. Give a checkpoint, or the URL of the module that should play."
            )
        if self.options.guards and not any(_is_stored(item.source) for item in named):
            raise InputError(
                "--guards limit checkpoints and bundles, and none was given. A baseline is not "
                "guarded, and a loaded or served policy keeps its own."
            )
        policies = [opener._open(item, module_id, agents) for item in named]
        for it in policies if self.options.env_config is not None else ():
            # At once, since an env that lacks a key may not get as far as the notes.
            for note in caveats.dropped_keys(it.name, it.trained_env.config, it.env.config):
                logger.warning(note)
        return _with_unique_names(policies)

    def opponent(self, agent: str, source: Any, module: str | None) -> LoadedPolicy:
        if module is not None and not _is_stored(source):
            raise InputError(f"--agent {agent}={module}: that agent's opponent has no modules.")
        unguarded = replace(self, options=replace(self.options, guards=None), recording=False)
        return unguarded._open(Named(None, source), module, {})

    def _open(self, item: Named, module_id: str | None, agents: Mapping[str, str]) -> LoadedPolicy:
        source, name = item.source, item.name or _as_typed(item.source)
        if self.python is None:
            policy = self._open_here(name, source, module_id, agents)
        elif _is_stored(source):
            build = partial(Lineup.of, module_id=module_id, assigned=agents, device=self.device)
            policy = open_there(name, source, self.options, self.python, build, self.check)
            policy = replace(policy, partial=policy.partial and module_id is None)
        else:
            here = replace(self, options=replace(self.options, imports=()))
            policy = with_env_there(
                here._open_here(name, source, None, {}), self.options, self.python
            )
        return policy.playing(self.simulator)

    def _open_here(
        self, name: str | None, source: Any, module_id: str | None, agents: Mapping[str, str]
    ) -> LoadedPolicy:
        if isinstance(source, Policy):
            return self._loaded(name, source)
        if _is_served(source):
            return self._served(name, source)
        if is_baseline(source):
            import_modules(self.options.imports)
            baseline = Baseline.of(source)
            return LoadedPolicy.without_env(name, baseline.source, baseline, self.options)
        return LoadedPolicy.open(name, source, self.options, module_id, agents, self.device)

    def _loaded(self, name: str | None, policy: Policy) -> LoadedPolicy:
        """It acts as it is. Its checkpoint, if still there, names the env and is the reference."""
        lineup = Lineup.alone(DEFAULT_MODULE, policy._function)
        if policy._origin is not None:
            location, keywords, module_id = policy._origin
            options = SourceOptions.of({**keywords, **self.options.given(), "guards": None})
            with suppress(CheckpointError, StorageError):
                loaded = LoadedPolicy.open(name, location, options, lineup=lineup)
                changed = partial(_has_changed, location, keywords, module_id, policy.version)
                origin = loaded.origin
                origin = origin and replace(origin, module_id=module_id, has_changed=changed)
                return replace(loaded, origin=origin)
        return LoadedPolicy.without_env(name, f"policy {policy.version}", lineup, self.options)

    def _served(self, name: str | None, url: str) -> LoadedPolicy:
        from policyserve.rollouts.players.served import ServedActor

        if self.recording:
            raise InputError(
                "A served policy can be evaluated but not recorded, since it does not give its "
                "actions at the module's scale. Give its checkpoint, or POST the job to its server."
            )
        lineup = Lineup.alone(DEFAULT_MODULE, ServedActor(url))
        return LoadedPolicy.without_env(name, url, lineup, self.options)


def _has_changed(location: Any, keywords: Mapping[str, Any], module_id: str, version: str) -> bool:
    checkpoint = open_checkpoint(location, SourceOptions.of(keywords))
    return checkpoint.build(module_id, device="cpu").version != version


def _named(sources: Any) -> list[Named]:
    if isinstance(sources, Mapping):
        sources = [Named(str(name), source) for name, source in sources.items()]
    listed = sources if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise InputError("sources: expected at least one, received none.")
    return [item if isinstance(item, Named) else Named(None, item) for item in listed]


def _as_typed(source: Any) -> str | None:
    """Only for a path: a URI may hold a password, and gets its name once it is read."""
    if not isinstance(source, str | os.PathLike) or hasattr(source, "filesystem"):
        return None
    return text if isinstance(text := os.fspath(source), str) and not is_uri(text) else None


def _best_of_each(named: list[Named], top: int, options: SourceOptions) -> list[Named]:
    check_whole("top", top, 1, 1000)
    best: list[Named] = []
    picked = False
    for item in named:
        if not _is_stored(item.source) or find_source(item.source, options).ranking is None:
            best.append(item)  # a baseline to compare them with
            continue
        picked = True
        for where in (found.location for found in best_checkpoints(item.source, options, top)):
            name = f"{where.parent.name}/{where.name}"
            if item.name:
                name = item.name if top == 1 else f"{item.name}:{name}"
            best.append(Named(name, where))
    if not picked:
        raise InputError("--top picks among the checkpoints of a Tune folder, and none was given.")
    return best


def _is_served(source: Any) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def _is_stored(source: Any) -> bool:
    return not (isinstance(source, Policy) or _is_served(source) or is_baseline(source))


def _with_unique_names(policies: list[LoadedPolicy]) -> list[LoadedPolicy]:
    seen: Counter[str] = Counter()
    unique = []
    for policy in policies:
        name = policy.name
        while seen[name]:
            seen[policy.name] += 1
            name = f"{policy.name} ({seen[policy.name]})"
        seen[name] += 1
        unique.append(replace(policy, name=name))
    return unique
