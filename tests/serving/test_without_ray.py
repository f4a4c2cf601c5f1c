"""What is particular to `--no-ray`. Tests that take `any_server` show what it shares with Ray."""

import ssl
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from gymnasium.spaces import Box

import policyserve
from api.toy_policies import echo
from policyserve.serving.arguments import JobsArgs, PolicyArgs
from policyserve.serving.launcher.config import build_config, policy_application
from policyserve.serving.launcher.modes import free_port
from policyserve.serving.launcher.on_uvicorn import launch
from policyserve.serving.pinning import PinnedPolicy
from serving.servers import application, wait_until

ACT, BODY = "/v1/policies/a/act", {"observation": [0, 0, 0.1, 0.5]}
PENDULUM = Path(__file__).parents[1] / "bundles/format-1/sac"


@pytest.fixture
def config():
    return build_config(dict.fromkeys("ab", PolicyArgs(source="demo")), port=free_port())


def caller(server, **options):
    return httpx.Client(base_url=server.url, trust_env=False, **options)


def test_it_asks_for_keys_and_keeps_the_size_limit(config, monkeypatch):
    monkeypatch.setenv("POLICYSERVE_API_KEYS", "first, second")
    with launch(config) as server, caller(server) as http:
        assert http.get("/readyz").status_code == 200
        assert {http.post(ACT, json=BODY).status_code, http.get("/metrics").status_code} == {401}
        http.headers["Authorization"] = "Bearer second"
        assert http.post(ACT, json=BODY).json()["action"] == 1
        assert http.post(ACT, content=bytes(2**23 + 1)).status_code == 413


def test_it_takes_tls_and_a_root_path_from_the_config(config, tmp_path):
    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    config["http_options"] |= {"ssl_keyfile": key, "ssl_certfile": certificate, "root_path": "/rl"}
    with pytest.raises(policyserve.InputError, match="cannot use the TLS key"), launch(config):
        pass
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    with launch(config) as server, caller(server, verify=trust) as http:
        assert server.url.startswith("https://")
        assert http.post(ACT, json=BODY).json()["action"] == 1
        assert http.get("/v1/policies").is_success


def test_it_says_what_in_a_config_needs_ray(config, caplog):
    config["applications"] += build_config({}, jobs=JobsArgs(storage="out"))["applications"][1:]
    application(config, "a")["deployments"][0]["num_replicas"] = 3
    with launch(config) as server:
        assert "a has one replica" in caplog.text
        assert "_jobs is left out" in caplog.text
        application(config, "a")["runtime_env"] = {"working_dir": "."}
        with pytest.raises(policyserve.InputError, match="runtime_env needs Ray"):
            server.update(config)


def test_a_split_among_different_spaces_is_refused(config, monkeypatch):
    functions = [echo(Box(-1, 1, (size,))) for size in (2, 3)]
    monkeypatch.setattr(PinnedPolicy, "load", lambda *_: functions.pop())
    with launch(config) as server:
        settings = {"name": "Gateway", "user_config": {"aliases": {"live": {"a": 1, "b": 1}}}}
        application(config, "_gateway")["deployments"] = [settings]
        with pytest.raises(policyserve.InputError, match="differ"):
            server.update(config)


def test_removed_replaced_and_refused_networks_are_freed(config, tmp_path, monkeypatch):
    alive, load = weakref.WeakSet(), PinnedPolicy.load

    def noting(*arguments):
        alive.add((function := load(*arguments)).network)
        return function

    def only(count):
        server.watch()
        return len(alive) == count

    monkeypatch.setattr(PinnedPolicy, "load", noting)
    for name in "ab":
        application(config, name)["args"]["log"] = str(tmp_path)
    with launch(config) as server, ExitStack() as idle:
        for name in "ab":  # each way in leaves its connection open
            path = f"/v1/policies/{name}"
            for url, body in ((f"{path}/act", BODY), (f"{path}/act?x", BODY), (f"{path}/act", {})):
                idle.enter_context(caller(server)).post(url, json=body)
            assert idle.enter_context(caller(server)).get(path).is_success
            client = idle.enter_context(policyserve.Client(server.url))
            client.policy(name, stream=True).act(BODY["observation"])
        config["applications"].remove(application(config, "a"))
        application(config, "b")["args"]["deadline_s"] = 4
        server.update(config)
        wait_until(lambda: only(1), 10)

        other = PolicyArgs(source=str(PENDULUM), log=str(tmp_path))
        config["applications"].append(policy_application("c", other))
        split = {"name": "Gateway", "user_config": {"aliases": {"live": {"b": 1, "c": 1}}}}
        application(config, "_gateway")["deployments"] = [split]
        with pytest.raises(policyserve.InputError, match="spaces"):
            server.update(config)
        wait_until(lambda: only(1), 10)


def test_a_full_policy_answers_503_and_a_removed_one_finishes_its_requests(config, monkeypatch):
    application(config, "a")["deployments"][0] |= {
        "max_ongoing_requests": 1,
        "max_queued_requests": 1,
    }
    held, function = threading.Event(), echo(Box(-1, 1, (4,)))
    function.network.device = "slow"  # so that its passes run in a thread
    monkeypatch.setattr(PinnedPolicy, "load", lambda *_: function)
    with launch(config) as server, caller(server) as http, ThreadPoolExecutor(6) as pool:
        run = function.network.run
        function.network.run = lambda *arguments: held.wait(60) and run(*arguments)
        calls = [pool.submit(http.post, ACT, json=BODY) for _ in range(6)]
        refused = wait_until(lambda: [call.result() for call in calls if call.done()])[0]
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        wait_until(lambda: sum(call.done() for call in calls) >= 3)
        config["applications"].remove(application(config, "a"))
        server.update(config)
        held.set()
        assert 200 in {call.result().status_code for call in calls}
        assert http.post(ACT, json=BODY).status_code == 404
