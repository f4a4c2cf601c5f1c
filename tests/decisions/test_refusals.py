"""A request that gets no action is logged, and its episode counts against the policy."""

import asyncio
import json
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from websockets.sync.client import connect

from api.hosted import host, hosting
from api.toy_policies import linear
from decisions.toy_logs import Replica, command, replicas
from policyserve import Client, InputError, log_compact, log_compare, log_replay, log_show
from policyserve.api.calls import Head, ask
from policyserve.policy.policy import Policy
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config
from policyserve.wire.assignment import assign
from policyserve.wire.packing import MSGPACK, pack
from serving.servers import Server, application, wait_until

simulation = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "loadtests/verdicts.py"))

STILL, OUTSIDE = [0.0, 0.0, 0.0, 0.0], [9.0, 0.0, 0.0, 0.0]
SPLIT = "live:new=0.5,old=0.5"


def refusals(log, *columns):
    rows = pd.read_parquet(log / "refusals").sort_values("time", kind="stable")[list(columns)]
    return rows.astype(object).where(rows.notna(), None).values.tolist()


@contextmanager
def logging_policy(log, function=None, *, lane=True, slots=9, **args):
    policy = host("new", function or linear(), log=str(log), **args)
    with hosting({"new": policy}, lane=lane, slots=slots) as (url, _):
        yield policy, f"{url}/v1/policies/new"
    asyncio.run(policy.close())


@pytest.mark.parametrize("lane", [True, False])
def test_only_sound_names_of_steps_are_logged(tmp_path, lane):
    named = {"episode_id": "one", "step": 0}
    rows = {"episode_ids": ["a", None, "b", 7, "c"], "steps": np.array([0, 0, 3, 0, -1])}
    with logging_policy(tmp_path, lane=lane) as (_, url):
        for route, body in (
            ("act", named | {"agent_id": 4, "split": SPLIT}),
            ("act", named | {"observation": STILL, "split": "wrong"}),
            ("act", {"episode_id": "no step"}),
            ("act_batch", rows | {"split": SPLIT}),
            ("act_batch", {"episode_ids": "text", "steps": [0]}),
            ("act_batch", {"episode_ids": ["a"], "steps": 0}),
            ("rewards", named),
        ):
            headers = {"content-type": MSGPACK}
            assert httpx.post(f"{url}/{route}", content=pack(body), headers=headers).is_client_error
    assert refusals(tmp_path, "episode_id", "step", "agent_id", "probability") == [
        ["one", 0, "4", 0.5],
        ["one", 0, None, None],
        ["a", 0, None, 0.5],
        ["b", 3, None, None],
    ]


@pytest.mark.parametrize("lane", [True, False])
def test_a_network_that_fails_and_a_full_queue_are_logged(tmp_path, lane):
    body = {"observation": STILL, "episode_id": "e", "step": 0}
    with logging_policy(tmp_path, lane=lane) as (policy, url):
        policy.function.network.weights = None
        answers = [httpx.post(f"{url}/act", json=body).json()]
        policy.batcher.most_waiting = 0
        answers.append(httpx.post(f"{url}/act", json=body).json())
    assert answers[0]["code"] != answers[1]["code"] == "unavailable"
    told = [[it["code"], it["request_id"]] for it in answers]
    assert refusals(tmp_path, "refusal", "request_id") == told


def test_a_request_that_its_caller_gives_up_on_is_logged_as_decided(tmp_path):
    async def give_up():
        body = json.dumps({"observation": STILL, "episode_id": "e", "step": 0}).encode()
        request = asyncio.create_task(ask(policy.lane, [(Head("new", "act", ""), b"id", body)]))
        await asyncio.sleep(0)
        request.cancel()
        await asyncio.wait([request])
        await policy.close()

    policy = host("new", linear(), log=str(tmp_path))
    asyncio.run(give_up())
    [file] = tmp_path.rglob("*.parquet")
    assert pq.read_table(file, columns=["episode_id", "action"]).to_pylist() == [
        {"episode_id": "e", "action": 0}
    ]


def test_a_request_that_finds_no_slot_is_logged(tmp_path):
    begun, held, function = threading.Event(), threading.Event(), linear()
    function.network.device, run = "slow", function.network.run  # so its passes run in a thread
    body = {"observation": STILL, "step": 0}
    with (
        logging_policy(tmp_path, function, lane=False, slots=1) as (_, url),
        connect(f"{url}/stream".replace("http", "ws", 1)) as stream,
        ThreadPoolExecutor(1) as pool,
    ):
        function.network.run = lambda *given: begun.set() or (held.wait(60) and run(*given))
        act = lambda: httpx.post(f"{url}/act", json=body, timeout=60).is_success  # noqa: E731
        slow = pool.submit(wait_until, act)  # the stream's handshake has the slot at first
        assert begun.wait(60)
        posted = httpx.post(f"{url}/act?split={SPLIT}", json=body | {"episode_id": "posted"})
        stream.send(json.dumps(body | {"episode_id": "streamed"}))
        assert posted.status_code == json.loads(stream.recv())["status"] == 503
        held.set()
        slow.result()
    assert refusals(tmp_path, "episode_id", "refusal", "split") == [
        ["posted", "unavailable", SPLIT],
        ["streamed", "unavailable", None],
    ]


def test_a_flood_of_refusals_leaves_room_for_decisions(tmp_path):
    (tmp_path / "log").touch()  # so that nothing leaves the queue
    with closing(Replica(tmp_path / "log", "a", linear(), queue_bytes=200_000)) as replica:
        while not replica.log.dropped["refusals"]:
            replica.refuse(np.random.bytes(128).hex(), 0)
        assert replica.log.queued_bytes <= 110_000  # a few rows take more as Parquet
        replica.play("e", [1] * 10)
        assert replica.log.dropped == {"decisions": 0, "refusals": 1, "rewards": 0}
        (tmp_path / "log").unlink()


