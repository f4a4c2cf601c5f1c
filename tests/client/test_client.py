import asyncio
import inspect
import multiprocessing
import pickle
import select
import shutil
import socket
import subprocess
import sys
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import policyserve
from api.toy_policies import Site, linear, serving
from policyserve import AsyncClient, Client, InputError, Policy
from policyserve.client import AsyncRemotePolicy, RemotePolicy, policy_at, sockets

ROWS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
EVERYTHING = ("probabilities", "log_prob", "value")


def assert_same(ours, theirs):
    for a, b in zip(astuple(ours), astuple(theirs), strict=True):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


def value_of(remote, number):
    return remote.act([number, 0, 0, 0], include=["value"]).value


@pytest.mark.parametrize("remote", [RemotePolicy, AsyncRemotePolicy])
@pytest.mark.parametrize("method", ["act", "act_batch"])
def test_signatures_are_the_local_policys(remote, method):
    assert inspect.signature(getattr(remote, method)) == inspect.signature(getattr(Policy, method))


@pytest.mark.parametrize("stream", [False, True])
def test_it_acts_as_the_local_policy_over_few_connections(connect, site, url, stream):
    local, remote = Policy(linear(1, True)), connect(url).policy("old", stream=stream)
    for name in ("observation_space", "action_space", "version", "stateful"):
        assert getattr(remote, name) == getattr(local, name)
    state, states = None, None
    for seed, row in zip(np.arange(6), ROWS, strict=True):
        options = {"explore": True, "include": EVERYTHING}
        one = {"state": state, "seed": seed, "prev_reward": np.float32(1), **options}
        many = {"states": states, "seeds": range(6), "prev_rewards": np.ones(6), **options}
        step, steps = remote.act(row, **one), remote.act_batch(list(ROWS), **many)
        assert_same(step, local.act(row, **one))
        assert_same(steps, local.act_batch(ROWS, **many))
        state, states = step.state, steps.states
    assert len({caller for _, caller in site.seen}) == 1 + stream


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"observation": ROWS[0]},
        {"observation": ROWS[0, :3], "state": None},
        {"observation": (ROWS[0], {}), "state": None},
        {"observation": ROWS[0] * np.nan, "state": None},
        {"observation": ROWS[0], "state": None, "include": "value"},
        {"observation": ROWS[0], "state": Policy(linear(2, True)).act(ROWS[0], state=None).state},
    ],
)
def test_errors_are_the_local_policys_and_are_not_retried(site, url, arguments, stream):
    with pytest.raises(InputError) as local:
        Policy(linear(1, True)).act(**arguments)
    with pytest.raises(InputError) as remote, Client(url) as client:
        client.policy("old", stream=stream).act(**arguments)
    assert remote.type is local.type
    assert str(remote.value).startswith(str(local.value).replace("a tuple", "a list"))
    assert len(site.observed) == 1


def test_what_cannot_be_sent(url):
    remote = Client(url).policy("plain")
    for observation in (object(), [2**70] * 4, [1j] * 4):
        with pytest.raises(InputError, match="cannot be sent"):
            remote.act(observation)
    with pytest.raises(policyserve.TooLargeError, match="Split the batch"):
        remote.act_batch(np.zeros((2**19, 4)))


def test_listing_and_unknown_policies(connect, url):
    client = connect(url)
    assert [policy["id"] for policy in client.policies()] == ["plain", "old", "new"]
    for name in ("plane", "a b\r\n", "é"):
        with pytest.raises(policyserve.UnknownPolicyError, match="'new', 'old', 'plain'"):
            client.policy(name)


def test_keys(connect, monkeypatch):
    with serving(Site({"a": linear()}, keys=["k3y"])) as url:
        with pytest.raises(policyserve.UnauthorizedError):
            connect(url, api_key="other").policy("a")
        monkeypatch.setenv("POLICYSERVE_API_KEY", "k3y\n")
        client = connect(url)
        assert value_of(client.policy("a", stream=True), 3) == 3
        client.close()


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "ftp://127.0.0.1"},
        {"url": "ftp://127.0.0.1:21"},
        {"url": "http://"},
        {"url": "http://127.0.0.1:port"},
        {"url": "http://me:secret@127.0.0.1"},
        {"url": "http://127.0.0.1/v1/policies/a"},
        {"url": None},
        {"api_key": "secret\r\nx-other: 1"},
        {"timeout": 0},
        {"retries": -1},
    ],
)
def test_bad_options(arguments):
    with pytest.raises(InputError, match=f"^{next(iter(arguments))}: expected") as caught:
        Client(**arguments)
    assert "secret" not in str(caught.value)


