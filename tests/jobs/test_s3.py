"""Against a real S3 server, behind a proxy that can fail any request."""

import itertools
import os
import re
import threading

import boto3
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import policyserve
from jobs.fault_proxy import fault_proxy
from jobs.thread_server import jobs_server, served_demo
from jobs.toy_jobs import data_of, run
from policyserve.jobs.store import folder
from policyserve.storage import Location, bucket
from s3_server import BUCKET, running_s3
from serving.servers import wait_until

RECORDING = {"record": "columns", "explore": True}
WRITERS = {
    "columns": lambda out: run(out, episodes=1, record="columns"),
    "episodes": lambda out: run(out, episodes=1, record="episodes"),
    "minari": lambda out: run(out, episodes=1, record="minari"),
    "clips": lambda out: run(out, "CartPole-v1", episodes=1, max_steps=2, video=True),
    "bundle": lambda out: policyserve.export("demo", out=out),
}
_FOLDER_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def proxy(s3, monkeypatch):
    monkeypatch.setattr(folder, "OUTAGE_PATIENCE_S", 0)
    with fault_proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
        yield proxy


@pytest.fixture(scope="module")
def open_uploads(s3):
    client = boto3.client("s3", endpoint_url=s3.endpoint)
    return lambda: client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])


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


def new_folder():
    return f"s3://{BUCKET}/folder-{next(_FOLDER_NUMBERS):04d}"


def file_of(key):
    return re.sub(r"^folder-\d+/?|(?<=\.writable)-\w+", "", key)


def results_in(s3, out):
    """Read around the proxy, and without the folder's own name, which some files hold."""
    root = Location.on(s3.filesystem, out.removeprefix("s3://"))
    return {
        name: (root / name).read_bytes().replace(root.name.encode(), b"")
        for name, entry in root.listing(recursive=True).items()
        if not (entry.is_dir or name.startswith((".writable", "failure.json")))
    }


def fail_in_turn(s3, proxy, write, faults_of):
    """Every request of a run that goes well is failed in a run of its own. Gives those faults."""
    write(out := new_folder())
    whole = results_in(s3, out)
    requests = dict.fromkeys((kind, file_of(key)) for kind, key in proxy.seen)
    faults = [(fault, *request) for request in requests for fault in faults_of(*request)]
    for case in faults:
        proxy.fault = lambda kind, key, c=case: (kind, file_of(key)) == c[1:] and c[0]
        try:
            write(out := new_folder())
        except (policyserve.JobError, policyserve.StorageError) as error:
            assert out in str(error), case
            left = results_in(s3, out)
            assert left.items() <= whole.items(), case
            assert left == whole or not left.keys() & {"summary.json", "manifest.json"}, case
            proxy.fault = lambda kind, key: None
            write(out)
        assert results_in(s3, out) == whole, case
    return faults


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "files"),
    [
        ("columns", ""),
        ("episodes", "rllib_episodes"),
        ("minari", "minari"),
        ("clips", "report.html"),
        ("bundle", ""),
    ],
)
def test_whichever_request_fails_success_means_that_all_is_stored(s3, proxy, writer, files):
    def faults_of(kind, name):
        return ["refuse", "swallow"][: 1 + (kind == "put")] if name.startswith(files) else []

    faults = fail_in_turn(s3, proxy, WRITERS[writer], faults_of)
    assert {"put", "head"} <= {kind for _, kind, _ in faults}


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["columns", "bundle"])
def test_an_upload_in_parts_that_fails_is_aborted(s3, proxy, open_uploads, monkeypatch, writer):
    monkeypatch.setattr(bucket, "_LARGEST_SINGLE_PUT", 1)
    steps = ("begin", "part", "complete")

    def faults_of(kind, name):
        return ["refuse"] * (kind in steps and name.startswith(("steps", "summary", "manifest")))

    faults = fail_in_turn(s3, proxy, WRITERS[writer], faults_of)
    assert {kind for _, kind, _ in faults} == set(steps)
    assert open_uploads() == []


