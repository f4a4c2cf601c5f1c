"""The slim image on a host of its own, as `docker run --read-only` would start it."""

import signal

import httpx
import pytest
from harness.traffic import Players

import policyserve
from cluster.checks import StoredLog
from cluster.containers import Container, Image, Sandbox, empty_folder
from cluster.deployment import LOG
from serving.servers import wait_until

KEY = "test-key"


@pytest.fixture
def start(network, folder, request):
    def run(env, *more):
        image, host = Image("slim"), network.add_host(request.node.name[-30:].replace("_", "-"))
        mounts = {"/tmp": (empty_folder(folder / host.name), False)}
        sandbox = Sandbox(image, host, network.hosts_file, image.config["User"], env, mounts=mounts)
        command, log = image.config["Entrypoint"] + image.config["Cmd"], folder / f"{host.name}.log"
        container = Container(sandbox, [*command, *more], log)
        request.addfinalizer(lambda: container.signal(signal.SIGKILL))
        return container, f"http://{host.address}:8000", log

    return run


def test_slim_does_not_serve_without_a_key(start):
    container, _, log = start({})
    wait_until(lambda: container.exit_code is not None, 60, "the refusal")
    assert container.exit_code and "POLICYSERVE_API_KEYS" in log.read_text()


def test_slim_serves_and_stores_its_log_at_a_stop(start, s3, monkeypatch):
    container, url, log = start(s3.environment | {"POLICYSERVE_API_KEYS": KEY}, "--log", LOG)

    def answers():
        assert container.exit_code is None, log.read_text()
        try:
            return httpx.get(f"{url}/v1/policies", trust_env=False).status_code == 401
        except httpx.TransportError:
            return False

    wait_until(answers, 120, "the server")
    monkeypatch.setenv("POLICYSERVE_API_KEY", KEY)
    demo = policyserve.load("demo")
    players, stored = Players(url, {demo.version: demo}), StoredLog(s3.filesystem)
    with players.playing(["cartpole"] * 3):
        wait_until(lambda: len(players.tally.seconds) > 200, 120, "answers")
        first = players.tally.log_rows[:]
        wait_until(lambda: not stored.lacks(first), 120, "the first rows")
        wait_until(lambda: len(stored.lacks(players.tally.log_rows)) > 10, 60, "rows that wait")
    container.signal(signal.SIGTERM)
    wait_until(lambda: container.exit_code is not None, 30, "the stop")
    assert container.exit_code == 0, log.read_text()
    assert players.tally.wrong == players.tally.failures == []
    assert stored.lacks(players.tally.log_rows) == set()
