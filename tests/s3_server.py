"""A real S3 server on this machine: SeaweedFS, whose `weed` must be on PATH."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
from pyarrow import fs

BUCKET = "bucket"
_KEY, _SECRET = "test-key", "test-secret"
_PORT_FLAGS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class S3Server:
    """It can be stopped and started again, and keeps its objects and its address."""

    def __init__(self, folder, host="127.0.0.1"):
        self._folder, self._host, self._process = folder, host, None
        self._ports = dict(zip(_PORT_FLAGS, _free_ports(len(_PORT_FLAGS)), strict=True))
        self.endpoint = f"http://{host}:{self._ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": "us-east-1",
            # Without keys, the AWS SDK would otherwise ask a cloud's metadata address for some.
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    @property
    def filesystem(self):
        return fs.S3FileSystem(
            access_key=_KEY,
            secret_key=_SECRET,
            endpoint_override=self.endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        )

    def start(self):
        flags = self._ports | {
            "dir": self._folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "master.peers": "none",  # so that it waits for no election
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "volume.preStopSeconds": 0,
            "s3": "true",
            "s3.ip.bind": self._host,
            "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (self._folder / "weed.log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while not self._stores():
            waiting = self._process.poll() is None and time.monotonic() < deadline
            assert waiting, (self._folder / "weed.log").read_text()[-3000:]
            time.sleep(0.2)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _stores(self):
        with suppress(OSError):
            socket.create_connection((self._host, self._ports["s3.port"]), 1).close()
            self.filesystem.create_dir(BUCKET)
            with self.filesystem.open_output_stream(f"{BUCKET}/ready") as stream:
                stream.write(b"ready")
            return True
        return False


@contextmanager
def running_s3(folder, host="127.0.0.1"):
    """Also points this process, and those that it starts, at the server."""
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS: `weed` is not on PATH")
    server = S3Server(folder, host)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        for name in ("AWS_SESSION_TOKEN", "AWS_PROFILE"):
            patch.delenv(name, raising=False)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]
