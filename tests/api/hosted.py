"""Toy policies behind the real batcher, buffering and fast lane, and callers on bare sockets."""

import http.client
import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

from api.toy_policies import linear, serving
from policyserve.api.front.install import put_in_front
from policyserve.api.metrics import Meter
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.hosting import HostedPolicy
from policyserve.serving.local_fleet import LocalFleet


def host(name, function, other_agents=(), meter=None, **args):
    pinned = SimpleNamespace(load=lambda *_: function, notes=(), other_agents=other_agents)
    meter = meter or Meter()
    return HostedPolicy(name, PolicyArgs(source="toy", **args), pinned, meter, "cpu", 0)


def held_policy(name):
    """It acts once the event is set."""
    function, free = linear(), threading.Event()
    function.network.device = "cuda"  # so that it runs in a thread
    policy, run = host(name, function), function.network.run
    function.network.run = lambda *inputs: free.wait(30) and run(*inputs)
    return policy, free


@contextmanager
def hosting(policies, *, lane=True, slots=None, **options):
    """Yields the URL, and a list of the paths that took the ordinary path."""
    fleet, ordinary = LocalFleet(), []
    fleet._hosted = policies
    for policy in policies.values() if slots is not None else ():
        policy.batcher.most_waiting = slots

    async def app(scope, receive, send):
        ordinary.append(scope["path"])
        await fleet(scope, receive, send)

    def prepare(config):
        put_in_front(config, fleet.taker if lane else None, fleet.app)

    with serving(app, prepare=prepare, **options) as url:
        yield url, ordinary


def post(path, body, *headers):
    """A request's bytes."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST /v1/policies/{path} HTTP/1.1", "host: a", f"content-length: {len(body)}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode("latin-1") + body


class Caller:
    def __init__(self, url, first=b""):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(url).port), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self.socket.makefile("rb")
        self.send(first)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._file.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def answer(self):
        """The status, the headers and the body."""
        status = int(self._file.readline().split()[1])
        headers = {k.lower(): v for k, v in http.client.parse_headers(self._file).items()}
        return status, headers, self._file.read(int(headers.get("content-length", 0)))

    def is_closed(self):
        return self._file.read(1) == b""
