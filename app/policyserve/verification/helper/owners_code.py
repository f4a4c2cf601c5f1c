"""Import the owner's modules, and open their pickles."""

from __future__ import annotations

import importlib
import io
import pickle
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from .failures import Refusal, explain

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
            tf1.disable_control_flow_v2()  # a tf.cond then lies open, and can be traced
        elif not tf1.executing_eagerly():
            tf1.enable_eager_execution()


def load_gpu_tensors_on_cpu() -> None:
    torch: Any = sys.modules.get("torch")
    if torch is not None:
        trusted = {"weights_only": False} if int(torch.__version__.split(".")[0]) > 1 else {}
        torch.storage._load_from_bytes = lambda data: torch.load(io.BytesIO(data), "cpu", **trusted)
