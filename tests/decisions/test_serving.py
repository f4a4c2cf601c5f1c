"""A real server's log: every protocol, the rewards route, and the client's episodes."""

import asyncio
import json
import shutil
import signal
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from policyserve import AsyncClient, Client, InputError, load, log_compare, log_show
from policyserve.cli.main import main
from policyserve.decisions.rescue import RESCUE_VARIABLE
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config
from policyserve.wire.assignment import assign
from policyserve.wire.packing import MSGPACK, pack
from serving.servers import Server, application, wait_until

STILL = [0.0, 0.0, 0.0, 0.0]
WEIGHTS = {"a": 1, "b": 1}
LSTM = str(Path(__file__).parents[1] / "bundles" / "format-1" / "lstm")


@pytest.fixture(scope="module")
def logging_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logging")
    logged = {"log": str(folder / "log"), "log_flush_s": 0.05}
    policies = {name: PolicyArgs(source="demo", **logged) for name in WEIGHTS}
    policies |= {name: PolicyArgs(source=LSTM, **logged) for name in ("m1", "m2")}
    policies["full"] = PolicyArgs(source="demo", log_queue_bytes=1, **logged)
    config = build_config(policies | {"unlogged": PolicyArgs(source="demo")})
    aliases = {"live": WEIGHTS, "uneven": {"b": 1, "a": 3}, "twins": {"m1": 1, "m2": 1}}
    application(config, "_gateway")["deployments"] = [
        {"name": "Gateway", "user_config": {"aliases": aliases}}
    ]
    with Server(config, folder, on_ray=False) as server:
        yield server


def stored(server, episode, done=lambda shown: True):
    def look():
        try:
            return done(shown := log_show(server.folder / "log", episode)) and shown
        except InputError:
            return None

    return wait_until(look)


def whole(server, episode):
    return stored(server, episode, lambda shown: shown["left_out"] is None)


def test_every_protocol_is_logged_with_its_request_id(logging_server):
    http, act = logging_server.http, {"observation": STILL, "episode_id": "all"}
    tensor = {"name": "observation", "datatype": "FP32", "shape": [1, 4], "data": STILL}
    batch = {"observations": [STILL] * 2, "episode_ids": [None, "all"], "steps": [None, 1]}
    infer = {"inputs": [tensor], "parameters": {"episode_id": "all", "step": 2}}
    answers = [
        http.post("/v1/policies/live/act", json=act | {"step": 0}, follow_redirects=True),
        http.post(f"/v1/policies/{assign('all', WEIGHTS)}/act_batch", json=batch),
        http.post("/v2/models/live/infer", json=infer),
    ]
    with Client(logging_server.url) as client:
        client.policy("live", stream=True).act(**act, step=3)
        client.policy("live").act_batch([STILL] * 2, episode_ids=["x", "all"], steps=[0, 4])
    steps = stored(logging_server, "all", lambda shown: len(shown["steps"]) == 5)["steps"]
    assert [s["request_id"] for s in steps[:3]] == [a.headers["x-request-id"] for a in answers]
    assert all(step["request_id"] for step in steps)
    expected = assign("all", WEIGHTS), load("demo").version, load("demo").act(STILL).action
    assert {(s["policy"], s["version"], s["action"]) for s in steps} == {expected}


def test_the_log_says_which_alias_chose_a_policy_and_with_what_chance(logging_server):
    http, first = logging_server.http, {"observation": STILL, "step": 0}
    tensor = {"name": "observation", "datatype": "FP32", "shape": [1, 4], "data": STILL}
    for step in (0, 1):
        named = {"episode_id": "redirected", "step": step}
        http.post("/v1/policies/uneven/act", json=first | named, follow_redirects=True)
        rows = {"observations": [STILL], "episode_ids": ["rows"], "steps": [step]}
        http.post("/v1/policies/uneven/act_batch", json=rows, follow_redirects=True)
        infer = {"inputs": [tensor], "parameters": named | {"episode_id": "inferred"}}
        http.post("/v2/models/uneven/infer", json=infer)
        http.post("/v1/policies/a/act", json=first | named | {"episode_id": "direct"})
        with Client(logging_server.url) as client:
            for name, stream in (("client", False), ("streamed", True)):
                client.policy("uneven", stream=stream).act(STILL, episode_id=name, step=step)
            client.policy("uneven").act_batch([STILL], episode_ids=["batched"], steps=[step])
    for name in ("redirected", "rows", "inferred", "client", "streamed", "batched", "direct"):
        steps = stored(logging_server, name, lambda shown: len(shown["steps"]) == 2)["steps"]
        chosen = "uneven", {"a": 0.75, "b": 0.25}[steps[0]["policy"]], "uneven:a=0.75,b=0.25"
        assert [(s["alias"], s["probability"], s["split"]) for s in steps] == [
            (None, None, None) if name == "direct" else chosen,
            (None, None, None),
        ]


