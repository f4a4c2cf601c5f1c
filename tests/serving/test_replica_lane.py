"""What Ray Serve promises still holds for the requests that go around it, in the fast lane."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import policyserve
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import policy_application
from serving.servers import application, wait_until

pytestmark = pytest.mark.cluster

GOOD = {"observation": [0, 0, 0.1, 0]}


def takes_the_lane(server, name, **options):
    """A replica's lane numbers its requests, so their IDs begin alike. Others' are random."""
    route = f"/v1/policies/{name}/act"
    answers = [server.http.post(route, json=GOOD, **options).raise_for_status() for _ in range(8)]
    return len({answer.headers["x-request-id"][:24] for answer in answers}) <= 2


@contextmanager
def load(server, name, callers, rows, pause_s):
    """No call may fail, and none is retried."""
    stop = threading.Event()

    def call():
        with policyserve.Client(server.url, retries=0) as client:
            policy = client.policy(name)
            while not stop.wait(pause_s):
                policy.act_batch(np.zeros((rows, 4), np.float32))

    with ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(call) for _ in range(callers)]
        try:
            yield
        finally:
            stop.set()
        for caller in running:
            caller.result()


def test_the_lane_is_on_and_answers_as_serve_does(server):
    assert takes_the_lane(server, "cartpole")
    past_the_lane = {"x-request-timeout-seconds": "60"}
    assert not takes_the_lane(server, "cartpole", headers=past_the_lane)
    bodies = [GOOD, {"observation": [0]}, {"obs": 1}, GOOD | {"seed": [0] * 80_000}]
    statuses = []
    for body in bodies:
        answers = [
            server.http.post("/v1/policies/cartpole/act", json=body, headers=headers)
            for headers in ({"x-request-id": "a"}, {"x-request-id": "a", **past_the_lane})
        ]
        assert len({(it.status_code, it.headers["content-type"], it.text) for it in answers}) == 1
        statuses.append(answers[0].status_code)
    assert statuses == [200, 422, 422, 413]


def test_infer_is_answered_alike_straight_through_serve_and_through_the_gateway(server):
    version = server.http.get("/v1/policies/cartpole").json()["version"]
    ways = [
        (f"/v2/models/cartpole{by}/infer", headers)
        for by in ("", f"/versions/{version}")
        for headers in ({}, {"x-request-timeout-seconds": "60"})
    ]
    tensor = {"name": "observation", "datatype": "FP32", "shape": [1, 4]}
    statuses = []
    for data in ([0, 0, 0.1, 0], [0]):
        body = {"inputs": [tensor | {"data": data}]}
        answers = [
            server.http.post(path, json=body, headers={"x-request-id": "a"} | headers)
            for path, headers in ways
        ]
        assert len({(it.status_code, it.headers["content-type"], it.text) for it in answers}) == 1
        statuses.append(answers[0].status_code)
    assert statuses == [200, 422]

    def lanes_of(path):
        return {server.http.post(path, json=GOOD).headers["x-request-id"][:24] for _ in range(8)}

    replicas, gateway = lanes_of("/v1/policies/cartpole/act"), lanes_of(ways[2][0])
    assert (lanes_of(ways[0][0]), len(gateway - replicas)) == (replicas, 1)
    assert server.http.get(ways[0][0]).status_code == 405


@pytest.mark.slow
def test_its_load_scales_a_policy_up_down_and_from_zero_and_no_request_is_lost(server):
    policy = policy_application("elastic", PolicyArgs(source="demo"))
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 0.2}
    scaling |= {"metrics_interval_s": 0.5, "look_back_period_s": 2}
    scaling |= {"upscale_delay_s": 2, "downscale_delay_s": 3}
    policy["deployments"] = [{"name": "Policy", "autoscaling_config": scaling}]

    def wait_for_replicas(count):
        def reached():
            running = server.metric("policyserve_policy_replicas", policy="elastic")
            return running == len(server.replicas("elastic")) == count

        wait_until(reached, 180, f"{count} replicas")

    with server.serving(elastic=policy):
        with load(server, "elastic", 1, rows=1, pause_s=0.1):
            assert takes_the_lane(server, "elastic")
            with load(server, "elastic", 6, rows=4096, pause_s=0):
                wait_for_replicas(2)
            wait_for_replicas(1)
        config = server.config
        application(config, "elastic")["deployments"][0]["autoscaling_config"]["min_replicas"] = 0
        server.apply(config)
        wait_for_replicas(0)
        assert server.http.post("/v1/policies/elastic/act", json=GOOD, timeout=180).is_success
        wait_until(lambda: takes_the_lane(server, "elastic"))


@pytest.mark.slow
def test_keys_hold_in_it_and_a_setting_that_needs_serve_closes_it(server):
    keyed = policy_application("keyed", PolicyArgs(source="demo"))
    keyed["runtime_env"] = {"env_vars": {"POLICYSERVE_API_KEYS": "sesame"}}
    logged = policy_application("logged", PolicyArgs(source="demo"))
    logged["deployments"][0]["logging_config"] = {"enable_access_log": True, "encoding": "JSON"}
    with server.serving(keyed=keyed, logged=logged):
        assert takes_the_lane(server, "keyed", headers={"authorization": "Bearer sesame"})
        for headers in ({}, {"authorization": "Bearer other"}):
            answer = server.http.post("/v1/policies/keyed/act", json=GOOD, headers=headers)
            assert answer.status_code == 401
        assert not takes_the_lane(server, "logged")
        assert server.wait_for("access log is on").count("access log is on") == 1
