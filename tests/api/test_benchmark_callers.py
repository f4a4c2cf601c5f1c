"""The benchmark's own load generator must not count a wrong or failed answer as speed."""

import importlib
import json
import shutil
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from websockets.sync.server import serve

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc"
)


@pytest.fixture
def load(monkeypatch):
    """Runs two streams for a moment, against a server whose answers `answer` writes."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "loadtests")
    callers, trials = (importlib.import_module(f"harness.{it}") for it in ("callers", "trials"))

    def run(answer):
        def handle(stream):
            for count, message in enumerate(stream):
                stream.ping()
                stream.send(json.dumps(answer(int(message), count, stream)))

        server = stack.enter_context(serve(handle, "127.0.0.1", 0, close_timeout=0.1))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.socket.getsockname()[1]}/act"
        endpoint = trials.Endpoint("it", url, {}, [trials.Query(b"0", 0), trials.Query(b"1", 1)])
        try:
            return callers.trial(endpoint, 2, stream=True).run(1)
        except trials.WrongAnswer as error:
            return str(error)

    with ExitStack() as stack:
        yield run


@pytest.mark.parametrize("padding", [0, 200, 70_000])
def test_every_answer_is_counted_whatever_its_length(load, padding):
    sent = []

    def answer(asked, count, stream):
        sent.append(asked)
        return {"action": asked, "state": "x" * padding}

    assert load(answer).answered == len(sent) > 2


@pytest.mark.parametrize(
    ("third", "said"),
    [
        (lambda asked, stream: {"action": 1 - asked}, "where the policy's action is"),
        (lambda asked, stream: {"code": "unavailable"}, "unavailable"),
        (lambda asked, stream: stream.close(), "a frame of kind 0x88"),
    ],
)
def test_one_bad_answer_ends_the_run(load, third, said):
    def answer(asked, count, stream):
        return third(asked, stream) if count == 2 else {"action": asked}

    assert said in load(answer)