@pytest.mark.parametrize("split", ["live", "live:a=2", "live:a=0.5,a=0.5", "l\n:a=1", 1, ["a"], {}])
def test_a_split_that_no_alias_gave_is_refused(logging_server, split):
    body = {"observation": STILL, "split": split}
    answer = logging_server.http.post("/v1/policies/a/act", json=body)
    assert (answer.status_code, answer.json()["detail"][:15]) == (422, "split: expected")


def test_rewards_may_come_first_twice_and_to_another_policy(logging_server):
    http, key = logging_server.http, {"episode_id": "early"}
    last = key | {"step": 1, "reward": 2, "truncated": True, "observation": [1, 2, 3, 4]}
    first = key | {"step": 0, "reward": 0.5}
    for policy, body in (("b", last), ("live", {"rewards": [first, last]})):
        answer = http.post(f"/v1/policies/{policy}/rewards", json=body, follow_redirects=True)
        assert answer.status_code == 202
    assert answer.json() == {"accepted": 2, "dropped": 0}
    for step in (1, 0):
        http.post("/v1/policies/a/act", json=key | {"step": step, "observation": STILL})
    shown = whole(logging_server, "early")
    assert (shown["return"], shown["steps"][1]["final_observation"]) == (2.5, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("change", "named"),
    [({"reward": bad}, "reward") for bad in (np.nan, -np.inf, "1", True, None, [1])]
    + [
        ({"reward": 1e300}, "reward: expected a finite number within ±3.4e+38"),
        ({"episode_id": "x" * 257}, "episode_id"),
        ({"step": None}, "step"),
        ({"terminated": "yes"}, "terminated"),
        ({"terminated": True}, "observation"),
        ({"truncated": True, "observation": [1]}, "observation"),
        ({"done": True}, "'done'"),
    ],
    ids=str,
)
def test_a_bad_reward_is_refused_by_name(logging_server, change, named):
    body = {"episode_id": "bad", "step": 0, "reward": 1} | change
    for content, kind in ((json.dumps(body), "application/json"), (pack(body), MSGPACK)):
        answer = logging_server.http.post(
            "/v1/policies/a/rewards", content=content, headers={"content-type": kind}
        )
        assert (answer.status_code, answer.json()["code"]) == (422, "invalid_input")
        assert named in answer.json()["detail"]


def test_drops_are_counted_and_no_action_waits(logging_server):
    with Client(logging_server.url) as client:
        episode = client.policy("full").episode()
        for _ in range(3):
            episode.act(STILL)
        episode.reward(1)
    for kind, count in (("decisions", 3), ("rewards", 1)):
        dropped = logging_server.metric("policyserve_log_dropped_total", policy="full", kind=kind)
        assert dropped == count


def test_an_episode_keeps_its_state_and_its_policy(logging_server):
    """Two IDs serve one version here, so a state token cannot tell them apart."""
    local = load(LSTM)
    local.observation_space.seed(0)
    observations = [local.observation_space.sample() for _ in range(4)]
    with Client(logging_server.url) as client:
        episodes = [client.policy("twins").episode(f"twin-{n}", explore=True) for n in range(6)]
        for episode in episodes:
            state = None
            for t, observation in enumerate(observations):
                key = {"episode_id": episode.id, "step": t}
                expected = local.act(observation, state=state, prev_reward=t, explore=True, **key)
                assert np.all(episode.act(observation).action == expected.action)
                episode.reward(np.float32(t + 1), np.bool_(t == 3), False, observation)
                state = expected.state
            assert (episode.done, episode.state) == (True, state)
            assert whole(logging_server, episode.id)["return"] == 10
        with pytest.raises(InputError, match="is over"):
            episode.act(observation)
    assert {episode.policy_id for episode in episodes} == {"m1", "m2"}


def test_async_episodes_run_side_by_side(logging_server):
    async def play(policy):
        episode = policy.episode()
        while not episode.done:
            await episode.act(STILL)
            await episode.reward(2, truncated=episode.step == 3, observation=STILL)
        return episode

    async def play_all():
        async with AsyncClient(logging_server.url) as client:
            policy = await client.policy("live")
            return await asyncio.gather(*(play(policy) for _ in range(5)))

    for episode in asyncio.run(play_all()):
        shown = whole(logging_server, episode.id)
        assert (shown["return"], shown["steps"][0]["policy"]) == (6, assign(episode.id, WEIGHTS))


