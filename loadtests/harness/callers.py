"""Load from callers.c, which speaks WebSocket as wrk cannot, and costs as little for a request.

This file opens the connections and writes the requests, and checks every answer afterwards.
"""

import atexit
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from harness.processes import scratch
from harness.trials import Endpoint, LeftOut, Trial, WrongAnswer, require_same
from harness.wrk import Figures


def trial(endpoint: Endpoint, connections: int, stream: bool) -> Trial:
    """`endpoint` is `act` with JSON. Connections send different queries, so a mix-up would show."""
    program = _program()
    queries = [endpoint.queries[it % len(endpoint.queries)] for it in range(connections)]

    def run(seconds: int) -> Figures:
        with ExitStack() as stack:
            folder, files = scratch(stack), {}
            for number, query in enumerate(queries):
                connection = stack.enter_context(_connect(endpoint, stream))
                files[connection.fileno()] = file = folder / str(number)
                file.write_bytes(_frame(query.body) if stream else _post(endpoint, query.body))
            command = [program, "stream" if stream else "http", str(seconds)]
            command += [f"{descriptor}:{file}" for descriptor, file in files.items()]
            done = subprocess.run(command, pass_fds=list(files), capture_output=True)
        if done.returncode:
            raise WrongAnswer(f"{endpoint.name}: {done.stderr.decode(errors='replace').strip()}")
        *answers, last = done.stdout.decode().splitlines()
        for number, _, body in (line.partition(" ") for line in set(answers)):
            answer = json.loads(bytes.fromhex(body))
            if "action" not in answer:
                raise WrongAnswer(f"{endpoint.name} answers {answer}")
            require_same(endpoint.name, answer["action"], queries[int(number)].action)
        answered, elapsed, p50, p99 = json.loads(last)
        return Figures(answered, 0, 0, answered / elapsed, p50, p99)

    return Trial(f"{endpoint.name} [{connections}]", run)


@cache
def _program() -> Path:
    if sys.platform != "linux" or not shutil.which("cc"):
        raise LeftOut("the load generator for streams needs Linux and cc")
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    program = Path(folder, "callers")
    subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", program], check=True)
    return program


def _frame(body: bytes) -> bytes:
    return Frame(Opcode.TEXT, body).serialize(mask=True)


def _post(endpoint: Endpoint, body: bytes) -> bytes:
    url = urlsplit(endpoint.url)
    headers = {"Host": url.netloc, **endpoint.headers, "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {url.path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def _connect(endpoint: Endpoint, stream: bool) -> socket.socket:
    url = urlsplit(endpoint.url)
    connection = socket.create_connection((url.hostname, url.port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if stream:
        path = url.path.removesuffix("act") + "stream"
        protocol = ClientProtocol(parse_uri(f"ws://{url.netloc}{path}"))
        handshake = protocol.connect()
        handshake.headers.update(endpoint.headers)
        protocol.send_request(handshake)
        connection.sendall(b"".join(protocol.data_to_send()))
        while not protocol.events_received() and (data := connection.recv(65536)):
            protocol.receive_data(data)
        if protocol.state.name != "OPEN":
            raise WrongAnswer(f"{endpoint.name} refused a stream: {protocol.handshake_exc}")
    connection.setblocking(True)
    return connection
