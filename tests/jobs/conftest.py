import pytest


@pytest.fixture
def fault(tmp_path):
    """Gives the config of a Faulty env, and the file that keeps the fault on and counts it."""

    def configure(kind, at=13, **more):
        switch = tmp_path / "switch"
        switch.touch()
        return {"fault": kind, "at": at, "switch": str(switch), **more}, switch

    return configure
