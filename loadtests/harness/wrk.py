"""Load from wrk, and its figures."""

import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

_SCRIPT = """
local file = io.open({body!r}, "rb")
wrk.method, wrk.body = "POST", file:read("*a")
{headers}
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("\\n[%d, %d, %d, %d, %d, %d]\\n", summary.requests, summary.duration,
    e.status, e.connect + e.read + e.write + e.timeout, latency:percentile(50),
    latency:percentile(99)))
end
"""


@dataclass(frozen=True)
class Request:
    url: str
    body: bytes
    headers: dict[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})


@dataclass(frozen=True)
class Figures:
    answered: int
    refused: int
    """Answers with a status of 400 or more."""
    broken: int
    """Connections that failed or timed out."""
    per_second: float
    """Of the answers that were not refused."""
    p50_ms: float
    p99_ms: float


def require_wrk() -> None:
    if not shutil.which("wrk"):
        raise SystemExit("This needs wrk on PATH: `apt install wrk` or `brew install wrk`.")


def run_wrk(request: Request, connections: int, seconds: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        body, script = Path(folder, "body"), Path(folder, "script.lua")
        body.write_bytes(request.body)
        headers = "\n".join(f"wrk.headers[{k!r}] = {v!r}" for k, v in request.headers.items())
        script.write_text(_SCRIPT.format(body=str(body), headers=headers))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"]
        printed = subprocess.check_output([*command, "-s", script, request.url], text=True)
    total, microseconds, refused, broken, p50, p99 = json.loads(printed.splitlines()[-1])
    rate = (total - refused) / microseconds * 1e6
    return Figures(total, refused, broken, rate, p50 / 1000, p99 / 1000)