def test_a_refusal_is_charged_unless_the_same_policy_then_answers(tmp_path, capsys):
    for name in ("at once", "retried", "passed on"):  # each in a file of its own
        with replicas(tmp_path, new=linear(1)) as (new,):
            new.refuse(name, 0, SPLIT)
    with replicas(tmp_path, old=linear(), new=linear(1)) as (old, new):
        new.play("retried", [5], split=SPLIT)
        new.refuse("retried", 0)
        old.play("passed on", [1])
        old.play("strayed", [3, 4])
        new.refuse("strayed", 1)
    expected = log_compare(tmp_path, "old")
    assert [(it["mean_return"], it["left_out"]["refused"]) for it in expected["results"]] == [
        (7, 0),
        (5, 2),
    ]
    assert log_compact(tmp_path)["removed"] == 4
    assert log_compare(tmp_path, "old") == expected
    assert log_replay(tmp_path, Policy(linear(1)), policy="new")["decisions"] == 1
    [step] = log_show(tmp_path, "retried")["steps"]
    assert (step["tries"], step["refusal"], step["split"]) == (3, "action_failed", SPLIT)
    text, _ = command(capsys, "show", tmp_path, "--episode", "at once")
    assert "refused (action_failed)" in text
    assert "as an episode with a step that the policy refused" in text


def test_a_policy_that_refused_everything_is_said_to(tmp_path):
    with replicas(tmp_path, old=linear(), new=linear(1)) as (old, new):
        old.play("played", [1])
        new.refuse("refused", 0)
    with pytest.raises(InputError, match="new refused every request"):
        log_compare(tmp_path, "new")


@pytest.mark.parametrize("version", [1, 2])
def test_a_worse_canary_does_not_pass_by_refusing_its_hard_episodes(version):
    world = simulation.World((0.5, 0.5), gain=-0.5, refuses_below=70)

    def unlogged(world, episodes, version):
        answered = {name: column[~episodes["refused"]] for name, column in episodes.items()}
        return simulation.in_memory(world, answered, version)

    assert simulation.share_wrong(world, 20, version, looks=2) == 0
    stored, direct = (
        compare(world, world.play(0), version)["confidence_interval"]
        for compare in (simulation.by_files, simulation.in_memory)
    )
    assert stored == pytest.approx(direct)
    if version == 1:  # with splits, a shortfall of this size is often seen as well
        assert simulation.share_wrong(world, 5, version, unlogged, looks=1) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.cluster)])
def test_a_strict_canary_does_not_pass_on_a_real_server(tmp_path, on_ray):
    """The two act alike. A third of the episodes are hard, and the canary refuses those."""
    log, weights = tmp_path / "log", {"old": 1, "new": 1}
    old = PolicyArgs(source="demo", log=str(log))
    config = build_config({"old": old, "new": old.model_copy(update={"guards": {"strict": True}})})
    application(config, "_gateway")["deployments"] = [
        {"name": "Gateway", "user_config": {"aliases": {"live": weights}}}
    ]
    application(config, "new")["deployments"][0] |= {
        "max_ongoing_requests": 1,
        "max_queued_requests": 1,
    }
    draining = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1"}
    with Server(config, tmp_path, draining, on_ray=on_ray) as server, Client(server.url) as client:
        http, live = server.http, client.policy("live")
        for number in range(300):
            episode, is_hard = live.episode(f"e{number}"), number % 3 == 0
            with suppress(InputError):
                episode.act(OUTSIDE if is_hard else STILL)
                episode.reward(0 if is_hard else 100, True, False, STILL)

        names = (name for name in map(str, range(99)) if assign(name, weights) == "new")
        keys = [{"episode_id": next(names), "step": 0} for _ in range(4)]
        body = keys[0] | {"observation": OUTSIDE}
        http.post("/v1/policies/live/act", json=body, follow_redirects=True)
        tensor = {"name": "observation", "datatype": "FP32", "shape": [1, 4], "data": OUTSIDE}
        http.post("/v2/models/live/infer", json={"inputs": [tensor], "parameters": keys[1]})
        with pytest.raises(InputError), Client(server.url) as streaming:
            streaming.policy("live", stream=True).act(OUTSIDE, **keys[2])
        with pytest.raises(InputError):
            live.act_batch([OUTSIDE], episode_ids=[keys[3]["episode_id"]], steps=[0])

        shed = []

        def overload(_):
            name = np.random.bytes(8).hex()
            body = {"observations": [STILL] * 4000, "steps": [0] * 4000}
            body["episode_ids"] = [name] + [None] * 3999
            # The last slash keeps it out of the fast lane.
            if http.post("/v1/policies/new/act_batch/", json=body).status_code == 503:
                shed.append([name, "unavailable", None])

        with ThreadPoolExecutor(16) as pool:
            wait_until(lambda: list(pool.map(overload, range(16))) and shed)
        assert server.stop(signal.SIGTERM) == 0

    hard = [f"e{number}" for number in range(0, 300, 3) if assign(f"e{number}", weights) == "new"]
    hard += [key["episode_id"] for key in keys]
    expected = [[name, "observation_outside_space", SPLIT] for name in hard] + shed
    assert sorted(refusals(log, "episode_id", "refusal", "split")) == sorted(expected)
    found = log_compare(log, "old")
    assert [it["left_out"]["refused"] for it in found["results"]] == [0, len(expected)]
    [verdict] = found["verdicts"]
    assert verdict["difference"] > 20
    assert verdict["verdict"] == "inconclusive"
