"""The one private API of Ray Core that we touch: uploading a package to a running cluster.

Ray's public way uploads only in `ray.init`, which the caller may have run already.
"""

from ray._private.runtime_env.packaging import get_uri_for_directory, upload_package_if_needed


def package_uri(folder: str) -> str:
    return str(get_uri_for_directory(folder, include_gitignore=False))


def upload_package(uri: str, scratch: str, folder: str) -> None:
    upload_package_if_needed(uri, scratch, folder, include_gitignore=False)
