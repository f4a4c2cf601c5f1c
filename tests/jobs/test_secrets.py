"""The env gets its passwords and tokens, and nothing that is shown or stored has them."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

import policyserve
from jobs.thread_server import jobs_server, served_demo
from jobs.toy_envs import Walk
from jobs.toy_jobs import returns, run
from policyserve import CheckpointError, InputError, PolicyServeError
from policyserve.envs.redaction import HIDDEN, hidden_keys, hiding, redacted
from policyserve.jobs import identity
from policyserve.policy.fingerprint import fingerprint

SECRET = "c0rrect-h0rse"
ENV = f"{__name__}:Guarded"
KEYS = "password db_pwd DB_PASS authToken client_secret API_KEY apikey aws_secret_access_key"
KEYS += " Authorization x-api-key github_token_2 private_key credentials slack_webhook_url"
HOLDERS = [
    *({key: SECRET} for key in KEYS.split()),
    {"auth": ("me", SECRET)},
    {"credentials": {"login": {"value": SECRET}}},
    {"headers": [["X-Auth-Token", SECRET]]},
    {"variables": [{"name": "API_TOKEN", "value": SECRET}]},
    {"argv": ["sim", "--fast", "--token", SECRET]},
    {"password": SECRET.encode()},
    {"db": SimpleNamespace(user="me", password=SECRET)},
    *(
        {"source": text.replace("*", SECRET)}
        for text in (
            "postgresql+psycopg://me:*@db:5432/prices",
            "redis://:*@cache",
            "amqp://me:p@ss/*@queue",
            "https://*@host/repo.git",
            "https://host/feed?day=1&access_token=*&x=2",
            "https://host/blob?sv=1&sig=*",
            "Server=db;Uid=me;Pwd=*;",
            "host=db password='* too'",
            "sim --api-key * --fast",
            '{"user": "me", "password": "*"}',
            "Bearer *",
            "sk-*-0123456789",
            "-----BEGIN RSA PRIVATE KEY-----\n*\n",
        )
    ),
]
HARMLESS = {
    "num_tokens": 5,
    "secret_number": 7,
    "token_reward": 1.5,
    "has_key": True,
    "obs_key": "image",
    "key": "red",
    "pad_token": "<pad>",
    "tokens": ["X", "O"],
    "password_file": "/run/keys/db",
    "password": "",
    "token": None,
    "author": "me",
    "passengers": "many",
    "mode": "Basic training",
    "url": "http://sim:8080/a@b?level=2",
    "data": "s3://anonymous@bucket/prices",
}


class Guarded(Walk):
    """Pays 1 only to those who know the secret. It quotes its config when it fails."""

    def __init__(self, config):
        super().__init__(config)
        self._fail("make")

    def step(self, action):
        self._fail("step")
        observation, _, *rest = super().step(action)
        return observation, float(SECRET in str(self.config)), *rest

    def _fail(self, when):
        if self.config.get("fails") == when or (self.config.get("fails") == "late" == self._now):
            raise ConnectionError(f"no entry with {self.config['db']['password']}: {self.config}")

    _now = property(lambda self: "late" if getattr(self, "seed", 0) == 20 else "")


def config(**more):
    return {"length": 2, "db": {"password": SECRET, "url": f"pg://me:{SECRET}@db"}, **more}


def assert_clean(folder, *texts):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert [file.name for file in files if SECRET.encode() in file.read_bytes()] == []
    assert SECRET not in str(texts)


@pytest.mark.parametrize("holder", HOLDERS, ids=str)
def test_a_secret_is_found_at_any_depth_and_the_rest_is_kept(holder):
    rng, value = random.Random(str(holder)), holder
    for _ in range(rng.randrange(5)):
        value = rng.choice([{"inner": value, "n": 1}, [0, value, "a"], (value,)])
    shown = redacted({**HARMLESS, "deep": value})
    assert SECRET not in str(shown)
    assert SECRET in str(value)
    assert redacted(shown) == shown == {**HARMLESS, "deep": shown["deep"]}
    assert {key.split(".")[0] for key in hidden_keys(shown)} == {"deep"}


def test_only_the_secret_part_of_a_url_goes():
    assert redacted("pg://me:pw@db/a?token=t&n=1") == f"pg://me:{HIDDEN}@db/a?token={HIDDEN}&n=1"


@pytest.mark.parametrize("record", ["columns", "episodes", "minari"])
def test_the_env_gets_them_and_the_folder_does_not(tmp_path, record):
    scenarios = {"live": {"api_key": SECRET}}
    given = {} if record == "minari" else {"scenarios": scenarios}
    summary = run(tmp_path, ENV, config(), episodes=2, record=record, **given)
    assert returns(summary) == [2, 2]
    assert_clean(tmp_path, summary)
    assert f"pg://me:{HIDDEN}@db" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("when", ["make", "step", "late"])
def test_an_error_that_quotes_them_does_not_repeat_them(tmp_path, when):
    with pytest.raises(PolicyServeError, match=r"no entry with \[secret\]") as caught:
        run(tmp_path, ENV, config(fails=when))
    assert_clean(tmp_path, str(caught.value))


def test_another_secret_is_another_job_and_its_hash_is_slow_to_guess(tmp_path):
    run(tmp_path, ENV, config(), episodes=1)
    assert fingerprint(config()) not in (tmp_path / "spec.json").read_text()
    with pytest.raises(InputError, match="holds a different job"):
        run(tmp_path, ENV, config(db={"password": "other", "url": "pg://me:other@db"}), episodes=1)


def test_a_job_that_an_earlier_release_stored_with_them_resumes(tmp_path, monkeypatch):
    options = {"episodes": 2, "scenarios": {"live": {"token": SECRET}}}
    with monkeypatch.context() as patch:
        patch.setattr(identity, "hash_config", lambda config: [fingerprint(config)] * 3)
        then = run(tmp_path, ENV, config(), **options)
    spec = tmp_path / "spec.json"
    spec.write_text(spec.read_text().replace(HIDDEN, SECRET))
    (tmp_path / "report.html").unlink()
    assert returns(run(tmp_path, ENV, config(), **options)) == returns(then)
    assert SECRET not in (tmp_path / "report.html").read_text()


def test_inspect_and_the_notes_on_training_do_not_show_them(command, tmp_path):
    given = "demo", "--env", ENV, "--env-config", json.dumps(config())
    for words in (["inspect"], ["evaluate", "--episodes", 1, "--no-check", "--out", tmp_path]):
        code, *printed = command(*words, *given)
        assert (code, HIDDEN in printed[0]) == (0, True)
        assert_clean(tmp_path, printed)


def test_a_servers_workers_get_them_from_the_server_and_not_from_storage(tmp_path, quick_scheduler):
    def demo(**options):
        return served_demo().model_copy(update={"options": {"env": ENV, "env_config": options}})

    served = {"open": demo(length=2), "closed": demo(**config())}
    with jobs_server(tmp_path, {}, served, scenarios={"live": {"token": SECRET}}) as url:
        jobs = policyserve.Client(url).jobs
        asked = [("open", {}), ("closed", {}), ("open", {"scenarios": ["live"]})]
        done = [jobs.wait(jobs.submit([name], episodes=1, **more)) for name, more in asked]
    assert list(map(returns, done)) == [[0], [2], [2]]
    assert_clean(tmp_path, done)


def test_a_refused_checkpoint_quotes_no_secret():
    with pytest.raises(CheckpointError) as raised, hiding({"password": SECRET}):
        raise CheckpointError(f"Logging in with {SECRET} failed.")
    assert str(raised.value) == f"Logging in with {HIDDEN} failed."