def test_a_large_file_is_stored_whole_or_not_at_all(proxy, open_uploads, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    file, content = Location.parse(new_folder()) / "large", os.urandom(11 * 2**20)
    proxy.fault = lambda kind, _: kind == "complete" and "refuse under 200"
    with pytest.raises(policyserve.StorageError, match="Refused by the test"):
        file.write_bytes(content)
    assert (file.entry(), open_uploads()) == (None, [])
    proxy.fault = lambda kind, key: None
    file.write_bytes(content)
    assert file.read_bytes() == content


def test_a_file_that_vanishes_during_the_job_is_written_again(s3, proxy, undisturbed):
    lost = [f"{BUCKET}/vanishing/steps/00000.parquet"]
    filesystem = s3.filesystem  # making one waits for the request that the proxy is holding

    def lose_it(kind, key):
        if key.endswith("steps/00007.parquet") and lost:
            filesystem.delete_file(lost.pop())

    proxy.fault = lose_it
    run(f"s3://{BUCKET}/vanishing", **RECORDING)
    assert not lost
    assert data_in(s3, "vanishing") == undisturbed


def test_a_bucket_gets_the_same_rows_as_a_folder(s3, undisturbed, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    out = f"s3://{BUCKET}/plain?endpoint_override={s3.endpoint}"
    run(out, **RECORDING)
    assert data_in(s3, "plain") == undisturbed
    with pytest.raises(policyserve.InputError, match="different job"):
        run(out)


@pytest.mark.slow
def test_a_checkpoint_loads_from_a_bucket(s3, example_checkpoint):
    fs.copy_files(str(example_checkpoint), f"{BUCKET}/runs/lr=0.1", None, s3.filesystem)
    remote, local = (
        policyserve.load(s) for s in (f"s3://{BUCKET}/runs/lr=0.1", example_checkpoint)
    )
    assert remote.version == local.version
    answers = [p.act([0, 0, 0.1, 0], include=["probabilities"]) for p in (remote, local)]
    assert answers[0].probabilities.tolist() == answers[1].probabilities.tolist()


@pytest.mark.parametrize("problem", ["wrong key", "no key", "anonymous", "no bucket"])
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
    authority = {"no bucket": "Absent_", "anonymous": f"anonymous@{BUCKET}"}.get(problem, BUCKET)
    with pytest.raises(policyserve.StorageError, match=f"{authority}.*AWS_ACCESS_KEY_ID"):
        run(f"s3://{authority}/refused", "Faulty", config)
    assert switch.read_text() == ""


def test_a_job_outlasts_an_outage(s3, proxy, undisturbed, monkeypatch):
    monkeypatch.setattr(folder, "OUTAGE_PATIENCE_S", 200)
    refusals = ["refuse"] * 2
    proxy.fault = lambda _, key: key.endswith("00003.parquet") and refusals and refusals.pop()
    run(f"s3://{BUCKET}/patient", **RECORDING)
    assert not refusals
    assert data_in(s3, "patient") == undisturbed


def test_a_server_waits_for_its_storage(s3, proxy, caplog, quick_scheduler, tmp_path):
    away, back = threading.Event(), threading.Event()

    def outage(_, key):
        if key.endswith("00003.parquet") and submitted.wait(60):
            away.set()
        return away.is_set() and not back.is_set() and "refuse"

    proxy.fault, submitted = outage, threading.Event()
    with jobs_server(f"s3://{BUCKET}/server", {}, {"demo": served_demo()}) as url:
        jobs = policyserve.Client(url, retries=0).jobs
        job = jobs.submit("demo", episodes=8, max_steps=5, **RECORDING)
        submitted.set()
        wait_until(lambda: caplog.text.count("Jobs are waiting") > 3)
        with pytest.raises(policyserve.UnavailableError, match="out of reach"):
            jobs.get(job)
        back.set()
        jobs.wait(job, timeout=120)
    policyserve.rollout("demo", episodes=8, max_steps=5, explore=True, out=tmp_path)
    assert data_in(s3, f"server/{job['id']}") == data_of(tmp_path)


def test_a_job_whose_files_the_store_refuses_fails_alone(proxy, quick_scheduler):
    proxy.fault = lambda kind, key: kind == "put" and "/steps/" in key and "refuse"
    with jobs_server(new_folder(), {}, {"demo": served_demo()}) as url:
        jobs = policyserve.Client(url, retries=0).jobs
        refused, other = (jobs.submit("demo", episodes=1, record=r) for r in ("columns", None))
        jobs.wait(other, timeout=60)
        with pytest.raises(policyserve.JobError, match=r"steps/00000.*Refused by the test"):
            jobs.wait(refused, timeout=60)
