import functools
import os
import shutil
from pathlib import Path

import pytest

import policyserve


class Zoo:
    """`zoo / name` is a checkpoint, trained when it is first wanted."""

    def __init__(self, folder, run_python):
        self.folder, self._run_python = folder, run_python

    def __truediv__(self, name):
        from parity.zoo import NEEDS_RAY, train  # which imports RLlib

        if name in NEEDS_RAY and not (self.folder / name).exists():
            done = self._run_python("-m", "parity.zoo", self.folder)
            assert done.returncode == 0, done.stdout[-300:] + done.stderr[-3000:]
        elif not (self.folder / name).exists():
            train(name, self.folder)
        return self.folder / name


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, run_python):
    """POLICYSERVE_TEST_ZOO names a folder that keeps the checkpoints between runs."""
    folder = Path(os.environ.get("POLICYSERVE_TEST_ZOO") or tmp_path_factory.mktemp("zoo"))
    folder.mkdir(exist_ok=True)
    return Zoo(folder, run_python)


@pytest.fixture(scope="session")
def loaded(zoo):
    return functools.cache(lambda name, **options: policyserve.load(zoo / name, **options))


@pytest.fixture
def copy_of(zoo, tmp_path):
    return lambda name: shutil.copytree(zoo / name, tmp_path / name)
