"""Idle streams, stalled uploads and odd headers, on real Ray Serve behind HAProxy."""

import json
import socket
import time
from contextlib import ExitStack

import pytest

from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import policy_application
from serving.servers import ON_RAY, wait_until

pytestmark = ON_RAY

BODY = b'{"observation": [0, 0, 0, 0]}'
HANDSHAKE = (
    "GET /v1/policies/{}/stream HTTP/1.1\r\nhost: a\r\nupgrade: websocket\r\n"
    "connection: upgrade\r\nsec-websocket-version: 13\r\n"
    "sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def opened(server, stack, head):
    address = server.http.base_url.host, server.http.base_url.port
    connection = stack.enter_context(socket.create_connection(address, 30))
    connection.sendall(head.encode())
    return connection


def stalled(server, stack, path):
    head = f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(BODY)}\r\n\r\n{{"
    return opened(server, stack, head)


def test_idle_connections_take_no_slot_and_a_drain_loses_no_upload(server):
    policy = policy_application("few", PolicyArgs(source="demo"))
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 100}
    scaling |= {"upscale_delay_s": 2, "metrics_interval_s": 0.5, "look_back_period_s": 2}
    policy["deployments"] = [{"name": "Policy", "autoscaling_config": scaling}]
    with ExitStack() as stack:
        with server.serving(few=policy):
            uploads = [stalled(server, stack, "/v1/policies/few/act") for _ in range(600)]
            for _ in range(520):
                stalled(server, stack, "/v2/models/few/infer")
            assert server.http.post("/v1/policies/few/act", content=BODY, timeout=20).is_success
            assert server.http.get("/v1/policies", timeout=20).is_success
            for upload in uploads[1:]:
                upload.close()

            streams = [opened(server, stack, HANDSHAKE.format("few")) for _ in range(600)]
            assert all(stream.recv(4096).startswith(b"HTTP/1.1 101") for stream in streams)
            assert server.http.post("/v1/policies/few/act", content=BODY, timeout=20).is_success
            time.sleep(5)  # the autoscaler would have counted them by now
            streams[0].sendall(bytes([0x81, 0x80 | len(BODY), 0, 0, 0, 0]) + BODY)
            assert b'"action"' in streams[0].recv(4096)
            assert len(server.replicas("few")) == 1

            [replica] = server.replicas("few")
            last = stalled(server, stack, "/v1/policies/few/act")
            uploads[0].close()
            server.http.post("/v1/policies/few/act", content=BODY)
            config = server.config
            config["applications"].remove(policy)
            server.save(config)
            # The replica closes its streams when it stops listening.
            wait_until(lambda: streams[1].recv(1) in (b"\x88", b""))
            time.sleep(1)
            last.sendall(BODY[1:])
            assert last.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not replica.is_running())


@pytest.mark.parametrize(
    "ids", [[b"caf\xe9"], ["é".encode()], [b"two words"], [b"x" * 999], [b"a", b"b"], [b""], []]
)
@pytest.mark.parametrize("path", ["/v1/policies/cartpole/act", "/v1/policies/unknown/act"])
def test_the_answer_and_the_log_have_one_id(server, path, ids):
    headers = [(b"x-request-id", its_id) for its_id in ids] + [(b"x-session-id", b"\xe9")]
    response = server.http.post(path, json={}, headers=headers)
    assert response.is_client_error
    assert response.headers["x-request-id"] == response.json()["request_id"]
    server.wait_for(json.dumps(response.json()["request_id"]), timeout=30)
