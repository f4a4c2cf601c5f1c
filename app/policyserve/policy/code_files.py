"""The user's files behind an env, a rule or a policy, so that an edit to any of them is seen.

They are found by reading import statements, and never by importing. So the answer is the same
whatever has been imported so far, and wherever the project is checked out.
"""

import ast
import hashlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from policyserve.policy.fingerprint import modules_behind

_LIBRARIES = {"policyserve", "ray", "torch", "gymnasium", "numpy", *sys.stdlib_module_names}
_SCRIPTS = ("__main__", "__mp_main__")
_NEVER_RUN = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")
_IMPORTERS = ("import_module", "__import__")
_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*):[^\W\d][\w./-]*")


def code_files(own: Iterable[str], uses: Any = None) -> dict[str, str]:
    """A hash of each file's code, by its module's name.

    They are the modules `own`, those whose classes and functions are in `uses`, and whatever these
    import. An installed package counts only if one of `own` is in it. The script is listed with no
    hash, since it is edited for many other reasons.
    """
    waiting = list(own)
    packages = {name.partition(".")[0] for name in waiting}
    waiting += modules_behind(uses)
    seen: set[str] = set()
    found = {}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        package = name.partition(".")[0]
        if package in _SCRIPTS:
            found["__main__"] = ""
        if package in _LIBRARIES or package in _SCRIPTS:
            continue
        waiting.append(name.rpartition(".")[0])
        if name.endswith(".*"):
            waiting += _submodules(name.removesuffix(".*"))
        elif (file := module_file(name)) and (package in packages or not is_installed(file)):
            inside = name if file.stem == "__init__" else name.rpartition(".")[0]
            found[name], imported = _read(file.read_bytes(), inside)
            waiting += imported
    return found


def hash_file(module_name: str) -> str:
    """Of one imported module's bytes, which is all that earlier releases knew of its code."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name == "__main__" or not file or not Path(file).is_file():
        return ""
    return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def texts_in(file: Path) -> set[str]:
    """The strings in a file's code, some of which may name the data that it reads."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return set()
    return {it.value for it in nodes if isinstance(it, ast.Constant) and isinstance(it.value, str)}


def module_file(name: str) -> Path | None:
    """The Python file that importing this name would run. Nothing is imported."""
    if "." in name:
        files = [f for it in _folders(name) for f in (it / "__init__.py", it.with_suffix(".py"))]
    else:
        files = [Path(getattr(_find(name), "origin", None) or "")]
    return next((file for file in files if file.suffix == ".py" and os.path.isfile(file)), None)


def absolute_module(statement: ast.ImportFrom, package: str) -> str:
    """What `from ... import` names, in a file of this package."""
    parts = package.split(".")
    above = parts[: len(parts) + 1 - statement.level] if statement.level else []
    return ".".join(filter(None, [*above, statement.module]))


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def is_users_module(name: str) -> bool:
    """Whether it is the script, or a file that is neither a library's nor installed."""
    if name in _SCRIPTS or name.partition(".")[0] in _LIBRARIES:
        return name in _SCRIPTS
    return (file := module_file(name)) is not None and not is_installed(file)


def _find(top: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(top) if top.isidentifier() else None
    except ValueError:  # a module that was made by hand
        return None


def _folders(name: str) -> list[Path]:
    """Where the package of this name would be."""
    top, *rest = name.split(".")
    spec = _find(top) if all(map(str.isidentifier, rest)) else None
    return [Path(it, *rest) for it in getattr(spec, "submodule_search_locations", None) or ()]


def _submodules(package: str) -> list[str]:
    return [it.name for it in pkgutil.iter_modules(map(str, _folders(package)), f"{package}.")]


@lru_cache(maxsize=1024)
def _read(content: bytes, package: str) -> tuple[str, list[str]]:
    """A file's hash, which comments, docstrings and layout do not change, and what it imports."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # a file that is imported late, or never
        return hashlib.sha256(content).hexdigest(), []
    digest, imported = hashlib.sha256(), []
    waiting: list[Any] = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), ast.AST):
            imported += _imports(node, package)
            # Without empty fields, since each Python adds some.
            fields = {name: it for name, it in _fields(node) if it is not None and it != []}
            digest.update(f"{type(node).__name__}{list(fields)}".encode())
            waiting += fields.values()
        elif isinstance(node, list):
            digest.update(f"[{len(node)}]".encode())
            waiting += node
        else:
            digest.update(f"{node!a},".encode())
    return digest.hexdigest(), imported


def _fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    for name, value in ast.iter_fields(node):
        if name == "body" and isinstance(node, ast.If) and _is_never_run(node.test):
            continue
        if isinstance(value, list):
            value = [item for item in value if not _is_docstring(item)]
        yield name, value


def _is_never_run(test: ast.expr) -> bool:
    return ast.unparse(test) in _NEVER_RUN


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports(node: ast.AST, package: str) -> list[str]:
    """Names that may be modules. `package.*` stands for any module of that package."""
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(names=names):
            base = absolute_module(node, package)
            return [base, *(f"{base}.{alias.name}" for alias in names)]
        case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[first, *_]) if (
            called in _IMPORTERS
        ):
            return _imported_by_name(first, package)
        case ast.Constant(value=str(text)) if named := _ENTRY_POINT.fullmatch(text):
            return [named[1]]
    return []


def _imported_by_name(name: ast.expr, package: str) -> list[str]:
    match name:
        case ast.Constant(value=str(text)):
            return [package + text if text.startswith(".") else text]
        case ast.JoinedStr(values=[first, *_]) | ast.BinOp(left=first):
            starts = _imported_by_name(first, package)
            return [f"{start.rpartition('.')[0]}.*" for start in starts]
    return []
