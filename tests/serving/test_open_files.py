"""More idle callers than the usual limit of open files."""

from contextlib import ExitStack

import pytest

from api.hosted import Caller, post
from policyserve.api.front.listener import raise_file_limit
from policyserve.serving.launcher.modes import free_port
from serving.servers import POLICYSERVE, Command, total, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("limit", "flags"),
    [
        ("-Sn", ["--no-ray"]),
        ("-n", ["--no-ray"]),
        pytest.param("-n", [], marks=pytest.mark.cluster),
    ],
    ids=["soft", "hard", "hard on Ray"],
)
def test_idle_callers_lock_out_neither_other_callers_nor_the_log(tmp_path, limit, flags):
    raise_file_limit()
    port, request = free_port(), post("a/act", {"observation": [0, 0, 0, 0]})
    command = ["sh", "-c", f'ulimit {limit} 1024; exec "$@"', "sh", *POLICYSERVE, "serve", "a=demo"]
    command += [*flags, "--log", "log", "--port", port]
    with Command(command, tmp_path, port) as server, ExitStack() as stack:
        server.wait_for("Press Ctrl-C")
        for number in range(1100):
            status, headers, _ = stack.enter_context(Caller(server.url, request)).answer()
            assert status == 200
            assert number > 100 or "connection" not in headers  # until it is crowded, all may stay

        def written():
            return total(server.http.get("/metrics").text, "policyserve_log_written_total")

        wait_until(lambda: written() == 1100)
        assert "Too many open files" not in server.output
