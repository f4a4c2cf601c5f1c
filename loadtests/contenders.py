"""The servers of the benchmark. Each function starts some, and gives a Contender for each."""

import json
import secrets
import sys
import tempfile
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import replicas, resident_mb, running
from wrk import Request

from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.config import build_config, dump_config
from policyserve.serving.modes import free_port

OURS = "policyserve"
NO_OP = "no-op Serve, same modes"
STOCK = "stock Serve, bare RLModule"


@dataclass(frozen=True)
class Contender:
    name: str
    request: Request
    memory_mb: Callable[[], float]
    """Of the process that answers."""

    def ask(self) -> Any:
        return fetch(self.request.url, self.request.headers, self.request.body)


def start_ours(stack: ExitStack, policy: PolicyArgs) -> tuple[list[Contender], dict[str, Any]]:
    """`policyserve serve` with a key, and the no-op beside it in the same cluster."""
    port, key = free_port(), secrets.token_hex(16)
    config = build_config({"bench": policy}, port=port)
    config["applications"].append(
        {"name": "no-op", "route_prefix": "/no-op", "import_path": "peers:no_op"}
    )
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
    path.write_text(dump_config(config))
    command = [sys.executable, "-m", "policyserve", "serve", "--config", path]
    server = stack.enter_context(running(command, {"POLICYSERVE_API_KEYS": key}))

    base = f"http://127.0.0.1:{port}"
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    description = fetch(f"{base}/v1/policies/bench", headers)
    body = json.dumps(description["example_request"]).encode()

    def contender(name: str, route: str, application: str) -> Contender:
        request = Request(base + route, body, headers)
        return Contender(name, request, lambda: resident_mb(replicas(server, application)))

    ours = contender(OURS, "/v1/policies/bench/act", "bench")
    return [ours, contender(NO_OP, "/no-op", "no-op")], description


def start_stock(stack: ExitStack, module_folder: Path, device: str, body: bytes) -> Contender:
    port, script = free_port(), Path(__file__).with_name("peers.py")
    command = [sys.executable, script, "stock_serve", port, module_folder, device]
    server = stack.enter_context(running(command))
    request = Request(f"http://127.0.0.1:{port}/", body)
    return Contender(STOCK, request, lambda: resident_mb(replicas(server, "default")))


def fetch(url: str, headers: dict[str, str], body: bytes | None = None) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, body, headers), timeout=60) as answer:
        return json.load(answer)
