"""Rebuild the user's own connectors with the arguments that they had in training."""

import dis
import inspect
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ray import cloudpickle
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from policyserve.checkpoints.rllib.process_state import hushed, seeded
from policyserve.checkpoints.rllib.saved import SavedCode
from policyserve.checkpoints.rllib.unpickling import require_present, unpickle
from policyserve.errors import CheckpointError, PolicyServeError, UnsupportedError, summarize
from policyserve.policy.fingerprint import fingerprint, fingerprint_by_types
from policyserve.spaces import Space

_SPACE_ARGUMENTS = ("input_observation_space", "input_action_space")
_BASE_ATTRIBUTES = frozenset(vars(type("Bare", (ConnectorV2,), {"__call__": None})()))


def rebuild(
    pipeline: SavedCode, wanted: Sequence[int], config: SavedCode | None, after_network: bool
) -> list[Any]:
    """The pipeline's connectors up to the last `wanted` position, with their spaces set."""
    with hushed():
        spaces, kwargs = unpickle(pipeline)["ctor_args_and_kwargs"]
        calls = kwargs["connectors"][: max(wanted) + 1]
        connectors = []
        for position, (cls, args, options) in enumerate(calls):
            if position in wanted:
                require_present([cls, args, options])
                if _saves_all_arguments(cls):
                    connectors.append(_construct(cls, args, options, pipeline.file))
                else:
                    connectors.append(_find_in_config(cls, options, config, after_network, spaces))
            elif after_network:
                connectors.append(None)  # RLlib's own leave the spaces as they are here
            else:
                connectors.append(cls(*args, **options))
        _set_spaces([c for c in connectors if c is not None], *spaces)
    return connectors


def build_from_config(
    config: SavedCode, after_network: bool, observations: Space, actions: Space
) -> list[Any]:
    """For offline algorithms, which save the function that makes the connectors and no more."""
    with hushed():
        connectors = _call_factory(config, after_network, (observations, actions))
        _set_spaces(connectors, observations, actions)
    for connector in connectors:
        if connector.get_state():
            raise UnsupportedError(
                f"{type(connector).__name__} learns from what it sees, and offline training did "
                "not save what it learnt. Apply that step to the dataset and in an env wrapper."
            )
    return connectors


def learner_connectors(config: SavedCode, observations: Space, actions: Space) -> list[Any]:
    """Those that the config adds. None of them, if its function fails here."""
    with hushed(), suppress(Exception):
        (saved,), _ = unpickle(config)["ctor_args_and_kwargs"]
        made = saved["_learner_connector"](observations, actions)
        return list(made) if isinstance(made, list | tuple) else [made]
    return []


def own_attributes(connector: Any) -> bytes:
    """A snapshot to tell whether a connector changed itself."""
    return fingerprint_by_types(_unfolded(_attributes(connector))).encode()


def identify_attributes(connector: Any) -> bytes:
    """The same, unless it holds what the snapshot passes over, such as a function or a table."""
    attributes = _attributes(connector)
    options = connector.get_ctor_args_and_kwargs()[1]
    spaces = [v for k, v in options.items() if k not in _SPACE_ARGUMENTS and _is_space(v)]
    return fingerprint([*_unfolded(attributes, exact=True), *spaces]).encode()


def _is_space(value: Any) -> bool:
    return type(value).__module__.startswith("gymnasium.spaces")


def _attributes(connector: Any) -> list[dict[str, Any]]:
    own = {k: v for k, v in vars(connector).items() if k not in _BASE_ATTRIBUTES}
    plain = {
        k: v for k, v in vars(type(connector)).items() if isinstance(v, _PLAIN) and k[:2] != "__"
    }
    return [own, plain]


_PLAIN = (int, float, list, dict, set)


