"""The owner's env as a simulator. It needs neither Ray nor NumPy, unless the env does."""

from __future__ import annotations

import copy
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from numbers import Number
from pathlib import Path
from typing import Any

from .. import plain
from ..failures import EnvFailure, Refusal, explain
from ..owners_code import Pickles, forbid_training, import_module, load_gpu_tensors_on_cpu
from . import generators, insides
from .making import gym_module, make_with
from .spaces import is_a, to_plain

_LONGEST_INFO = 64


def main() -> None:
    """The env may print, so the protocol gets descriptors of its own."""
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    server = _Server()
    for line in questions:
        try:
            ((name, arguments),) = plain.loads(line).items()
            answer = plain.dumps(getattr(server, name)(**arguments), keep_order=True)
        except (Exception, SystemExit) as error:
            if os.environ.get("POLICYSERVE_DEBUG"):
                traceback.print_exc()
            answer = plain.dumps({"error": explain(error)})
        answers.write(answer + b"\n")
        answers.flush()
    server.close()
    sys.stderr.flush()
    os._exit(0)  # an env's threads would keep the interpreter from ending


class _Server:
    def __init__(self) -> None:
        self._saved: tuple[Any, Any] | None = None
        self._envs: list[tuple[_Index, Any]] = []

    def prepare(self, imports: list[str], folder: str | None, training_config: str | None) -> Any:
        """`folder` is a checkpoint that this Python's Ray wrote, and that names the env."""
        if (imports or folder) and importlib.util.find_spec("ray"):
            with suppress(ImportError):
                importlib.import_module("ray.rllib")
                forbid_training()
        for name in imports:
            import_module(name)
        if folder:
            from ..bytecode import checking_code
            from ..restoring.layouts import open_run

            load_gpu_tensors_on_cpu()
            with checking_code():
                run = open_run(Path(folder), training_config, Pickles())
            self._saved = run.env, run.env_config
        return {}

    def make(
        self,
        name: Any,
        config: Any,
        overrides: Any,
        only_classes: bool,
        horizon: Any,
        sub_envs: Any,
    ) -> Any:
        """A name or a config that is None is the checkpoint's."""
        saved_name, saved_config = self._saved or (None, None)
        self._name = saved_name if name is None else name
        config = saved_config if config is None else config
        self._config = insides.merged_config(config or {}, overrides)
        self._horizon, self._sub_envs = horizon, sub_envs
        if only_classes:
            _check_is_class(name)
        env = self._add(0)
        of_old_rllib = "ray.rllib" in sys.modules and gym_module().__name__ == "gym"
        self._is_old = of_old_rllib or insides.follows_old_gym(env)
        return _facts_of(env)

    def reset(self, seed: int, config: None) -> Any:
        """Training's sub-envs take turns by seed. Until one looks, it can be any of them."""
        number, first = seed % len(self._sub_envs), self._envs[0][0]
        if not first.was_read:
            first.number = number
        own = [env for index, env in self._envs if index.number == number]
        self._env = env = own[0] if own else self._add(number)
        generators.seed(seed)
        result: Any = (
            (insides.reset_old_gym(env, seed), {}) if self._is_old else env.reset(seed=seed)
        )
        if not (isinstance(result, tuple) and len(result) == 2):
            raise EnvFailure(f"its reset gave a {type(result).__name__}, not (observation, info)")
        is_read = first.was_read and len(self._sub_envs) > 1
        return {"observation": result[0], "reads_sub_env": is_read}

    def step(self, action: Any) -> Any:
        env = self._env
        result = insides.step_old_gym(env, action) if self._is_old else env.step(action)
        observation, reward, terminated, truncated, info = result
        return {
            "observation": observation,
            "reward": _each(_number, reward),
            "terminated": _each(bool, terminated),
            "truncated": _each(bool, truncated),
            "info": _plain_info(info),
        }

    def statistics(self) -> Any:
        found = insides.statistics_of(self._envs[0][1]).items()
        kept = {at: {k: v for k, v in it.items() if v.dtype.kind in "biuf"} for at, it in found}
        return {"statistics": kept}

    def close(self) -> Any:
        while self._envs:
            with suppress(Exception):
                self._envs.pop()[1].close()
        return {}

    def _add(self, number: int) -> Any:
        index = _Index(self._sub_envs, number)
        env = make_with(self._name, _context(self._config, index), None)
        self._envs.append((index, env))
        flags = {*insides.GAME_OVER_FLAGS, "terminal_on_life_loss"}
        if any(getattr(it, "__dict__", {}).keys() & flags for it in insides.layers(env)):
            raise EnvFailure(
                "its wrappers may end an episode at a lost life, and a score is a whole game's. "
                "Export a bundle with --python, and score that without it"
            )
        if self._horizon and self._horizon > (_declared_limit(env) or self._horizon):
            env._max_episode_steps = self._horizon  # as RLlib lifted a TimeLimit
        return env


