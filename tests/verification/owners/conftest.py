import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from verification.owners.projects import PROJECT


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Only the tests of one case share a checkpoint, so the cases can spread over processes."""
    for item in items:
        if "trained" in item.fixturenames and "case" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["case"]))


@pytest.fixture(scope="session")
def python_of():
    """The interpreter that has this release of Ray. `here` is the one that runs the tests."""

    def find(release):
        if release == "here":
            return Path(sys.executable)
        folder = os.environ.get("POLICYSERVE_TEST_ENVIRONMENTS")
        if not (folder and Path(folder, f"ray-{release}", ".built").exists()):
            pytest.skip(f"needs Ray {release}, which `make test-environments` builds")
        return Path(folder, f"ray-{release}", "bin", "python").absolute()

    return find


@pytest.fixture(scope="session")
def trained(tmp_path_factory, python_of):
    """What train.py reports of a case. POLICYSERVE_TEST_TRAINED keeps them between runs."""
    root = Path(os.environ.get("POLICYSERVE_TEST_TRAINED") or tmp_path_factory.mktemp("trained"))

    @functools.cache
    def train(release, case):
        report, python = root / release / f"{case}.json", python_of(release)
        if not report.is_file():
            command = [python, "-B", PROJECT / "train.py", root / release, case]
            env = os.environ | {"HOME": str(root)}  # for ray_results
            done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
            assert report.is_file(), done.stderr[-3000:]
        return json.loads(report.read_text())

    return train
