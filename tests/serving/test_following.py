"""Following a config file, with no server behind it."""

import logging
import random
import sys
from pathlib import Path

import pytest

from policyserve.serving.launcher.following import (
    ConfigFollower,
    PartlyUpdatedError,
    SupersededError,
)

ONE = (Path(__file__).parents[2] / "serve_config.yaml").read_text()
SECOND = """
  - name: second
    route_prefix: /v1/policies/second
    import_path: policyserve.serving:policy
    args: { source: demo }
    deployments:
      - name: Policy
        num_replicas: 12
"""
TWO = ONE + SECOND
SCALED = TWO.replace("num_replicas: 1\n", "num_replicas: 3\n")


class Rig(logging.Handler):
    def __init__(self, path):
        super().__init__()
        self.path, self.now, self.applied, self.printed, self.error = path, 0, [], "", None
        path.write_text(TWO)
        self.follower = ConfigFollower(str(path), {"port": 9000}, clock=lambda: self.now)

    def emit(self, record):
        self.printed += record.getMessage() + "\n"

    def apply(self, config):
        if self.error:
            raise self.error
        self.applied.append(config)

    def wait(self, seconds):
        for step in (0, seconds, 0):
            self.now += step
            self.follower.poll(self.apply)

    def save(self, text, seconds=1):
        self.printed = ""
        self.path.write_bytes(text if isinstance(text, bytes) else text.encode())
        self.wait(seconds)


@pytest.fixture
def rig(tmp_path, monkeypatch, caplog):
    rig, logger = Rig(tmp_path / "config.yaml"), logging.getLogger("policyserve")
    monkeypatch.setattr(logger, "handlers", [rig])
    caplog.set_level(logging.INFO, logger.name)
    return rig


def test_an_edit_is_applied_once_with_the_flags_and_a_comment_is_no_edit(rig):
    rig.save(TWO + "# a note\n")
    assert (rig.applied, rig.printed) == ([], "")
    rig.save(SCALED)
    rig.wait(60)
    [config] = rig.applied
    assert config["applications"][1]["deployments"][0]["num_replicas"] == 3
    assert config["http_options"]["port"] == 9000


def test_no_first_part_of_a_save_is_applied_while_its_writer_pauses(rig):
    for end in range(SCALED.index("num_replicas: 3"), len(SCALED), 3):
        rig.save(SCALED[:end], seconds=9)
    assert rig.applied == []
    rig.save(SCALED)
    assert len(rig.applied) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who is writing a file")
def test_a_file_that_is_still_open_for_writing_waits_however_long(rig):
    with rig.path.open("w") as file:
        print(ONE, file=file, flush=True)
        rig.wait(3600)
        assert rig.applied == []
        assert "has finished writing it" in rig.printed
    rig.wait(1)
    assert len(rig.applied) == 1


@pytest.mark.parametrize(("ending", "seconds"), [("", 10), ("...\n", 1)])
def test_a_policy_is_removed_after_a_rest_or_at_once_with_an_end_marker(rig, ending, seconds):
    rig.save(ONE + ending, seconds)
    assert [app["name"] for app in rig.applied[0]["applications"]] == ["_gateway", "cartpole"]


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("timeout_s: 600", "timeout_s: 60", "http_options"),
        ("port: 8000", "port: 8001", "http_options"),  # although the flag overrides it
        ("applications:", "grpc_options: {port: 9001}\napplications:", "grpc_options"),
        ("applications:", "proxy_location: Disabled\napplications:", "proxy_location"),
    ],
)
def test_what_needs_a_restart_says_so_and_holds_up_nothing_else(rig, old, new, key):
    rig.save(TWO.replace(old, new))
    assert f"Not updated; what was serving goes on. {key}: a change needs a restart" in rig.printed
    assert rig.applied == []
    rig.save(SCALED.replace(old, new))
    assert "needs a restart" in rig.printed
    assert "Not updated" not in rig.printed
    assert rig.applied[0] | {"applications": 0} == rig.follower.config | {"applications": 0}


@pytest.mark.parametrize("error", [ValueError("no"), SystemExit(3), RecursionError()])
def test_a_failed_update_is_reported_once(rig, error):
    rig.error = error
    rig.save(SCALED)
    rig.wait(60)
    assert rig.printed.count("Not updated") == 1


@pytest.mark.parametrize("error", [PartlyUpdatedError("no"), SupersededError()])
def test_an_unfinished_update_is_not_called_undone_and_the_old_text_undoes_it(rig, error):
    rig.error = error
    rig.save(SCALED)
    assert "Not updated" not in rig.printed
    rig.error = None
    rig.save(TWO)
    assert rig.applied == [rig.follower.config]


def test_a_policy_that_leaves_an_alias_is_no_sign_of_a_half_written_file(rig):
    rig.save(TWO.replace("{ cartpole: 100 }", "{ second: 100 }"))
    assert len(rig.applied) == 1


def test_a_missing_file_is_reported_and_followed_when_it_is_back(rig):
    rig.path.unlink()
    rig.wait(1)
    assert rig.printed.count("Cannot read") == 1
    rig.save(SCALED)
    assert len(rig.applied) == 1


def test_a_date_that_does_not_exist_is_named(rig):
    rig.save(TWO.replace("source: demo #", "source: 2026-13-01 #"))
    assert "line 24" in rig.printed
    assert "put it in quotes" in rig.printed


def test_damaged_saves_leave_the_follower_working(rig):
    rng = random.Random(0)
    scraps = [
        b"\xff",
        b"\0",
        b"*a ",
        b"&a ",
        b"!!int ",
        b"[",
        b": ",
        b"\n",
        b".nan",
        b"<<: ",
        b"? ",
    ]
    for _ in range(100):
        text = TWO.encode()
        for _ in range(3):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(scraps) + text[at + rng.randrange(9) :]
        rig.save(text + b"...\n")
    rig.save(SCALED + "...\n")
    assert rig.applied[-1]["applications"][1]["deployments"][0]["num_replicas"] == 3
