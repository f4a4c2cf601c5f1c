"""The two files that RLlib writes for each component: its constructor call, and its state."""

from dataclasses import dataclass
from typing import Any

import msgpack
import msgpack_numpy

from policyserve.checkpoints.current.layout import CONSTRUCTOR_FILE
from policyserve.checkpoints.pickles import damaged, parse_inert, read_inert, read_part
from policyserve.errors import summarize
from policyserve.storage import Location


@dataclass(frozen=True)
class Constructor:
    """A saved call, with inert stand-ins for the class and for any object among the arguments."""

    cls: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def read_constructor(folder: Location) -> Constructor:
    file = folder / CONSTRUCTOR_FILE
    match read_inert(file):
        case {"class": cls, "ctor_args_and_kwargs": (tuple() | list() as args, dict() as kwargs)}:
            return Constructor(cls, tuple(args), kwargs)
    raise damaged(file, "it does not hold a class and its arguments")


def state_file(folder: Location, stem: str = "state") -> Location:
    """The file that exists or, to name in an error, the one that should."""
    packed = folder / f"{stem}.msgpack"
    return packed if packed.is_file() else folder / f"{stem}.pkl"


def read_state(file: Location) -> dict[Any, Any]:
    data = read_part(file)
    if file.name.endswith(".msgpack"):
        try:
            # RLlib's own reader would patch msgpack for the whole process, which breaks Ray.
            state = msgpack.unpackb(data, object_hook=_decode_array, strict_map_key=False)
        except Exception as error:
            raise damaged(file, summarize(error)) from error
    else:
        state = parse_inert(data, str(file))
    if not isinstance(state, dict):
        raise damaged(file, "it does not hold a dict")
    return state


def _decode_array(fields: dict[Any, Any]) -> Any:
    if fields.get(b"kind") == b"O":  # msgpack-numpy would unpickle this one for real
        return parse_inert(fields[b"data"], "an array of objects")
    return msgpack_numpy.decode(fields)
