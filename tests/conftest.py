import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

TESTS = Path(__file__).parent
pytest_plugins = ["checkpoints.recorded_fixtures", "jobs.job_fixtures", "parity.zoo_fixtures"]


def pytest_addoption(parser):
    parser.addoption(
        "--check-jobs", action="store_true", help="check every job against RLlib, as a user's is"
    )
    parser.addoption(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="what tests/gpu compares with the CPU",
    )


@pytest.fixture(scope="session", autouse=True)
def unchecked_jobs(request):
    """A check starts an interpreter with RLlib, so a test asks for it by `checked_jobs`."""
    from policyserve.jobs import loaded

    real = loaded._why_unchecked
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--check-jobs"):
            patch.setattr(loaded, "_why_unchecked", lambda it: real(it) or "The test did not ask.")
        yield real


@pytest.fixture
def checked_jobs(unchecked_jobs, monkeypatch):
    monkeypatch.setattr("policyserve.jobs.loaded._why_unchecked", unchecked_jobs)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each policy of the zoo is trained once, so the files that use it stay together too."""
    of_zoo = {item.path for item in items if "zoo" in item.fixturenames}
    for item in items:
        group = "zoo" if item.path in of_zoo else item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log text that is not UTF-8, and xdist cannot send that between processes."""
    report = yield
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return report


@pytest.fixture(scope="session", autouse=True)
def own_ray_folder():
    """A bare `ray.init` joins any cluster that is noted there, even another test process's."""
    parent = os.environ.get("RAY_TMPDIR", "/tmp")  # short, since sockets go in it
    with (
        tempfile.TemporaryDirectory(prefix="", dir=parent, ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A run in the background ignores SIGINT, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def kept_registrations():
    """Test modules register models as they are imported, and a Ray that ends takes those along."""
    from policyserve.envs.tune_private import Registry

    registered = Registry.of_this_process()
    yield
    registered.restore()


@pytest.fixture(scope="session")
def example_checkpoint():
    """A real RLlib checkpoint, of the PPO that the demo's bundle was exported from."""
    return TESTS.parent / "examples" / "cartpole"


@pytest.fixture(scope="session")
def run_python():
    """Runs a fresh interpreter, which finds the tests' own modules unless told otherwise."""

    def run(*arguments, pythonpath=TESTS, timeout=600, **options):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(pythonpath)},
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            **options,
        )

    return run


@pytest.fixture(autouse=True)
def own_log_handlers(monkeypatch):
    """The command line's handler would outlive the test whose stream it writes to."""
    logger = logging.getLogger("policyserve")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
