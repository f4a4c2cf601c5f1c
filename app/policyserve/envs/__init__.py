"""Make the env that a name stands for: a registered name, a Gymnasium ID, or `module:name`."""

import copy
import difflib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium import spaces

from policyserve.envs import lives, redaction
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.envs.tune_private import registered_env
from policyserve.errors import EnvError, InputError, PolicyServeError, summarize
from policyserve.spaces import adopted

_HOW_TO_NAME = "Name it with --env: a Gymnasium ID, module:Class or module:factory_function."
_CONFIG_WORDS = ("conf", "cfg", "ctx", "context", "params", "settings", "options")
_ATARI_SCREEN = (210, 160, 3)
_PETTINGZOO_WRAPPERS = {"AECEnv": "PettingZooEnv", "ParallelEnv": "ParallelPettingZooEnv"}
_WRAPPED = ("env", "par_env", "aec_env", "venv")
_FORGETFUL_FAMILIES = ("gymnasium.envs.classic_control.", "gymnasium.envs.mujoco.")


@dataclass
class SubEnvIndex:
    """Which of training's sub-envs an env is, and whether it has asked."""

    rules: SamplerRules
    number: int = 0
    was_read: bool = False

    def __deepcopy__(self, _: Any) -> "SubEnvIndex":
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.was_read = True  # for all we know, in the process that it is sent to
        return vars(self)


class EnvConfig(dict[str, Any]):
    """A dict with the attributes of RLlib's EnvContext, which envs written for RLlib read."""

    remote = False
    recreated_worker = False

    def __init__(self, config: Any = (), index: SubEnvIndex | None = None) -> None:
        super().__init__(config)
        self._index = index or SubEnvIndex(SamplerRules())

    def __getattr__(self, name: str) -> Any:
        if name == "num_workers":
            return self._index.rules.workers
        if name not in ("worker_index", "vector_index"):
            raise AttributeError(name)
        self._index.was_read = True
        return self._index.rules.indices_of(self._index.number)[name]


@dataclass(frozen=True)
class EnvSpec:
    name: str | None
    """None where the checkpoint names no env that could be imported."""
    config: Mapping[str, Any] = field(default_factory=dict)
    rebuild: Callable[[], Mapping[str, Any]] | None = None
    """Where `config` only has stand-ins for a checkpoint's objects, this gives the real one."""
    saved_class: Callable[[], Any] | None = None
    """Unpickles the env's class, where the training script defined it and it was saved whole."""
    deepmind: Mapping[str, Any] | None = None
    """The options of `wrap_deepmind`, which the old API stack put around any raw Atari game."""
    takes_dict: bool = False
    """RLlib was given the class itself, and called it with the config as its one argument."""
    rules: SamplerRules = field(default_factory=SamplerRules)
    check_name: Callable[[], None] | None = None
    check_config: Callable[[], None] | None = None
    """Each raises if what a bundle says may not be used, and goes when the user gives their own."""

    def overridden(self, name: str | None, config: Mapping[str, Any] | None) -> "EnvSpec":
        """With the user's choices. The saved config stays unless another one is given."""
        spec = self
        if name is not None:
            takes_dict = self.takes_dict and name == self.name
            spec = replace(
                self, name=name, saved_class=None, check_name=None, takes_dict=takes_dict
            )
        if name is not None or config is not None:
            spec = replace(spec, rules=replace(self.rules, task_set_by=None))
        if config is not None:
            spec = replace(spec, config=config, rebuild=None, check_config=None)
        return spec

    def opened(self) -> "EnvSpec":
        """With the real config, which may run the checkpoint's code."""
        return replace(self, config=self.rebuild(), rebuild=None) if self.rebuild else self

    def make(self) -> Any:
        return self.maker()()

    def maker(self, *, whole_games: bool = False) -> "EnvMaker":
        if self.name is None:
            raise EnvError(f"The checkpoint names no env that can be imported. {_HOW_TO_NAME}")
        for check in filter(None, (self.check_name, self.check_config)):
            check()
        factory = partial(_call, self.saved_class()) if self.saved_class else _resolve(self.name)
        if self.takes_dict and isinstance(factory, partial) and factory.func is _call:
            factory = partial(_call, factory.args[0], takes_dict=True)
        spec = replace(self.opened(), saved_class=None)
        return EnvMaker(spec, factory, whole_games)


