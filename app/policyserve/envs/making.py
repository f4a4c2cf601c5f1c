"""Make an env as RLlib made it in training."""

import copy
import importlib.util
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from policyserve.envs import lives, redaction
from policyserve.envs.env_config import EnvConfig, SubEnvIndex
from policyserve.envs.introspection import innermost
from policyserve.envs.names import HOW_TO_NAME, call_factory, resolve
from policyserve.envs.old_gym import OldGymAdapter
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.envs.simulators.addresses import is_simulator
from policyserve.envs.simulators.factories import Simulators
from policyserve.errors import EnvError, PolicyServeError, summarize
from policyserve.verification.helper.envs.insides import follows_old_gym

_ATARI_SCREEN = (210, 160, 3)
_PETTINGZOO_WRAPPERS = {"AECEnv": "PettingZooEnv", "ParallelEnv": "ParallelPettingZooEnv"}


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
            raise EnvError(f"The checkpoint names no env that can be imported. {HOW_TO_NAME}")
        if is_simulator(self.name):
            raise EnvError(
                f"The source names {self.name} as its env, and only you may name a program or an "
                "address. If you trust it, give that to `evaluate` or `rollout` with --env."
            )
        for check in filter(None, (self.check_name, self.check_config)):
            check()
        factory = (
            partial(call_factory, self.saved_class()) if self.saved_class else resolve(self.name)
        )
        if self.takes_dict and isinstance(factory, partial) and factory.func is call_factory:
            factory = partial(call_factory, factory.args[0], takes_dict=True)
        spec = replace(self.opened(), saved_class=None)
        return EnvMaker(spec, factory, whole_games)


@dataclass(frozen=True)
class EnvMaker:
    """A resolved name. With cloudpickle it reaches workers where the name would mean nothing."""

    spec: EnvSpec
    factory: Callable[[EnvConfig, dict[str, Any]], Any]
    whole_games: bool = False

    def keeping_connections(self) -> AbstractContextManager[None]:
        """For the length of a job or a check. It matters only where the env is a simulator."""
        factory = self.factory
        return factory.keeping_connections() if isinstance(factory, Simulators) else nullcontext()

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
            if follows_old_gym(env):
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