def _unfolded(value: Any, depth: int = 6, *, exact: bool = False) -> Any:
    """Objects as plain values. `exact` leaves whole those of which that would lose a part."""
    if isinstance(value, dict):
        return {str(key): _unfolded(item, depth, exact=exact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unfolded(item, depth, exact=exact) for item in value]
    module = type(value).__module__.partition(".")[0]
    if module == "gymnasium":
        return type(value).__name__
    if module == "torch" and hasattr(value, "numpy"):
        return value.detach().cpu().numpy()
    if module == "builtins" or hasattr(value, "dtype") or depth == 0 or isinstance(value, type):
        return value
    sized = hasattr(value, "__len__") and not isinstance(value, deque)
    if exact and (callable(value) or sized or getattr(value, "__dict__", None) == {}):
        return value
    if hasattr(value, "__dict__") and not hasattr(value, "__len__"):
        return _unfolded(vars(value), depth - 1, exact=exact)
    try:
        return (
            _unfolded(list(value), depth - 1, exact=exact)
            if hasattr(value, "__len__")
            else cloudpickle.dumps(value)
        )
    except Exception:  # a lock or a handle
        return value


def _construct(cls: type, args: Any, options: dict[str, Any], file: str) -> Any:
    try:
        built = []
        for seed in (0, 1):
            with seeded(seed):
                built.append(cls(*args, **options))
    except PolicyServeError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"Building the connector {cls.__name__} of {file} failed ({summarize(error)}). Use "
            "the version of its code, and of Python, that training used."
        ) from error
    if own_attributes(built[0]) != own_attributes(built[1]) and not _overrides_state(cls):
        raise UnsupportedError(
            f"The connector {cls.__name__} draws random values when it is built, and saves none. "
            "Pass them as arguments, or save them in get_state."
        )
    return built[0]


def _overrides_state(cls: Any) -> bool:
    return cls.get_state is not ConnectorV2.get_state


def _saves_all_arguments(cls: Any) -> bool:
    """RLlib saves only the named arguments of the `__init__` that called ConnectorV2's."""
    if cls.get_ctor_args_and_kwargs is not ConnectorV2.get_ctor_args_and_kwargs:
        return True
    owners = [
        base for base in cls.__mro__[: cls.__mro__.index(ConnectorV2)] if "__init__" in vars(base)
    ]
    if not owners:
        return True
    if owners != [cls]:
        return False
    signature = inspect.getfullargspec(cls.__init__)
    uses = [
        name
        for instruction in dis.get_instructions(cls.__init__)
        for name in (
            instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        )
        if instruction.opname.startswith("LOAD_FAST")
    ]
    # Once is passing them on to the base class; more is reading an option from them.
    return all(uses.count(name) <= 1 for name in (signature.varargs, signature.varkw) if name)


def _find_in_config(
    cls: type, options: dict[str, Any], config: SavedCode | None, after_network: bool, spaces: Any
) -> Any:
    why = "the checkpoint has no config"
    if config is not None:
        try:
            made = _call_factory(config, after_network, spaces)
            matches = [
                connector
                for connector in made
                if type(connector).__qualname__ == cls.__qualname__
                and _without_spaces(connector.get_ctor_args_and_kwargs()[1])
                == _without_spaces(options)
            ]
            if len(matches) == 1:
                return matches[0]
            why = f"the config makes {len(matches)} like it"
        except CheckpointError as error:
            why = str(error)
    raise UnsupportedError(
        f"RLlib did not save all the arguments of the connector {cls.__name__}, and it cannot be "
        f"made from the config either ({why}). Give it an __init__ that names every argument and "
        "calls ConnectorV2's directly, or override get_ctor_args_and_kwargs."
    )


def _without_spaces(options: dict[str, Any]) -> str:
    own = {k: v for k, v in options.items() if k not in _SPACE_ARGUMENTS}
    return fingerprint_by_types(_unfolded(own))


def _call_factory(config: SavedCode, after_network: bool, spaces: Any) -> list[Any]:
    (saved,), _ = unpickle(config)["ctor_args_and_kwargs"]
    name = "module_to_env_connector" if after_network else "env_to_module_connector"
    factory = saved[f"_{name}"]
    require_present(factory)
    arguments = [None, {INPUT_ENV_SINGLE_SPACES: tuple(spaces)}, None][: 2 if after_network else 3]
    try:
        try:
            inspect.signature(factory).bind(*arguments)
        except TypeError:
            arguments = [None]  # the older signature, which RLlib still takes
        made = factory(*arguments)
    except Exception as error:
        raise CheckpointError(
            f"The {name} function in {config.file} failed without an env ({summarize(error)}). "
            "Let it work from its `spaces` argument."
        ) from error
    return list(made) if isinstance(made, list | tuple) else [made]


def _set_spaces(connectors: list[Any], observations: Space, actions: Space) -> None:
    for connector in connectors:
        try:
            connector.input_action_space = actions
            connector.input_observation_space = observations
        except Exception as error:
            raise CheckpointError(
                f"The connector {type(connector).__name__} failed on its saved spaces "
                f"({summarize(error)}). Use the version of its code that training used."
            ) from error
        observations, actions = connector.observation_space, connector.action_space