@dataclass(frozen=True)
class EnvMaker:
    """A resolved name. With cloudpickle it reaches workers where the name would mean nothing."""

    spec: EnvSpec
    factory: Callable[[EnvConfig, dict[str, Any]], Any]
    whole_games: bool = False

    def __call__(self, index: SubEnvIndex | None = None, *, rendering: bool = False) -> Any:
        name, config = self.spec.name, dict(self.spec.config)
        if hidden := redaction.hidden_keys(config):
            raise EnvError(
                f"The config of {name} lacks the secrets under {hidden}, since a bundle or a job "
                "never stores them. Give the whole config with --env-config, or lay only those "
                "keys over the rest with --scenario NAME=JSON."
            )
        keywords = {"render_mode": "rgb_array"} if rendering else {}
        try:
            index = index or SubEnvIndex(self.spec.rules)
            env = self.factory(EnvConfig(copy.deepcopy(config), index), keywords)
            if not (hasattr(env, "reset") and hasattr(env, "step")):
                raise TypeError(f"it gave a {type(env).__name__}, which has no reset and step")
            if rendering and getattr(env, "render_mode", None) is None:
                innermost(env).render_mode = "rgb_array"
            env = _as_rllib_takes_it(env, self.spec.deepmind)
            if _follows_old_gym(env):
                return OldGymAdapter(env)
            return lives.joined(env) if self.whole_games else env
        except PolicyServeError:
            raise
        except Exception as error:
            with redaction.hiding(config):
                raise EnvError(
                    f"Making the env {name} with the config {redaction.redacted(config)} failed "
                    f"({summarize(error)}). Check --env and --env-config."
                ) from error


class OldGymAdapter(gymnasium.Env[Any, Any]):
    """Gives an env with `seed()`, a bare `reset()` and a four-value `step` Gymnasium's API."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = _as_gymnasium(getattr(env, "observation_space", None))
        self.action_space = _as_gymnasium(getattr(env, "action_space", None))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if "seed" in _reset_parameters(self.env):
            return self.env.reset(seed=seed), {}
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        return self.env.reset(), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        observation, reward, done, info = self.env.step(action)
        if isinstance(done, dict):
            return observation, reward, done, {"__all__": False}, info
        timed_out = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not timed_out, timed_out, info

    def render(self) -> Any:
        return self.env.render(mode="rgb_array")

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class Delegate:
    """A layer of ours around any kind of env, which the functions below see through."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["env"], name)


def name_of(env: Any) -> str:
    """`env` as the Python API takes it: a name, or a class or function that has one."""
    if isinstance(env, str):
        return env
    name = f"{getattr(env, '__module__', None)}:{getattr(env, '__qualname__', '<instance>')}"
    if not callable(env) or "<" in name:
        raise InputError(
            "env: expected a Gymnasium ID, module:name, or a class or function defined at the top "
            f"of a module, received {env!r}. A job makes several envs, and stores their name."
        )
    return name


def merged_config(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Dicts inside are merged too, as RLlib merges them."""
    merged = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merged_config(base[key], value) if both else value
    return merged


def layers(env: Any) -> Iterator[Any]:
    """The env and each one that it wraps, outermost first."""
    seen = set()
    while hasattr(env, "step") and id(env) not in seen:
        seen.add(id(env))
        yield env
        fields = getattr(env, "__dict__", {})
        env = next((fields[name] for name in _WRAPPED if name in fields), None)


def has_time_limit(env: Any) -> bool:
    return any(type(layer).__name__ == "TimeLimit" for layer in layers(env))


def innermost(env: Any) -> Any:
    env = _undelegated(env)
    env = env.env if isinstance(env, OldGymAdapter) else env
    return getattr(env, "unwrapped", env)


def forgets_at_reset(env: Any) -> bool:
    """Known only of some of Gymnasium's own envs. Any other may count episodes, or learn."""
    while type(env) in (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing):
        env = env.env
    return type(env).__module__.startswith(_FORGETFUL_FAMILIES)


def is_multi_agent(env: Any) -> bool:
    env = _undelegated(env)
    core = innermost(env)
    if core is not env and isinstance(env, gymnasium.Wrapper) and _own_spaces(env, core):
        return False  # a wrapper that plays the other agents itself
    names = [kind.__name__ for kind in type(core).__mro__]
    return "MultiAgentEnv" in names or hasattr(core, "possible_agents")


def agents_of(env: Any) -> list[str] | None:
    """Empty for a single-agent env; None where a multi-agent one does not list them."""
    if not is_multi_agent(env):
        return []
    return [str(agent) for agent in getattr(innermost(env), "possible_agents", None) or ()] or None


def declared_agents(env: Any) -> list[Any]:
    """The IDs that an env gives before it is played. Only `possible_agents` must have them all."""
    core = innermost(env)
    for name in ("possible_agents", "observation_spaces", "_agent_ids", "agents"):
        if is_multi_agent(env) and (found := getattr(core, name, None)):
            return sorted(found, key=str) if isinstance(found, set) else list(found)
    return []


def spaces_of(env: Any, agent: Any = None) -> tuple[Any, Any]:
    """The observation and action spaces, or one agent's. None where the env declares none."""

    def find(kind: str) -> Any:
        if agent is None:
            return getattr(env, f"{kind}_space", None)
        core = innermost(env)
        if by_agent := getattr(core, f"{kind}_spaces", None):
            return by_agent.get(agent)
        shared = _as_gymnasium(getattr(core, f"{kind}_space", None))
        if isinstance(shared, spaces.Dict) and agent in shared.spaces:
            return shared[agent]
        return shared

    return _as_gymnasium(find("observation")), _as_gymnasium(find("action"))


def _undelegated(env: Any) -> Any:
    while isinstance(env, Delegate):
        env = env.env
    return env


def _as_rllib_takes_it(env: Any, deepmind: Mapping[str, Any] | None) -> Any:
    """A bare Atari game or PettingZoo env gets the wrappers that it had in training."""
    shape = getattr(getattr(env, "observation_space", None), "shape", None)
    if deepmind and hasattr(innermost(env), "ale") and shape == _ATARI_SCREEN:
        wrappers = importlib.import_module("ray.rllib.env.wrappers.atari_wrappers")
        return wrappers.wrap_deepmind(env, **deepmind)
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(env).__mro__}
    for kind, wrapper in _PETTINGZOO_WRAPPERS.items():
        if f"pettingzoo.utils.env.{kind}" in kinds:
            if kind == "ParallelEnv" and not importlib.util.find_spec("ray"):
                return env  # it plays the same bare
            wrappers = importlib.import_module("ray.rllib.env.wrappers.pettingzoo_env")
            wrapped = getattr(wrappers, wrapper)(env)
            wrapped.render = env.render  # RLlib's passes a mode, which PettingZoo no longer takes
            return wrapped
    return env


