import functools
import shutil
import tarfile

import pytest

from checkpoints.recordings import ARCHIVES, remove


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """From a name such as `2.9.3/old-torch-ppo` to that case's folder."""
    root = tmp_path_factory.mktemp("recorded")

    @functools.cache
    def unpack(release):
        with tarfile.open(ARCHIVES / f"{release}.tar.xz") as archive:
            archive.extractall(root, filter="data")

    def find(name):
        unpack(name.partition("/")[0])
        assert (root / name).is_dir(), name
        return root / name

    return find


@pytest.fixture
def copied(recorded, tmp_path):
    """The same, in a folder that the test may change."""
    return lambda name: shutil.copytree(recorded(name), tmp_path / name)


@pytest.fixture
def bare(copied):
    """A case without any config, and the `params.json` that it had."""

    def strip(name):
        case = copied(name)
        params = shutil.move(case / "checkpoint/params.json", case / "params.json")
        remove(case / "checkpoint", "result.json", "params.*")
        return case, params

    return strip