def test_urls_as_people_write_them(url):
    for written in (f"{url}/", url.removeprefix("http://"), f" {url}\n"):
        assert Client(written).policy("plain").id == "plain"
    assert policy_at(f"{url}/v1/policies/plain/act").id == "plain"


@pytest.mark.parametrize("stream", [False, True])
def test_threads_each_get_their_own_answer(url, stream):
    with Client(url) as client, ThreadPoolExecutor(8) as pool:
        remote = client.policy("plain", stream=stream)
        assert list(pool.map(value_of, [remote] * 200, range(200))) == list(range(200))


@pytest.mark.parametrize("stream", [False, True])
def test_tasks_each_get_their_own_answer_in_any_event_loop(url, stream):
    client = AsyncClient(url)

    async def values():
        remote = await client.policy("plain", stream=stream)
        calls = (remote.act([i, 0, 0, 0], include=["value"]) for i in range(20))
        return [step.value for step in await asyncio.gather(*calls)]

    async def values_then_close():
        async with client:
            return await values()

    assert asyncio.run(values()) == asyncio.run(values_then_close()) == list(range(20))


def test_a_policy_pickles(url):
    remote = Client(url).policy("plain")
    assert value_of(remote, 1) == 1
    assert value_of(pickle.loads(pickle.dumps(remote)), 2) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_opens_its_own_connection(site, url):
    remote = Client(url).policy("plain")
    child = multiprocessing.get_context("fork").Process(target=value_of, args=(remote, 1))
    child.start()
    child.join(30)
    assert value_of(remote, 2) == 2
    parent, forked, parent_again = (caller for _, caller in site.seen)
    assert parent == parent_again != forked


@pytest.fixture
def tls_server(tmp_path, request):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    request.addfinalizer(sockets._tls.cache_clear)
    with serving(Site({"a": linear()}), ssl_keyfile=key, ssl_certfile=certificate) as url:
        yield url, str(certificate)


@pytest.fixture
def proxy(monkeypatch):
    """A CONNECT proxy that asks for a password. Yields its address and the tunnels it has made."""
    tunnels = []

    class Tunnel(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            if self.headers["Proxy-Authorization"] != f"Basic {b64encode(b'me:p@ss').decode()}":
                return self.send_error(407)
            tunnels.append(self.path)
            with socket.create_connection(("127.0.0.1", self.path.split(":")[1])) as server:
                self.send_response(200)
                self.end_headers()
                other = {server: self.connection, self.connection: server}
                with suppress(ConnectionError):
                    while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                        other[ready].sendall(data)
            return None

    for name in ("no_proxy", "NO_PROXY", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", tunnels
        server.shutdown()


def test_tls_is_verified(connect, tls_server, monkeypatch):
    url, certificate = tls_server
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(policyserve.ServerError, match="not trusted"):
        connect(url).policy("a")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    sockets._tls.cache_clear()
    client = connect(url)
    assert value_of(client.policy("a", stream=True), 3) == 3
    client.close()


def test_https_goes_through_the_proxy(connect, tls_server, url, proxy, monkeypatch):
    (tls_url, certificate), (address, tunnels) = tls_server, proxy
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    sockets._tls.cache_clear()

    def ask(url, **options):
        client = connect(url, retries=0)
        assert value_of(client.policy(client.policies()[0]["id"], **options), 3) == 3
        client.close()

    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{address}")
    ask(tls_url, stream=True)
    assert tunnels == [tls_url.removeprefix("https://")] * 2

    monkeypatch.setenv("HTTPS_PROXY", f"me:secret@{address}")
    with pytest.raises(policyserve.UnavailableError, match=r"HTTPS_PROXY.*407") as refused:
        ask(tls_url)
    assert "secret" not in str(refused.value)
    ask(url)
    monkeypatch.setenv("HTTPS_PROXY", f"socks5://{address}")
    with pytest.raises(InputError, match="HTTPS_PROXY: expected"):
        ask(tls_url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    ask(tls_url)
    assert len(tunnels) == 2


def test_the_client_imports_no_framework():
    code = "import sys, policyserve.client; print({'ray', 'torch', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
