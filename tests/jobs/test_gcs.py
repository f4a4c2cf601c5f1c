"""Against an emulator of Google Cloud Storage. `anonymous@` keeps pyarrow from seeking keys."""

import socket
import subprocess
import sys
import time

import pytest

import policyserve
from jobs.thread_server import jobs_server, served_demo
from jobs.toy_jobs import data_of, run
from policyserve.storage import Location, bucket
from serving.servers import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def address(port, path):
    return f"gs://anonymous@bucket/{path}?endpoint_override=127.0.0.1:{port}&scheme=http"


@pytest.fixture(scope="module")
def port():
    """In a process of its own, since pyarrow holds the GIL through some of its requests."""
    pytest.importorskip("gcp_storage_emulator")
    port = free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=bucket"]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet", *options]

    def listens():
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as emulator:
        try:
            wait_until(listens)
            yield port
        finally:
            emulator.kill()


def downloaded(uri, folder):
    root = Location.parse(uri)
    for name, entry in root.listing(recursive=True).items():
        if not entry.is_dir:
            (Location.parse(folder) / name).write_bytes((root / name).read_bytes())
    return folder


def test_a_bucket_gets_the_same_rows_as_a_folder(port, tmp_path):
    uri, options = address(port, "recorded"), {"episodes": 3, "record": "columns"}
    summary = run(uri, **options)
    assert summary["uri"] == uri
    (Location.parse(uri) / "steps/00001.parquet").remove()
    assert run(uri, **options) == summary
    run(tmp_path / "local", **options)
    assert data_of(downloaded(uri, tmp_path / "copy")) == data_of(tmp_path / "local")


def test_a_servers_jobs_start_and_are_found_by_the_next_server(port, quick_scheduler):
    storage, served = address(port, "server"), {"demo": served_demo()}
    with jobs_server(storage, {}, served) as url:
        jobs = policyserve.Client(url, retries=0).jobs
        job = jobs.wait(jobs.submit("demo", episodes=2, max_steps=5), timeout=60)
    assert job["results"][0]["returns"] == [5, 5]
    with jobs_server(storage, {}, served) as url:
        assert policyserve.Client(url, retries=0).jobs.list() == [job]


def test_a_bucket_that_is_out_of_reach_is_given_up(monkeypatch):
    monkeypatch.setattr(bucket, "_GCS_PATIENCE_S", 1)
    with socket.socket() as unheard:  # bound, so that nobody else has the port
        unheard.bind(("127.0.0.1", 0))
        started = time.monotonic()
        with pytest.raises(policyserve.StorageError, match="gs://anonymous@bucket/away"):
            run(address(unheard.getsockname()[1], "away"))
    assert time.monotonic() - started < 120  # pyarrow by itself tries for 15 minutes
