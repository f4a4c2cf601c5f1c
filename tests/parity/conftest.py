import functools
import os
import shutil
from pathlib import Path

import pytest

import policyserve


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, run_python):
    """A folder of freshly trained checkpoints. POLICYSERVE_TEST_ZOO keeps it between runs."""
    folder = Path(os.environ.get("POLICYSERVE_TEST_ZOO") or tmp_path_factory.mktemp("zoo"))
    folder.mkdir(exist_ok=True)
    if not any(folder.iterdir()):
        done = run_python("-m", "parity.zoo", folder)
        assert done.returncode == 0, done.stdout[-300:] + done.stderr[-3000:]
    return folder


@pytest.fixture(scope="session")
def loaded(zoo):
    return functools.cache(lambda name, **options: policyserve.load(zoo / name, **options))


@pytest.fixture
def copy_of(zoo, tmp_path):
    return lambda name: shutil.copytree(zoo / name, tmp_path / name)
