import os
import shutil
from pathlib import Path

import pytest

from cluster.network import STORAGE, Network
from s3_server import running_s3

FIGURES = pytest.StashKey[list]()


@pytest.fixture(scope="session")
def folder():
    """It is kept until the next run, with each pod's logs and volumes."""
    path = Path(os.environ["POLICYSERVE_TEST_IMAGES"], "last-run")
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    return path


@pytest.fixture(scope="session")
def network(folder):
    return Network(folder)


@pytest.fixture(scope="session")
def s3(network, folder):
    (folder / "s3").mkdir()
    with running_s3(folder / "s3", STORAGE) as server:
        yield server


@pytest.fixture(scope="session")
def report(pytestconfig, folder):
    """Takes a line of figures, which is printed after the tests and kept in report.txt."""

    def add(line):
        pytestconfig.stash.setdefault(FIGURES, []).append(line)
        with (folder / "report.txt").open("a") as file:
            print(line, file=file)

    return add


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(FIGURES, []):
        terminalreporter.write_line(line)
