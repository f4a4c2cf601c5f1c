"""The private APIs of Ray Core that jobs touch."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray._private import ray_constants
from ray._private.runtime_env.packaging import get_uri_for_directory, upload_package_if_needed


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray would swap 127.0.0.1 for the real address. Its variable counts only at import."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def package_uri(folder: str) -> str:
    return str(get_uri_for_directory(folder, include_gitignore=False))


def upload_package(uri: str, scratch: str, folder: str) -> None:
    """Ray's public way uploads only in `ray.init`, which the caller may have run already."""
    upload_package_if_needed(uri, scratch, folder, include_gitignore=False)
