"""Pickle one part of an inert checkpoint again, so that it can be opened without the rest."""

import copyreg
import io
import pickle
from typing import Any

import numpy as np

from policyserve.checkpoints.pickles.inert import Inert, PickledClass, is_name, stand_in
from policyserve.checkpoints.rllib.saved import SavedCode
from policyserve.errors import CheckpointError, summarize


def repickle(value: Any, what: str) -> SavedCode:
    """Runs none of its code. `what` names it in errors."""
    file = io.BytesIO()
    try:
        _Repickler(file, protocol=4).dump(value)
    except Exception as error:
        raise CheckpointError(f"{what} cannot be rebuilt ({summarize(error)}).") from error
    return SavedCode(what, file.getvalue())


class _Repickler(pickle._Pickler):
    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if not is_name(obj) or issubclass(obj, PickledClass):
            super().save(obj, save_persistent_id)  # type: ignore[misc]
            return
        module, _, name = obj.origin.partition(":")
        self.save("cloudpickle.cloudpickle" if module == "cloudpickle" else module)
        self.save(name)
        self.write(pickle.STACK_GLOBAL)  # type: ignore[attr-defined]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray | np.generic) and obj.dtype.kind == "V":
            raise ValueError("it holds an array of records, whose fields are not read")
        if not (is_name(obj) or isinstance(obj, Inert)):
            return NotImplemented
        setter, filling = vars(obj).get("filling", (None, None))
        if is_name(obj):
            skeleton = stand_in("cloudpickle:_make_skeleton_class")
            return skeleton, obj.skeleton, filling, None, None, setter
        new = copyreg.__newobj_ex__, (type(obj), obj.args, obj.keywords)  # type: ignore[attr-defined]
        state = filling if setter else obj.state
        return *(obj.call or new), state, iter(obj.elements), iter(obj.items.items()), setter
