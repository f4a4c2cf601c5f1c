"""The owner's own spaces. RLlib treats a subclass of one of Gymnasium's as that space."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gymnasium import Space

from policyserve.checkpoints.pickles.inert import attributes, is_name, name_of
from policyserve.errors import Cure, UnsupportedError
from policyserve.spaces import unsupported_space

LIBRARIES = ("gymnasium.spaces", "gym.spaces", "ray.rllib.utils.spaces")

_noted: ContextVar[list[UnsupportedError] | None] = ContextVar("noted", default=None)


class UnknownSpace(Space[Any]):
    """Stands for a space in a description. Nothing acts with it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __repr__(self) -> str:
        return self.name


def library_base(saved: Any) -> str | None:
    """The name of the library's space that this is or derives from, found without an import."""
    for origin in _ancestry(type(saved)):
        module, _, name = origin.partition(":")
        if module.startswith(LIBRARIES):
            return name
    return "Box" if attributes(saved).keys() >= {"low", "high", "bounded_below"} else None


def _ancestry(cls: Any) -> Iterator[str]:
    if not is_name(cls):
        return
    yield (origin := name_of(cls))
    module, _, name = origin.partition(":")
    if skeleton := vars(cls).get("skeleton"):  # it was pickled whole
        for base in skeleton[2]:
            yield from _ancestry(base)
    elif isinstance(real := getattr(sys.modules.get(module), "__dict__", {}).get(name), type):
        yield from (f"{base.__module__}:{base.__name__}" for base in real.__mro__)


def unknown_space(saved: Any) -> UnknownSpace:
    """Raises, unless `noting_unknown_spaces` is in force."""
    name = name_of(saved).replace(":", ".")
    if (base := library_base(saved)) is None:
        why = f"The space {name} is not one of Gymnasium's. Give its module with --import."
        error = UnsupportedError(why, Cure.IMPORT)
    else:
        error = unsupported_space(name if base == "Space" else base)
    if (noted := _noted.get()) is None:
        raise error
    noted.append(error)
    return UnknownSpace(name)


@contextmanager
def noting_unknown_spaces() -> Iterator[list[UnsupportedError]]:
    """For describing a checkpoint. The list gets the reason why each such space cannot act."""
    token = _noted.set(noted := list[UnsupportedError]())
    try:
        yield noted
    finally:
        _noted.reset(token)
