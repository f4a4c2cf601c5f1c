"""`/v1/jobs` and the client."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from pathlib import Path

import httpx
import pytest

import policyserve
from jobs.thread_server import jobs_server, served_demo
from jobs.toy_jobs import data_of
from policyserve.jobs.queue.worker import JobWorker
from serving.servers import wait_until

ENVS = {"walk": "jobs.toy_envs:Walk", "slow": "jobs.toy_envs:Slow", "swing": "Pendulum-v1"}
ENVS |= {"shop": "jobs.toy_rules:Shop", "duel": "jobs.toy_rules:Duel"}
CATALOG = {
    "baselines": {"rule": "jobs.toy_rules:Alternate"},
    "scenarios": {"usual": {}, "dear": {"prices": {"press": -1, "fee": 0}}},
}
STORED_JOBS = Path(__file__).parent / "stored_server_jobs_v1"


@pytest.fixture(scope="module")
def served():
    demo = served_demo()
    stale = demo.model_copy(update={"version": "0" * 16})
    return {"a": demo, "b": demo, "stale": stale, "loading": None}


@pytest.fixture
def start(tmp_path, served):
    @contextmanager
    def server():
        with (
            jobs_server(tmp_path / "jobs", ENVS, served, **CATALOG) as url,
            httpx.Client(base_url=url, trust_env=False) as http,
        ):
            yield policyserve.Client(url, retries=0).jobs, http

    return server


def test_a_job_gives_what_the_command_gives(start, tmp_path):
    settings = {"episodes": 20, "seed": 4, "explore": True}
    local = policyserve.rollout({"a": "demo"}, env=ENVS["walk"], out=tmp_path / "local", **settings)
    with start() as (jobs, http):
        job = jobs.wait(jobs.submit("a", env="walk", record="columns", **settings))
        assert job["results"] == local["results"]
        assert job["progress"] == {"episodes_done": 20, "episodes": 20}
        assert data_of(job["uri"]) == data_of(tmp_path / "local")
        assert not {"verdicts", "cross_play", "worst_scenarios"} & {*job}
        assert "<h2>Ranking" in jobs.report(job)
        assert jobs.cancel(job) == job == jobs.get(job["id"])
        assert (
            http.get(f"/v1/jobs/{job['id']}/report").headers["content-type"].startswith("text/html")
        )


def test_a_job_that_rllib_cannot_check_costs_no_check_task(start, monkeypatch):
    monkeypatch.setattr(JobWorker, "check", lambda *_: 1 / 0)
    with start() as (jobs, _):
        (result,) = jobs.wait(jobs.submit("a", episodes=1), timeout=60)["results"]
    assert "It is a bundle" in result["checked_reason"]


def test_a_gate_gives_what_the_command_gives(start):
    options = {"episodes": 9, "info": ["cost"], "baseline": "rule", "max_regression": 1}
    options["limits"] = ["cost<=20", "pressed:mean>=0.1"]
    sources = {"a": "demo", "rule": CATALOG["baselines"]["rule"], "random": "random"}
    scenarios = CATALOG["scenarios"]
    local = policyserve.evaluate(sources, env=ENVS["shop"], scenarios=scenarios, **options)
    with start() as (jobs, _):
        for given in (list(scenarios), scenarios):
            job = jobs.wait(jobs.submit(list(sources), env="shop", scenarios=given, **options))
            assert job["progress"] == {"episodes_done": 54, "episodes": 54}
            for field in ("results", "comparisons", "verdicts", "worst_scenarios"):
                assert job[field] == local[field]
        assert jobs.list(brief=True)[0]["verdicts"] == local["verdicts"]
        assert "<h2>Behaviour" in jobs.report(job)


def test_opponents_and_cross_play(start):
    with start() as (jobs, _):
        fixed = jobs.wait(jobs.submit("rule", episodes=2, env="duel", opponents={"right": "a"}))
        crossed = jobs.wait(jobs.submit(["rule", "a"], episodes=2, env="duel", cross_play=True))
    assert crossed["cross_play"][0]["mean_returns"][0][1] == fixed["results"][0]["mean_return"]
    assert crossed["progress"] == {"episodes_done": 8, "episodes": 8}


def test_a_key_names_one_job_even_across_a_restart(start):
    body, key = {"policies": ["a", "b"], "episodes": 2, "max_steps": 5}, {"Idempotency-Key": "k"}
    with start() as (_, http), ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: http.post("/v1/jobs", json=body, headers=key), range(4)))
    with start() as (jobs, http):
        answers.append(http.post("/v1/jobs", json=body | {"seed": 0}, headers=key))
        (job,) = jobs.list()
        assert {(a.status_code, a.json()["id"]) for a in answers} == {(202, job["id"])}
        assert len(jobs.wait(job)["comparisons"]) == 1
        assert http.post("/v1/jobs", json=body | {"seed": 1}, headers=key).status_code == 422
        assert http.post("/v1/jobs", json=body).json()["id"] != job["id"]


def test_jobs_queue_and_can_be_cancelled(start):
    with start() as (jobs, _):
        long, skipped = (jobs.submit("a", episodes=2000, env="slow") for _ in range(2))
        short = jobs.submit("a", episodes=2, env="walk")
        wait_until(lambda: jobs.get(long)["status"] == "running")
        assert [job["status"] for job in jobs.list()] == ["queued", "queued", "running"]
        assert [job["id"] for job in jobs.list(limit=1, offset=1)] == [skipped["id"]]
        with pytest.raises(policyserve.UnavailableError, match="still queued"):
            jobs.wait(short, timeout=0.1)
        with pytest.raises(policyserve.NotFoundError, match="no report"):
            jobs.report(long)
        assert [jobs.cancel(job)["status"] for job in (skipped, long)] == ["cancelled"] * 2
        jobs.wait(short, timeout=30)
        with pytest.raises(policyserve.JobError, match="cancelled"):
            jobs.wait(long)
        assert jobs.get(skipped)["progress"]["episodes_done"] == 0


def test_a_new_driver_carries_on(start, tmp_path):
    with start() as (jobs, _):
        job = jobs.submit("a", episodes=40, env="slow", record="columns")
        wait_until(lambda: jobs.get(job)["progress"]["episodes_done"])
    assert not list(tmp_path.glob("jobs/*/summary.json"))
    (damaged := tmp_path / "jobs" / ("0" * 24)).mkdir()
    (damaged / "request.json").write_text("{")
    with start() as (jobs, _):
        jobs.wait(job, timeout=60)
    policyserve.rollout({"a": "demo"}, env=ENVS["walk"], episodes=40, out=tmp_path / "local")
    assert data_of(job["uri"]) == data_of(tmp_path / "local")


@pytest.mark.parametrize(
    ("policy", "env", "code", "detail"),
    [("a", "swing", "bad_env", "observation space"), ("stale", None, "job_failed", "now holds")],
)
def test_a_job_that_cannot_run_fails_with_its_cause(start, policy, env, code, detail):
    with start() as (jobs, _):
        job = jobs.submit(policy, episodes=2, env=env)
        with pytest.raises(policyserve.JobError, match=detail):
            jobs.wait(job)
        assert jobs.get(job)["error"]["code"] == code


def test_bad_requests_are_refused_and_leave_nothing(start, tmp_path):
    refusals = [
        ({"env": "os:getcwd"}, 422, "operator configured"),
        ({"env": "CartPole-v1"}, 422, "'walk'"),
        ({"env_config": {}}, 422, "env_config"),
        ({"out": "/anywhere"}, 422, "out"),
        ({"episodes": 0}, 422, "episodes"),
        ({"episodes": "3"}, 422, "episodes"),
        ({"seed": -1}, 422, "seed"),
        ({"limits": ["cost"]}, 422, "MEASURE<=NUMBER"),
        ({"record": "csv"}, 422, "record"),
        ({"record": "columns", "policies": ["a", "b"]}, 422, "one policy"),
        ({"policies": []}, 422, "policies"),
        ({"policies": ["a", "a"]}, 422, "once"),
        ({"policies": ["nobody"]}, 404, "'a', 'b'"),
        ({"policies": ["jobs.toy_rules:idle"]}, 404, "'random', 'rule'"),
        ({"opponents": {"left": "jobs.toy_rules:idle"}}, 404, "opponents"),
        ({"policies": ["rule"]}, 422, "baselines name none"),
        ({"scenarios": ["cheap"]}, 422, "'dear', 'usual'"),
        ({"scenarios": {"mine": {"a": [{"file": "prices.csv"}]}}}, 422, "may hold text"),
        ({"scenarios": {"mine": {"a": [0] * 2000}}}, 422, "1000 values"),
        ({"scenarios": {"": {}}}, 422, "printable"),
        ({"info": ["cost:median"]}, 422, "sum|mean"),
        ({"baseline": "b"}, 422, "['a']"),
        ({"max_regression": 1}, 422, "baseline"),
        ({"policies": list(map(str, range(17))), "cross_play": True}, 422, "256 results"),
        ({"cross_play": True}, 422, "two sources"),
        ({"policies": ["loading"]}, 503, "not loaded"),
    ]
    with start() as (jobs, http):
        for change, status, detail in refusals:
            answer = http.post("/v1/jobs", json={"policies": ["a"], "episodes": 1} | change)
            assert (answer.status_code, detail in answer.json()["detail"]) == (status, True), change
        for job_id in ("f" * 24, "%2e%2e", "x"):
            assert http.get(f"/v1/jobs/{job_id}").status_code == 404
        assert jobs.list() == []
    assert not (tmp_path / "jobs").exists()


def test_storage_that_is_away_is_a_503(start, tmp_path):
    with start() as (_, http):
        (tmp_path / "jobs").touch()
        assert http.post("/v1/jobs", json={"policies": ["a"], "episodes": 1}).status_code == 503


def test_jobs_that_a_server_stored_in_format_1_are_listed_and_carried_on(start, tmp_path):
    """The fixture must never be made anew. It names a bundle of format 1 by a relative path."""
    shutil.copytree(STORED_JOBS, tmp_path / "jobs")
    with chdir(STORED_JOBS.parents[1]), start() as (jobs, _):
        queued, cancelled, failed, succeeded = jobs.list()
        assert (cancelled["status"], failed["error"]["code"]) == ("cancelled", "bad_env")
        assert "<h2>Ranking" in jobs.report(succeeded)
        assert succeeded["dataset"] == str(tmp_path / "jobs" / succeeded["id"] / "steps")
        again = jobs.wait(queued, timeout=60)
    then, now = (job["results"][0]["returns"] for job in (succeeded, again))
    assert now == pytest.approx(then)
    then, now = (data_of(job["uri"])[0] for job in (succeeded, again))
    assert [row["actions"] for row in now] == [row["actions"] for row in then]
