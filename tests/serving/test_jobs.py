"""Jobs on real Serve: workers scale from zero, and a job outlives any of its processes."""

import re
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import policyserve
from jobs.test_secrets import ENV, SECRET, assert_clean
from jobs.toy_jobs import data_of, returns
from policyserve.serving.arguments import JobsArgs, PolicyArgs
from policyserve.serving.launcher.config import build_config
from serving.servers import ON_RAY, application, wait_until

pytestmark = ON_RAY

SLOW = "jobs.toy_envs:Slow"
RULE = "jobs.toy_rules:lean"
SCENARIOS = {"short": {"max_episode_steps": 90}}


@pytest.fixture(scope="module")
def server(server, tmp_path_factory):
    jobs = JobsArgs(
        storage=str(tmp_path_factory.mktemp("jobs")),
        envs={"slow": SLOW},
        baselines={"rule": RULE},
        scenarios=SCENARIOS | {"live": {"token": SECRET}},
        max_workers=2,
    )
    config = build_config({"demo": PolicyArgs(source="demo")}, jobs=jobs)
    with server.serving(demo=application(config, "demo"), _jobs=application(config, "_jobs")):
        yield server


def processes(server, deployment):
    found = []
    for process in server.replicas("_jobs"):
        try:
            found += [process] * (deployment in " ".join(process.cmdline()))
        except psutil.Error:
            continue
    return found


def metric(server, name):
    return float(
        re.search(rf"^policyserve_{name}\S* (\S+)", server.http.get("/metrics").text, re.M)[1]
    )


@contextmanager
def steady_queries(server):
    """Yields the status of each, as they come."""
    statuses, stop = [], threading.Event()

    def ask():
        while not stop.wait(0.05):
            try:
                answer = server.http.post("/v1/policies/demo/act", json={"observation": [0] * 4})
                statuses.append(answer.status_code)
            except Exception as error:
                statuses.append(repr(error))

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        thread.join()


def test_workers_go_from_zero_up_and_back_while_queries_succeed(server):
    jobs = policyserve.Client(server.url).jobs
    assert processes(server, "RolloutDriver")
    assert not processes(server, "RolloutWorker")
    with steady_queries(server) as statuses:
        endless = jobs.submit("demo", episodes=100_000, env="slow")
        short = jobs.submit(["demo", "rule"], episodes=4, scenarios=["short"], baseline="rule")
        wait_until(lambda: len(processes(server, "RolloutWorker")) == 2, 180, "two workers")
        assert metric(server, "job_backlog_shards") > 256
        assert jobs.cancel(endless)["status"] == "cancelled"
        done = jobs.wait(short, timeout=120)
        wait_until(lambda: not processes(server, "RolloutWorker"), 120, "no workers")
    assert set(statuses) == {200}
    sources = {"demo": "demo", "rule": RULE}
    local = policyserve.evaluate(sources, episodes=4, scenarios=SCENARIOS, baseline="rule")
    assert (done["results"], done["verdicts"]) == (local["results"], local["verdicts"])
    assert metric(server, "job_backlog_shards") == 0
    assert metric(server, "job_steps_total") >= done["results"][0]["steps"]
    assert metric(server, "job_bytes_total") > 0


def test_workers_get_secrets_that_storage_and_the_routes_never_show(server):
    args = PolicyArgs(source="demo", env=ENV, env_config={"length": 2, "password": SECRET})
    with server.serving(closed=args):
        jobs = policyserve.Client(server.url).jobs
        wait_until(lambda: server.http.get("/v1/policies/closed").is_success, 60, "it")
        done = jobs.wait(jobs.submit("closed", episodes=1, scenarios=["live"]), timeout=240)
        shown = [server.http.get(f"/v1/{it}").text for it in ("policies", "policies/closed")]
    assert returns(done) == [2]
    assert_clean(done["uri"], done, shown)


def test_a_job_outlives_its_worker_and_its_driver(server, tmp_path):
    jobs, settings = (
        policyserve.Client(server.url, retries=60).jobs,
        {"episodes": 400, "explore": True},
    )
    job = jobs.submit("demo", env="slow", record="columns", **settings)

    def stored():
        return len(list(Path(job["uri"]).glob("episodes/*")))

    for deployment in ("RolloutWorker", "RolloutDriver"):
        before = stored()
        wait_until(lambda before=before: stored() > before, 180, "a shard")
        for process in processes(server, deployment):
            process.kill()
    assert stored() < 8
    jobs.wait(job, timeout=240)
    policyserve.rollout("demo", env="jobs.toy_envs:Walk", out=tmp_path, **settings)
    assert data_of(job["uri"]) == data_of(tmp_path)
