"""One caller's round trips over a WebSocket, from a client as bare as wrk.

It sends ready-made bytes, so the time is the server's and not a client library's.
"""

import json
import socket
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from harness.trials import Endpoint, Trial, require_same, time_calls
from harness.wrk import Figures


def over_websocket(name: str, endpoint: Endpoint) -> Trial:
    url = "ws" + endpoint.url.removeprefix("http").removesuffix("act") + "stream"
    message = Frame(Opcode.TEXT, endpoint.queries[0].body).serialize(mask=True)

    def run(seconds: int) -> Figures:
        protocol = ClientProtocol(parse_uri(url))
        handshake = protocol.connect()
        handshake.headers.update(endpoint.headers)
        protocol.send_request(handshake)
        with _connect(endpoint) as connection:
            connection.sendall(b"".join(protocol.data_to_send()))
            while not protocol.events_received():
                protocol.receive_data(_receive(connection))
            return _bounce(connection, message, endpoint, seconds)

    return Trial(name, run)


def _connect(endpoint: Endpoint) -> socket.socket:
    url = urlsplit(endpoint.url)
    connection = socket.create_connection((url.hostname, url.port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _bounce(connection: socket.socket, request: bytes, endpoint: Endpoint, seconds: int) -> Figures:
    bodies = set()

    def round_trip() -> None:
        connection.sendall(request)
        answer = _receive(connection)
        while not answer.endswith(b"}"):
            answer += _receive(connection)
        bodies.add(answer[answer.rindex(b'{"action"') :])

    figures = time_calls(round_trip, seconds)
    for body in bodies:
        require_same(endpoint.name, json.loads(body)["action"], endpoint.queries[0].action)
    return figures


def _receive(connection: socket.socket) -> bytes:
    if not (data := connection.recv(65536)):
        raise ConnectionError("The server closed the connection.")
    return data