def test_a_fallbacks_reward_comes_later_with_its_action(logging_server):
    with Client(logging_server.url) as client:
        episode = client.policy("a", deadline=0.5, fallback=1).episode("late")
        logging_server.process.send_signal(signal.SIGSTOP)
        try:
            assert episode.act(STILL).version == "fallback"
            episode.reward(100)
        finally:
            logging_server.process.send_signal(signal.SIGCONT)
        episode._policy._deadline = None
        episode.act(STILL)
        episode.reward(1, True, False, STILL)
    shown = stored(logging_server, "late", lambda shown: shown["steps"][-1]["terminated"])
    assert shown["return"] == 101
    assert [step["applied_action"] for step in shown["steps"]] == [1, None]
    assert shown["steps"][1]["prev_action"] == 1


def test_without_a_log_rewards_are_refused_and_episodes_go_on(logging_server, caplog):
    body = {"episode_id": "e", "step": 0, "reward": 1}
    answer = logging_server.http.post("/v1/policies/unlogged/rewards", json=body)
    assert answer.status_code == 404
    assert "--log" in answer.json()["detail"]
    with Client(logging_server.url) as client:
        policy = client.policy("unlogged")
        for episode in (policy.episode(), policy.episode()):
            episode.act(STILL)
            episode.reward(1, True, False, STILL)
            assert episode.done
    assert caplog.text.count("keeps no decision log") == 1
    assert not (logging_server.folder / "log/decisions/unlogged").exists()


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["serve", "demo", "--no-ray", "--log", str(tmp_path / "file")]) == 2
    assert "error: log: Cannot write" in capsys.readouterr().err


def test_a_rescue_folder_that_cannot_be_written_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv(RESCUE_VARIABLE, str(tmp_path / "not mounted"))
    assert main(["serve", "demo", "--no-ray", "--log", str(tmp_path)]) == 2
    assert f"error: {RESCUE_VARIABLE}: cannot write" in capsys.readouterr().err


@pytest.mark.slow
def test_a_store_that_never_answers_does_not_hold_up_a_stop(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        uri = f"s3://key:secret@bucket/log?endpoint_override={endpoint}"
        config = build_config({"a": PolicyArgs(source="demo", log=uri, log_flush_s=0.1)})
        environment = {RESCUE_VARIABLE: str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"}
        with Server(config, tmp_path, environment, on_ray=False) as server:
            server.http.post("/v1/policies/a/act", json={"observation": STILL})
            assert server.stop(signal.SIGTERM) == 1
    assert len(pd.read_parquet(*tmp_path.glob("policyserve-log-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.cluster)])
def test_a_stop_during_an_outage_rescues_every_policy_and_says_so(tmp_path, on_ray):
    names = [f"p{number}" for number in range(1 if on_ray else 40)]

    def config(log):
        made = build_config({name: PolicyArgs(source="demo", log=str(log)) for name in names})
        if on_ray:  # the launcher then leaves the check to the builder, as on a cluster
            application(made, "p0")["runtime_env"] = {"env_vars": {"ANY": "1"}}
        return made

    (tmp_path / "file").touch()
    environment = {RESCUE_VARIABLE: str(tmp_path)}
    with Server(config(tmp_path / "log"), tmp_path, environment, on_ray=on_ray) as server:
        shutil.rmtree(tmp_path / "log")
        (tmp_path / "log").touch()
        assert "log: Cannot write" in server.apply(
            config(tmp_path / "file/log"), expect_refusal=True
        )
        for name in names:
            server.http.post(f"/v1/policies/{name}/act", json={"observation": STILL})
        assert server.stop(signal.SIGTERM) == 1
        folders = list(tmp_path.glob("policyserve-log-*"))
        assert all(str(folder) in server.output for folder in folders)
    assert sorted(p for it in folders for p in pd.read_parquet(it).policy) == sorted(names)


@pytest.mark.slow
@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.cluster)])
def test_a_clean_stop_loses_nothing(tmp_path, on_ray):
    """Nothing is due to be stored before the replicas stop: first at an update, then for good."""

    def config(**more):
        args = PolicyArgs(source="demo", log=str(tmp_path / "log"), log_flush_s=3600, **more)
        made = build_config({"a": args})
        application(made, "a")["deployments"][0]["num_replicas"] = 1 + on_ray
        return made

    def play(count):
        for _ in range(count):
            with Client(server.url) as client:
                episode = client.policy("a").episode()
                while not episode.done:
                    episode.act(STILL)
                    episode.reward(1, episode.step == 5, False, STILL)

    draining = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1"}
    with Server(config(), tmp_path, draining, on_ray=on_ray) as server:
        play(6)
        server.apply(config(deadline_s=6))
        play(4)
        assert server.stop(signal.SIGTERM) == 0
    assert len(pd.read_parquet(tmp_path / "log/decisions")) == 50
    [result] = log_compare(tmp_path / "log", "a")["results"]
    assert (result["episodes"], result["mean_return"]) == (10, 5)
