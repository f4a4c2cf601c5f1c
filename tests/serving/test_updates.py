"""Changes to a running server's config, while callers go on."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import policyserve
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import policy_application
from serving.servers import application, wait_until

pytestmark = pytest.mark.cluster

OBSERVATION = [0.1, 0.2, 0.0, -0.1]


def load(args):
    return policyserve.load(args.source, assume_default_connectors=True, runtime="torch")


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
    server, untrained, tmp_path
):
    new, other = untrained(1), untrained(2)
    old_version, new_version = policyserve.load("demo").version, load(new).version
    with server.serving(rolled=PolicyArgs(source="demo")):
        config = server.config
        with calls_that_must_not_fail(server, "rolled") as versions:
            wait_until(lambda: old_version in versions)
            application(config, "rolled")["args"] = new.model_dump(exclude_defaults=True)
            server.apply(config)
            wait_until(lambda: len(server.replicas("rolled")) == 1)
            assert versions[-1] == new_version
            listed = {p["id"]: p for p in server.http.get("/v1/policies").json()["policies"]}
            assert listed["rolled"]["version"] == new_version

            broken = Path(shutil.copytree(new.source, tmp_path / "broken"))
            next(broken.glob("module_state.*")).write_bytes(b"")
            application(config, "rolled")["args"]["source"] = str(broken)
            assert "module_state" in server.apply(config, expect_refusal=True)
            # With a runtime_env the launcher leaves the loading to Serve, as KubeRay does.
            application(config, "rolled")["runtime_env"] = {"env_vars": {"ANY": "1"}}
            assert "module_state" in server.apply(config, expect_refusal=True)
            assert server.http.get("/readyz").is_success
        ok = {"policy": "rolled", "outcome": "ok"}
        wait_until(lambda: server.metric("policyserve_requests_total", **ok) == len(versions))

        shutil.copytree(other.source, new.source, dirs_exist_ok=True)
        [replica] = server.replicas("rolled")
        replica.kill()
        with policyserve.Client(server.url, retries=60) as client:
            assert client.policy("rolled").act(OBSERVATION).version == new_version


def test_an_alias_moves_in_place_and_live_episodes_finish_where_they_began(server, untrained):
    sources = {name: untrained(seed, use_lstm=True) for seed, name in enumerate(("blue", "green"))}
    blue, green = (load(args) for args in sources.values())

    def point_at(name):
        config = server.config
        aliases = {"aliases": {"production": name}}
        application(config, "_gateway")["deployments"] = [
            {"name": "Gateway", "user_config": aliases}
        ]
        server.apply(config)

    gateways = server.replicas("_gateway")
    with server.serving(**sources), policyserve.Client(server.url) as client:
        point_at("blue")
        first = client.policy("production").act(OBSERVATION, state=None)
        assert first.version == blue.version
        point_at("green")
        for state, holder in ((first.state, "blue"), (None, "green")):
            body = {"observation": OBSERVATION, "state": state}
            answer = server.http.post("/v1/policies/production/act", json=body)
            assert answer.status_code == 307
            assert answer.headers["location"].endswith(f"/{holder}/act")
        assert client.policy("production").act(OBSERVATION, state=None).version == green.version
        with pytest.raises(policyserve.StateVersionError):
            client.policy("green").act(OBSERVATION, state=first.state)
    assert server.http.get("/v1/policies").json()["aliases"] == {}
    assert server.replicas("_gateway") == gateways


def test_a_mistake_in_a_saved_config_changes_nothing(server):
    good, bad, replicas = server.config, server.config, server.replicas("cartpole")
    application(bad, "cartpole")["deployments"][0]["replicas"] = 1
    assert "Did you mean 'num_replicas'" in server.apply(bad, expect_refusal=True)
    server.apply(good)
    assert set(server.replicas("cartpole")) == set(replicas)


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


def test_an_update_that_can_never_finish_gives_way_to_the_next_save(server):
    good, stuck = server.config, server.config
    nowhere = {"label_selector": {"pool": "nowhere"}}
    application(stuck, "cartpole")["deployments"][0]["ray_actor_options"] = nowhere
    with calls_that_must_not_fail(server, "cartpole"):
        start = len(server.output)
        server.save(stuck)
        server.wait_for("The config has changed.", start=start)
        assert "changed again" in server.apply(good)


def test_a_full_replica_answers_503_with_retry_after_and_recovers(server):
    tiny = policy_application("tiny", PolicyArgs(source="demo"))
    tiny["deployments"][0] |= {"max_ongoing_requests": 1, "max_queued_requests": 1}

    def ask():
        return server.http.post("/v1/policies/tiny/act", json={"observation": OBSERVATION})

    with server.serving(tiny=tiny), ThreadPoolExecutor(2) as pool:
        with policyserve.Client(server.url) as client:
            client.policy("tiny", stream=True).act(OBSERVATION)  # its stream holds the one slot
            both = [pool.submit(ask), pool.submit(ask)]
            refused = wait_until(lambda: [call.result() for call in both if call.done()])[0]
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert sorted(call.result().status_code for call in both) == [200, 503]
        assert ask().status_code == 200
