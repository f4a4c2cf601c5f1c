"""Import the owner's modules, so that the envs, models and spaces that they define are known."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyserve.errors import InputError, summarize


@dataclass(frozen=True)
class Imported:
    """Modules that have been imported. Unpickling this imports them in that process too."""

    modules: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return import_modules, (self.modules,)


def import_modules(names: str | Sequence[str]) -> Imported:
    """Each is a module's name, or the path of a `.py` file."""
    return Imported(tuple(map(_import, [names] if isinstance(names, str) else names)))


def _import(given: str) -> str:
    name, file = given, Path(given)
    if is_file := (file.suffix == ".py" and file.is_file()):
        name = _put_on_path(file.resolve())
    try:
        # Standard output is for results, such as those of --json.
        with redirect_stdout(sys.stderr):
            module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"imports (--import): {_explain(given, name, error)}") from error
    found = getattr(module, "__file__", None)
    if is_file and not (found and file.samefile(found)):
        raise InputError(
            f"imports (--import): {given} has the name of another module, {found or name}. "
            "Rename the file."
        )
    return name


def _put_on_path(file: Path) -> str:
    """Gives the name that the file has in its package, which is the one that pickles use."""
    parts, folder = [] if file.stem == "__init__" else [file.stem], file.parent
    while (folder / "__init__.py").is_file() and folder.name:
        parts.insert(0, folder.name)
        folder = folder.parent
    # A script's own folder is on its path too.
    sys.path += [entry for entry in {str(folder): 0, str(file.parent): 0} if entry not in sys.path]
    importlib.invalidate_caches()
    return ".".join(parts)


def _explain(given: str, name: str, error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return (
            f"{given} exits when it is imported. Move its training and its argument parsing "
            'under `if __name__ == "__main__":`, and leave the registrations above that line.'
        )
    absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
    if absent or not all(part.isidentifier() for part in name.split(".")[:1]):
        return (
            f"there is no module or file {given!r}. Give the path of its .py file, or put its "
            "folder on PYTHONPATH."
        )
    return (
        f"importing {given} failed ({summarize(error)}). If it works only in the environment that "
        "trained it, export a bundle with --python."
    )
