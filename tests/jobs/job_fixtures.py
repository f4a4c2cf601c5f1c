import pytest

from policyserve.cli.main import main


@pytest.fixture
def fault(tmp_path):
    """Gives the config of a Faulty env, and the file that keeps the fault on and counts it."""

    def configure(kind, at=13, **more):
        switch = tmp_path / "switch"
        switch.touch()
        return {"fault": kind, "at": at, "switch": str(switch), **more}, switch

    return configure


@pytest.fixture
def quick_scheduler(monkeypatch):
    monkeypatch.setattr("policyserve.jobs.queue.scheduler._CHECK_PERIOD_S", 0.05)
    monkeypatch.setattr("policyserve.jobs.queue.scheduler._SCAN_PERIOD_S", 0.2)


@pytest.fixture
def command(capfd):
    def call(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as refusal:
            code = refusal.code
        return code, *capfd.readouterr()

    return call
