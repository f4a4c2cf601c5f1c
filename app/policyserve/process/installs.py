"""Say what to install, when the light install is asked for more than it has."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from policyserve.errors import PolicyServeError

_FULL = "Install the full package with `pip install .` in a clone of policyserve"
_STORAGE = "Add it with `pip install './deploy/lite[storage]'` in a clone of policyserve"
_LEFT_OUT = {
    "ray", "torch", "onnx", "onnxscript", "scipy", "tree", "jinja2", "PIL", "rich",
    "msgpack_numpy", "pyarrow", "boto3", "botocore",
}  # fmt: skip
_IN_STORAGE_EXTRA = {"pyarrow", "boto3", "botocore"}


class NotInstalledError(PolicyServeError, ImportError):
    code = "not_installed"
    exit_code = 2


def has(module: str) -> bool:
    """Without importing it."""
    return find_spec(module) is not None


def require(module: str, what: str, otherwise: str = "") -> None:
    if not has(module):
        raise _missing(module, what, _FULL + (otherwise and f", or {otherwise}"))


def require_extra(module: str, what: str, extra: str) -> None:
    if not has(module):
        raise _missing(
            module, what, f"Add it with `pip install -e '.[{extra}]'` in a clone of policyserve"
        )


@contextmanager
def explaining_missing(what: str = "This", *, storage: bool = False) -> Iterator[None]:
    """`storage` tells that the light install's extra of that name is enough for `what`."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _LEFT_OUT:
            raise
        remedy = _STORAGE if storage and module in _IN_STORAGE_EXTRA else _FULL
        raise _missing(module, what, remedy) from error


def _missing(module: str, what: str, remedy: str) -> NotInstalledError:
    return NotInstalledError(f"{what} needs {module}, which is not installed here. {remedy}.")
