"""Import the owner's modules, open their pickles, and make their env."""

from __future__ import annotations

import importlib
import inspect
import io
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import generators
from .failures import EnvFailure, Refusal, explain

_EAGER = re.compile(rb"\x8c\x03tf[2e]\x94")
"""The name of an eager framework, as a pickle holds it."""


class _BeginsTraining(BaseException):
    pass


def forbid_training() -> None:
    """So a training script can be imported for what it registers, and starts and writes nothing."""
    import ray
    from ray import tune

    def stop(*_: Any, **__: Any) -> None:
        raise _BeginsTraining

    ray.init = lambda *_, **__: None
    tune.Trainable.__init__ = tune.run = tune.run_experiments = stop
    if hasattr(tune, "Tuner"):
        tune.Tuner.__init__ = stop


def import_module(given: str) -> bool:
    """A module's name, or the path of a `.py` file. False if it was stopped before training."""
    name, file = given, Path(given)
    if file.suffix == ".py" and file.is_file():
        parts, folder = [] if file.stem == "__init__" else [file.stem], file.parent
        while (folder / "__init__.py").is_file() and folder.name:
            parts.insert(0, folder.name)
            folder = folder.parent
        sys.path[:0] = [str(folder), str(file.parent)]
        name = ".".join(parts)
    try:
        importlib.import_module(name)
    except _BeginsTraining as stop:
        # Python forgets a module whose import failed, but what it registered refers to it.
        for frame, _ in traceback.walk_tb(stop.__traceback__):
            name = frame.f_globals["__name__"]
            if frame.f_code.co_name == "<module>" and name not in sys.modules:
                sys.modules[name] = ModuleType(name)
                vars(sys.modules[name]).update(frame.f_globals)
        return False
    except SystemExit as error:
        raise Refusal(
            f"{given} exits when it is imported. Move its training and its argument parsing "
            'under `if __name__ == "__main__":`'
        ) from error
    except Exception as error:
        raise Refusal(f"importing {given} failed ({explain(error)})") from error
    return True


class Pickles:
    """A config names much that acting does not need, so a missing class fails only when used."""

    def __init__(self) -> None:
        self.missing: list[str] = []

    def read(self, file: Path) -> Any:
        return self.parse(file.read_bytes())

    def parse(self, data: bytes) -> Any:
        if _EAGER.search(data):  # its optimizer's variables would begin a graph
            prepare_tensorflow("tf2")
        stand_in = self._stand_in
        # Before Python 3.8, Ray wrote protocol 5 with a backport that it ships.
        base: Any = pickle if pickle.HIGHEST_PROTOCOL >= 5 else importlib.import_module("pickle5")

        class Lenient(base.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                try:
                    return super().find_class(module, name)
                except (Exception, SystemExit, _BeginsTraining) as error:
                    return stand_in(f"{module}.{name}", error)

        return Lenient(io.BytesIO(data)).load()

    def _stand_in(self, name: str, error: BaseException) -> type:
        self.missing.append(name)

        def refuse(*_: Any, **__: Any) -> None:
            raise Refusal(f"{name} cannot be imported: {error}")

        return type(name.rpartition(".")[2], (), {"__init__": refuse})


def prepare_tensorflow(framework: str | None) -> None:
    if framework in ("tf", "tf2", "tfe"):
        tf1 = importlib.import_module("tensorflow").compat.v1
        if framework == "tf":
            tf1.disable_control_flow_v2()  # a tf.cond then lies open, and can be handed over
        elif not tf1.executing_eagerly():
            tf1.enable_eager_execution()


def gym_module() -> Any:
    """Gym or Gymnasium, whichever this RLlib is written for."""
    from ray.rllib.env import multi_agent_env

    return multi_agent_env.gym


def make_env(
    env: Any, config: Any, by_name: Callable[[str, Any], Any] | None, sub_env: dict[str, int]
) -> Any:
    """`by_name` replaces our own way with names that Tune's registry lacks."""
    from ray.rllib.env.env_context import EnvContext
    from ray.tune.registry import ENV_CREATOR, _global_registry

    if env is None:
        raise EnvFailure("the checkpoint names no env")
    context = EnvContext(dict(config or {}), worker_index=0)
    vars(context).update({"num_workers": 0, **sub_env})
    generators.seed(0)
    try:
        if not isinstance(env, str):
            made = env(context)
        elif _global_registry.contains(ENV_CREATOR, env):
            made = _global_registry.get(ENV_CREATOR, env)(context)
        else:
            made = (by_name or _by_name)(env, context)
    except Exception as error:
        raise EnvFailure(explain(error)) from error
    if not (hasattr(made, "reset") and hasattr(made, "step")):
        raise EnvFailure(f"a {type(made).__name__} has no reset and step")
    if hasattr(made, "possible_agents") and callable(getattr(made, "action_space", None)):
        from ray.rllib.env.wrappers import pettingzoo_env

        in_turns = hasattr(made, "agent_iter")
        return getattr(pettingzoo_env, f"{'' if in_turns else 'Parallel'}PettingZooEnv")(made)
    return made


def blank_env(spaces: dict[Any, tuple[Any, Any]], multi_agent: bool) -> Any:
    """Has the spaces and nothing else. The stage gives it its observations."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    gym = gym_module()
    env = type("DrawnObservations", (MultiAgentEnv if multi_agent else gym.Env,), {})()
    for side, name in enumerate(("observation_space", "action_space")):
        by_agent = {agent: pair[side] for agent, pair in spaces.items()}
        setattr(env, name, gym.spaces.Dict(by_agent) if multi_agent else by_agent.popitem()[1])
        setattr(env, f"{name}s", by_agent)
    if multi_agent:
        env.agents, env.possible_agents, env._agent_ids = list(spaces), list(spaces), set(spaces)
    return env


def _by_name(name: str, context: Any) -> Any:
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if module and "/" not in module:
        target: Any = importlib.import_module(module)
        for part in attribute.split("."):
            target = getattr(target, part, None)
        if callable(target):
            return _call(target, context)
        name = attribute
    return gym_module().make(name, **context)


def _call(factory: Callable[..., Any], context: Any) -> Any:
    """RLlib passes the config as one dict; a class written for Gym takes keywords, or nothing."""
    parameters = inspect.signature(factory).parameters
    first = next(iter(parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return factory(**context)
    wants_dict = first.default is first.empty or any(
        word in first.name
        for word in ("conf", "cfg", "ctx", "context", "params", "settings", "options")
    )
    return factory(context) if wants_dict and first.name not in context else factory(**context)