class _Index:
    """Which of training's sub-envs an env is, and whether it has asked."""

    def __init__(self, sub_envs: list[dict[str, int]], number: int) -> None:
        self.sub_envs, self.number, self.was_read = sub_envs, number, False

    def reader(self, name: str) -> property:
        def read(_: Any) -> int:
            self.was_read |= name != "num_workers"
            return self.sub_envs[self.number][name]

        return property(read, lambda *_: None)


def _context(config: dict[str, Any], index: _Index) -> Any:
    module = sys.modules.get("ray.rllib.env.env_context")
    fields: Any = {name: index.reader(name) for name in index.sub_envs[0]}
    kind = type("EnvContext", (module.EnvContext if module else dict,), {"remote": False, **fields})
    return kind(copy.deepcopy(config), 0) if module else kind(copy.deepcopy(config))


def _check_is_class(name: str) -> None:
    """A bundle is only data. A module is imported only once its text shows such a class."""
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not re.fullmatch(r"[\w.]+", module):
        return  # a registered ID
    spec, path = None, None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, path)
        path = list((spec and spec.submodule_search_locations) or ())
    file = Path((spec and spec.origin) or "")
    is_standard = file.parent == Path(os.__file__).parent
    text = file.read_bytes() if file.suffix == ".py" and not is_standard else b""
    if re.search(rb"^class %b\b" % re.escape(attribute.encode()), text, re.M):
        found = getattr(importlib.import_module(module), attribute, None)
        if isinstance(found, type) and hasattr(found, "reset") and hasattr(found, "step"):
            return
    raise Refusal(
        f"the bundle names {name}, which is neither a registered ID nor an env class there. A "
        f"bundle is only data, so that code was not run. If you trust it, give --env {name}"
    )


def _facts_of(env: Any) -> dict[str, Any]:
    core = getattr(env, "unwrapped", env)
    if getattr(env, "action_space", None) is not getattr(core, "action_space", None):
        core = env  # a wrapper that plays the other agents itself
    facts = {
        "by_agent": is_a(core, "MultiAgentEnv") or "possible_agents" in dir(core),
        "agents": list(getattr(core, "possible_agents", None) or ()),
        "first_agents": sorted(getattr(core, "_agent_ids", None) or (), key=str),
        "declared_limit": _declared_limit(env),
        "has_time_limit": insides.has_time_limit(env),
        "has_numpy": importlib.util.find_spec("numpy") is not None,
    }
    for side in ("observation_space", "action_space"):
        with suppress(Refusal, AttributeError):  # then the policy's is taken
            each = getattr(core, f"{side}s", None) if facts["by_agent"] else None
            facts[side] = _each(to_plain, dict(each)) if each else to_plain(getattr(env, side))
    return facts


def _declared_limit(env: Any) -> Any:
    return getattr(getattr(env, "spec", None), "max_episode_steps", None)


def _each(convert: Any, value: Any) -> Any:
    return {k: convert(v) for k, v in value.items()} if isinstance(value, dict) else convert(value)


def _number(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return float(value.item() if hasattr(value, "item") else value)
    return repr(value)


def _plain_info(value: Any, depth: int = 4) -> Any:
    """Only its numbers can be measures, and the rest may be anything."""
    if isinstance(value, Mapping) and depth:
        keys = (key for key in value if isinstance(key, (str, int)))
        return {key: _plain_info(value[key], depth - 1) for key in keys}
    if isinstance(value, Number) or getattr(value, "size", None) == 1 or hasattr(value, "numel"):
        with suppress(TypeError, ValueError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    return value[:_LONGEST_INFO] if isinstance(value, str) else f"<{type(value).__name__}>"
