import asyncio
import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest

from api.toy_policies import Site, linear, serving
from policyserve import (
    AsyncClient,
    Client,
    NotFoundError,
    Policy,
    ServerError,
    StateVersionError,
    UnavailableError,
)
from policyserve.client import addresses, remote_jobs, sockets
from policyserve.client.connections import HttpConnection

LISTING = b'HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n{"policies": [1]}'
HANG_UP, SILENCE = b"", None


def bare(status, extra=""):
    """As Ray Serve and HAProxy answer: text, with no code."""
    head = f"HTTP/1.1 {status} X\r\n{extra}connection: close\r\ntransfer-encoding: chunked\r\n"
    return f"{head}\r\n4\r\nbusy\r\n0\r\n\r\n".encode()


@contextmanager
def scripted(replies):
    """A server that gives each connection the next of these, and closes it."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(2**16)
            if (reply := replies.pop(0)) is SILENCE:
                self.request.recv(1)
            else:
                self.request.sendall(reply)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []

    async def note(seconds):
        taken.append(seconds)

    for kind in (sockets.BlockingSocket, sockets.AsyncioSocket):
        monkeypatch.setattr(kind, "sleep", staticmethod(note))
    return taken


def test_uncoded_faults_are_retried_with_growing_pauses(connect, pauses):
    faults = [bare(500), bare(502), HANG_UP, bare(503)[:-9], bare(408), bare(429)]
    with scripted([*faults, LISTING]) as url:
        assert connect(url).policies() == [1]
    assert len(pauses) == 6 and pauses == sorted(pauses) and pauses[0] < 0.03


def test_retry_after_is_obeyed_within_a_bound(connect, pauses):
    replies = [bare(503, f"retry-after: {wait}\r\n") for wait in (1, 3600, "tomorrow")]
    with scripted([*replies, LISTING]) as url:
        connect(url).policies()
    assert 1 <= pauses[0] <= 1.25 and 2 <= pauses[1] <= 2.5 and pauses[2] < 1


def test_retries_end(connect):
    with scripted([bare(500)] * 3) as url, pytest.raises(UnavailableError) as caught:
        connect(url, retries=2).policies()
    assert str(caught.value).endswith("answered 500: busy. Tries: 3.")


def test_silence_is_retried_until_twice_the_timeout(connect):
    with scripted([SILENCE] * 3) as url, pytest.raises(UnavailableError, match=r"in 0\.1 s"):
        connect(url, timeout=0.1).policies()


def test_a_connection_that_gets_no_answer_is_soon_made_anew(connect, monkeypatch):
    """A full backlog drops packets, as a host that has vanished behind a balancer does."""
    monkeypatch.setattr(addresses, "_FIRST_DIAL_S", 0.05)
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
        scripted([LISTING]) as url,
    ):
        picks, resolve = [full.getsockname()[1]] * 2, socket.getaddrinfo

        def balance(host, port, *more):
            return resolve(host, picks.pop() if picks else port, *more)

        monkeypatch.setattr(socket, "getaddrinfo", balance)
        assert connect(url, timeout=5, retries=0).policies() == [1]
    assert not picks


def test_one_silent_connection_ends_the_other_idle_ones():
    with scripted([LISTING]) as url, socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(url, timeout=0.5, retries=1)
        client._session._take_idle("")
        dialled = (socket.create_connection(silent.getsockname()) for _ in range(3))
        idle = [HttpConnection(sockets.BlockingSocket(it, 0.5)) for it in dialled]
        client._session._idle[""] = idle
        assert client.policies() == [1]


def job(status):
    return LISTING.replace(b'{"policies": [1]}', b'{"id": "a", "status": "%s"}' % status)


def test_waiting_for_a_job_outlasts_its_driver(monkeypatch):
    with scripted([job(b"running"), bare(503), HANG_UP, job(b"succeeded")]) as url:
        assert Client(url, retries=0).jobs.wait("a")["status"] == "succeeded"
    with scripted([bare(503)]) as url, pytest.raises(UnavailableError, match="503"):
        Client(url, retries=0).jobs.wait("a")
    monkeypatch.setattr(remote_jobs, "_OUTAGE_PATIENCE_S", 0)
    with (
        scripted([job(b"running"), bare(503)]) as url,
        pytest.raises(UnavailableError, match="503"),
    ):
        Client(url, retries=0).jobs.wait("a")


def test_nobody_listening(connect, pauses):
    with socket.socket() as bound, pytest.raises(UnavailableError, match="Is the server running"):
        bound.bind(("127.0.0.1", 0))
        connect(f"127.0.0.1:{bound.getsockname()[1]}").policies()
    assert len(pauses) == 10 and sum(pauses) < 11


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (bare(404), NotFoundError),
        (bare(400), ServerError),
        (bare(200), ServerError),
        (bare(307, "location: /login\r\n"), ServerError),
        (b"SSH-2.0-x\r\n", ServerError),
        (LISTING[:-3], ServerError),
    ],
)
def test_other_servers_answers_are_typed_and_final(connect, reply, kind):
    with scripted([reply]) as url, pytest.raises(ServerError) as caught:
        connect(url).policy("a")
    assert caught.type is kind


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_is_waited_for_but_a_bug_is_not(connect, site, url, stream):
    remote = connect(url).policy("plain", stream=stream)
    site.faults[:] = [UnavailableError("Full.")] * 3
    assert remote.act([1, 2, 3, 4], include=["value"]).value == 10
    site.faults[:] = [KeyError()]
    with pytest.raises(ServerError, match=r"\(request \S+\)"):
        remote.act([1, 2, 3, 4])


@pytest.mark.parametrize("stream", [False, True])
def test_an_episode_outlives_its_connections_but_not_its_version(connect, stream):
    local, row = Policy(linear(1, True)), [1, 2, 3, 4]
    site, port, remote, state = Site({"a": linear(1, True)}), 0, None, None
    for _ in range(2):
        with serving(site, port) as url:
            port = int(url.rpartition(":")[2])
            remote = remote or connect(url, retries=0).policy("a", stream=stream)
            expected, state = local.act(row, state=state).state, remote.act(row, state=state).state
            assert state == expected
    site = Site({"a": linear(2, True)})
    with serving(site, port), pytest.raises(StateVersionError):
        remote.act(row, state=state)
    assert len(site.observed) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancelled_calls_answer_never_reaches_the_next(url, stream):
    async def cancel_then_ask():
        async with AsyncClient(url) as client:
            remote = await client.policy("plain", stream=stream)
            await remote.act([0] * 4)
            abandoned = asyncio.create_task(remote.act([1] * 4, include=["value"]))
            await asyncio.sleep(0)
            abandoned.cancel()
            await asyncio.sleep(0.05)
            return await remote.act([2] * 4, include=["value"])

    assert asyncio.run(cancel_then_ask()).value == 8


def test_a_stream_refused_by_a_proxy_is_retried(url, site, pauses):
    remote = Client(url).policy("plain", stream=True)
    app = site.apps["plain"]

    async def refuse_once(scope, receive, send):
        site.apps["plain"] = app
        await send({"type": "websocket.http.response.start", "status": 500, "headers": []})
        await send({"type": "websocket.http.response.body", "body": b"no replica"})

    site.apps["plain"] = refuse_once
    assert remote.act([1, 2, 3, 4], include=["value"]).value == 10
    assert len(pauses) == 1
