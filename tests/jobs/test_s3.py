"""Against a real S3 server."""

import threading

import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import policyserve
from jobs.thread_server import jobs_server, served_demo
from jobs.toy_jobs import data_of, run
from policyserve.jobs.store import folder
from s3_server import BUCKET, running_s3
from serving.servers import wait_until

RECORDING = {"record": "columns", "explore": True}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    run(out, **RECORDING)
    return data_of(out)


def data_in(s3, name):
    return tuple(
        pq.read_table(f"{BUCKET}/{name}/{part}", filesystem=s3.filesystem).to_pylist()
        for part in ("steps", "episodes")
    )


def test_a_bucket_gets_the_same_rows_as_a_folder(s3, undisturbed, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    out = f"s3://{BUCKET}/plain?endpoint_override={s3.endpoint}"
    run(out, **RECORDING)
    assert data_in(s3, "plain") == undisturbed
    with pytest.raises(policyserve.InputError, match="different job"):
        run(out)


def test_a_checkpoint_loads_from_a_bucket(s3, example_checkpoint):
    fs.copy_files(str(example_checkpoint), f"{BUCKET}/runs/lr=0.1", None, s3.filesystem)
    remote, local = (
        policyserve.load(s) for s in (f"s3://{BUCKET}/runs/lr=0.1", example_checkpoint)
    )
    assert remote.version == local.version
    answers = [p.act([0, 0, 0.1, 0], include=["probabilities"]) for p in (remote, local)]
    assert answers[0].probabilities.tolist() == answers[1].probabilities.tolist()


@pytest.mark.parametrize("problem", ["wrong key", "no key", "no bucket"])
def test_storage_that_cannot_be_used_is_found_before_any_work(
    s3, fault, monkeypatch, tmp_path, problem
):
    if problem == "wrong key":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    if problem == "no key":
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    config, switch = fault("raise", at=0)
    with pytest.raises(policyserve.StorageError, match="AWS_ACCESS_KEY_ID"):
        run(f"s3://{'Absent_' if problem == 'no bucket' else BUCKET}/refused", "Faulty", config)
    assert switch.read_text() == ""


def test_a_job_outlasts_an_outage_or_resumes_after_it(
    s3, fault, undisturbed, monkeypatch, tmp_path
):
    """One job waits for the store, one gives up and is run again, and a server's carries on."""
    config, switch = fault("wait")
    errors = {}

    def play(name):
        try:
            run(f"s3://{BUCKET}/{name}", "Faulty", config, **RECORDING)
        except policyserve.PolicyServeError as error:
            errors[name] = error

    jobs = {name: threading.Thread(target=play, args=[name]) for name in ("hasty", "patient")}
    for count, (name, patience_s) in enumerate([("patient", 200), ("hasty", 0)], 1):
        monkeypatch.setattr(folder, "OUTAGE_PATIENCE_S", patience_s)
        jobs[name].start()
        wait_until(lambda count=count: len(switch.read_text()) == count)
    served = {"demo": served_demo().model_copy(update={"options": {"env_config": config}})}
    with jobs_server(f"s3://{BUCKET}/server", {"faulty": "jobs.toy_envs:Faulty"}, served) as url:
        client = policyserve.Client(url, retries=0).jobs
        job = client.submit("demo", episodes=24, env="faulty", **RECORDING)
        wait_until(lambda: len(switch.read_text()) == 3)
        s3.stop()
        switch.unlink()
        jobs["hasty"].join()
        with pytest.raises(policyserve.UnavailableError, match="out of reach"):
            client.get(job)
        s3.start()
        client.wait(job, timeout=120)
    jobs["patient"].join()
    assert list(errors) == ["hasty"]
    assert isinstance(errors.pop("hasty"), policyserve.JobError)
    play("hasty")
    assert not errors
    assert data_in(s3, "hasty") == data_in(s3, "patient") == undisturbed
    policyserve.rollout("demo", env="jobs.toy_envs:Walk", episodes=24, explore=True, out=tmp_path)
    assert data_in(s3, f"server/{job['id']}") == data_of(tmp_path)