def _own_spaces(wrapper: Any, core: Any) -> bool:
    space = wrapper.action_space
    return isinstance(space, spaces.Space) and space is not getattr(core, "action_space", None)


def _resolve(name: str) -> Callable[[EnvConfig, dict[str, Any]], Any]:
    """In RLlib's order, so that a name means here what it meant in training."""
    if creator := registered_env(name):
        return partial(_create, creator)
    is_class_path = all(part.isidentifier() for part in name.split("."))
    separator = "." if is_class_path and name not in gymnasium.registry else ":"
    module_name, _, attribute = name.rpartition(separator)
    if module_name:
        try:
            target: Any = importlib.import_module(module_name)
        except Exception as error:
            raise EnvError(
                f"Cannot import {module_name} for the env {name} ({summarize(error)}). Install "
                "it, put its folder on PYTHONPATH, or give its file with --import."
            ) from error
        for part in attribute.split("."):
            target = getattr(target, part, None)
        if callable(target):
            return partial(_call, target)
    return partial(_from_registry, name, gymnasium.registry.get(attribute, attribute))


def _from_registry(name: str, entry: Any, config: EnvConfig, keywords: dict[str, Any]) -> Any:
    try:
        return gymnasium.make(entry, disable_env_checker=True, **{**config, **keywords})
    except gymnasium.error.UnregisteredEnv as error:
        module_name, _, attribute = name.rpartition(":")
        if module_name:
            close = difflib.get_close_matches(attribute, dir(sys.modules[module_name]), n=1)
            raise EnvError(
                f"{module_name} has no class or function {attribute!r}, and registers no such "
                f"ID. {f'Did you mean {module_name}:{close[0]}?' if close else _HOW_TO_NAME}"
            ) from error
        raise EnvError(
            f"No env is known as {name!r} here. If your code registers it, with tune.register_env "
            f"or gymnasium.register, give that module with --import. Or name the env with "
            "--env: a Gymnasium ID, module:Class or module:factory_function. "
            f"(Gymnasium says: {error})"
        ) from error


def _create(creator: Callable[[Any], Any], config: EnvConfig, _keywords: dict[str, Any]) -> Any:
    return creator(config)


def _call(
    factory: Callable[..., Any],
    config: EnvConfig,
    keywords: dict[str, Any],
    takes_dict: bool = False,
) -> Any:
    """RLlib passes the config as one dict; a Gymnasium class takes keywords, or nothing."""
    parameters = inspect.signature(factory).parameters
    keywords = {name: value for name, value in keywords.items() if name in parameters}
    first = next(iter(parameters.values()), None)
    takes_dict = takes_dict or (
        first is not None
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD, first.VAR_POSITIONAL)
        and first.name not in config
        and (first.default is first.empty or any(w in first.name for w in _CONFIG_WORDS))
    )
    return factory(config, **keywords) if takes_dict else factory(**{**config, **keywords})


def _reset_parameters(env: Any) -> Mapping[str, inspect.Parameter]:
    """Wrappers pass `**kwargs` on, so then the innermost env's are the ones that count."""
    for layer in (env, getattr(env, "unwrapped", env)):
        parameters = inspect.signature(layer.reset).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return parameters
    return {"seed": inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY)}


def _follows_old_gym(env: Any) -> bool:
    """Gym 0.22 to 0.25 took a seed, but gave the info only under `return_info`."""
    parameters = _reset_parameters(env)
    return "seed" not in parameters or "return_info" in parameters


def _as_gymnasium(space: Any) -> Any:
    """Gym's spaces have the names and attributes of Gymnasium's."""
    if isinstance(space, spaces.Space):
        return adopted(space)
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict([(key, _as_gymnasium(part)) for key, part in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple([_as_gymnasium(part) for part in space.spaces])
    return None
