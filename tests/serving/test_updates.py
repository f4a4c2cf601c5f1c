"""Changes to a running server's config, while callers go on."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

import policyserve
from policyserve.cli.main import main
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher import on_ray as ray_launcher
from policyserve.serving.launcher.config import build_config, dump_config, policy_application
from policyserve.serving.launcher.following import SupersededError
from policyserve.serving.launcher.modes import free_port
from policyserve.serving.pinning import CACHE_VARIABLE
from policyserve.serving.promotion import routing
from policyserve.wire.assignment import assign
from serving.servers import application, wait_until

OBSERVATION = [0.1, 0.2, 0.0, -0.1]
NEW, OTHER = "1" * 16, "2" * 16


def on_ray(test):
    return pytest.mark.cluster(pytest.mark.slow(test))


@contextmanager
def calls_that_must_not_fail(server, name, callers=2):
    """Gives the versions that answered. Nothing is retried."""
    stop, versions = threading.Event(), []

    def call():
        with policyserve.Client(server.url, retries=0) as client:
            policy = client.policy(name)
            while not stop.wait(0.02):
                versions.append(policy.act(OBSERVATION).version)

    with ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(call) for _ in range(callers)]
        try:
            yield versions
        finally:
            stop.set()
        for caller in running:
            caller.result()


def test_a_lone_replica_rolls_survives_a_broken_update_and_keeps_its_weights(
    any_server, relabelled
):
    server, new, broken = any_server, relabelled(NEW), relabelled(OTHER)
    Path(broken.source, "default_policy.act.onnx").write_bytes(b"")
    with server.serving(rolled=PolicyArgs(source="demo")):
        config = server.config
        with calls_that_must_not_fail(server, "rolled") as versions:
            wait_until(lambda: policyserve.load("demo").version in versions)
            application(config, "rolled")["args"]["source"] = new.source
            server.apply(config)
            wait_until(lambda: len(server.replicas("rolled")) <= 1 and versions[-1] == NEW)
            listed = {p["id"]: p for p in server.http.get("/v1/policies").json()["policies"]}
            assert listed["rolled"]["version"] == NEW

            application(config, "rolled")["args"]["source"] = broken.source
            assert "act.onnx" in server.apply(config, expect_refusal=True)
            assert server.http.get("/readyz").is_success
        ok = {"policy": "rolled", "outcome": "ok"}
        wait_until(lambda: server.metric("policyserve_requests_total", **ok) == len(versions))

        shutil.copytree(relabelled(OTHER).source, new.source, dirs_exist_ok=True)
        for replica in server.replicas("rolled"):
            replica.kill()
        with policyserve.Client(server.url, retries=60) as client:
            assert client.policy("rolled").act(OBSERVATION).version == NEW


def test_promotions_and_rollbacks_take_effect_in_place_and_lose_no_request(any_server, relabelled):
    server, gateways = any_server, any_server.replicas("_gateway")

    def run(command, split):
        waiting = ["--config", str(server.path), "--wait", server.url]
        assert main([*command.split(), *waiting]) == 0
        for episode in map(str, range(20)):
            answer = server.http.post("/v1/policies/live/act", json={"episode_id": episode})
            assert answer.status_code == 307
            assert answer.headers["location"].endswith(f"/{assign(episode, split)}/act")

    with server.serving(canary=relabelled(NEW)):
        run("promote live cartpole", {"cartpole": 1})
        with calls_that_must_not_fail(server, "live") as versions:
            run("promote live canary --share 30", {"cartpole": 7, "canary": 3})
            run("promote live canary", {"canary": 1})
            run("rollback live", {"cartpole": 7, "canary": 3})
            run("rollback live", {"cartpole": 1})
        assert set(versions) == {policyserve.load("demo").version, NEW}
    wait_until(lambda: server.http.get("/v1/policies").json()["aliases"] == {})
    assert server.replicas("_gateway") == gateways


def test_waiting_for_a_server_that_follows_another_file_fails(lone_server, tmp_path, capsys):
    copy = shutil.copy(lone_server.path, tmp_path)
    waiting = ["--config", copy, "--wait", lone_server.url, "--timeout", "1"]
    assert main(["promote", "live", "cartpole", *waiting]) == 1
    printed = capsys.readouterr().err
    assert "still sends live to nothing" in printed
    assert "KubeRay" not in printed


def test_waiting_says_once_what_holds_a_manifest_up(lone_server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(routing, "_QUIET_S", 0)
    monkeypatch.setattr(routing, "_ADVISE_AFTER_S", 0)
    config = lone_server.config
    config["applications"].append(policy_application("next", PolicyArgs(source="demo")))
    (file := tmp_path / "serve.yaml").write_text(dump_config(config))
    (tmp_path / "kustomization.yaml").touch()
    waiting = ["--config", str(file), "--wait", lone_server.url, "--timeout", "1"]
    assert main(["promote", "live", "next", *waiting]) == 1
    apply, state, advice, _error = capsys.readouterr().err.splitlines()
    assert f"kubectl apply -k {tmp_path}" in apply
    assert state == "Waiting: the server still sends live to nothing, and it has no policy next."
    assert f"policyserve promote live next --share 100 --config {file} --dashboard" in advice


@pytest.mark.slow
def test_live_episodes_of_a_checkpoint_finish_where_they_began(lone_server, untrained):
    server = lone_server
    sources = {name: untrained(seed, use_lstm=True) for seed, name in enumerate(("blue", "green"))}

    def promote(name):
        waiting = ["--config", str(server.path), "--wait", server.url]
        assert main(["promote", "production", name, *waiting]) == 0

    with server.serving(**sources), policyserve.Client(server.url) as client:
        promote("blue")
        policy = client.policy("production")
        first = policy.act(OBSERVATION, state=None)
        promote("green")
        assert policy.act(OBSERVATION, state=first.state).version == first.version
        assert policy.act(OBSERVATION, state=None).version != first.version
        with pytest.raises(policyserve.StateVersionError):
            client.policy("green").act(OBSERVATION, state=first.state)


def test_a_mistake_in_a_saved_config_changes_nothing(any_server):
    server = any_server
    good, bad, replicas = server.config, server.config, server.replicas("cartpole")
    application(bad, "cartpole")["deployments"][0]["replicas"] = 1
    assert "Did you mean 'num_replicas'" in server.apply(bad, expect_refusal=True)
    start, text = len(server.output), server.path.read_text()
    server.path.write_text(text.replace("source: demo", "source: 2026-13-01"))
    assert "put it in quotes" in server.wait_for("Not updated", start=start)
    server.path.write_text(text)
    server.wait_for("Did you mean", start=start)
    server.apply(good)
    assert set(server.replicas("cartpole")) == set(replicas)


@on_ray
def test_an_update_that_fails_in_serve_is_undone_whole(server):
    good, bad, replicas = server.config, server.config, server.replicas("cartpole")
    # It drops one policy, adds one that works, and adds one that only Serve finds to be broken.
    broken = policy_application("broken", PolicyArgs(source="absent"))
    bad["applications"].remove(application(bad, "cartpole"))
    bad["applications"] += [
        policy_application("added", PolicyArgs(source="demo")),
        broken | {"runtime_env": {"env_vars": {"ANY": "1"}}},
    ]
    try:
        with calls_that_must_not_fail(server, "cartpole"):
            assert "absent does not exist" in server.apply(bad, expect_refusal=True)
        assert set(server.replicas("cartpole")) == set(replicas)
        assert not server.replicas("added")
    finally:
        server.apply(good)


@on_ray
def test_an_update_that_can_never_finish_gives_way_to_the_next_save(server):
    good, stuck = server.config, server.config
    nowhere = {"label_selector": {"pool": "nowhere"}}
    application(stuck, "cartpole")["deployments"][0]["ray_actor_options"] = nowhere
    with calls_that_must_not_fail(server, "cartpole"):
        start = len(server.output)
        server.save(stuck)
        server.wait_for("The config has changed.", start=start)
        server.apply(good)
        assert "changed again" in server.output[start:]


def test_a_save_while_the_old_policy_drains_does_not_bring_it_back(tmp_path, monkeypatch):
    def release(name):
        return build_config({name: PolicyArgs(source="demo")}, port=free_port())

    def deploy(config, superseded):
        deployed.append([app["name"] for app in config["applications"][1:]])
        if len(deployed[-1]) == 1:
            raise SupersededError

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(ray_launcher, "_shortage", lambda config: None)
    server, deployed = ray_launcher.RayServer(first := release("v0")), []
    server._running, server._deploy = first, deploy
    for name in ("v1", "v2"):
        server.update(release(name))
    assert deployed == [["v1", "v0"], ["v1"], ["v2", "v1"], ["v2"]]


@on_ray
def test_a_full_replica_answers_503_with_retry_after_and_recovers(server):
    tiny = policy_application("tiny", PolicyArgs(source="demo"))
    tiny["deployments"][0] |= {"max_ongoing_requests": 1, "max_queued_requests": 1}

    def ask(route):
        body = {"observations": [OBSERVATION] * 4000}
        answer = server.http.post(f"/v1/policies/tiny/{route}", json=body)
        return answer.status_code, answer.headers.get("retry-after")

    def is_refused(route):
        outcomes = set(pool.map(ask, [route] * 32))
        assert outcomes <= {(200, None), (503, "1")}
        return (503, "1") in outcomes

    with server.serving(tiny=tiny), ThreadPoolExecutor(32) as pool:
        for route in ("act_batch", "act_batch/"):  # in the fast lane, and through Serve
            wait_until(partial(is_refused, route))
            assert ask(route) == (200, None)
