"""What the decision log costs a server, in CPU time for each action.

Each row has its own `--no-ray` server, and all are loaded at once, so that whatever else the
machine does sways them alike.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psutil
from harness.contenders import AUTH, OurServer, encode
from harness.processes import scratch
from harness.trials import JSON
from harness.workloads import MAIN
from harness.wrk import Request, require_wrk, run_wrk

from policyserve.serving.arguments import PolicyArgs

NAMED = {"observation": [0.01, 0.2, -0.03, 0.4], "episode_id": "s07-2030-01-31", "step": 17}
TAGGED = NAMED | {"tags": {"site": "s07", "region": "north", "firmware": "2.4.1"}}
ROWS = {
    "no log": (False, NAMED),
    "log": (True, NAMED),
    "no log, three tags": (False, TAGGED),
    "log, three tags": (True, TAGGED),
}
RATIOS = [
    ("log", "no log"),
    ("log, three tags", "no log, three tags"),
    ("log, three tags", "no log"),
]


def microseconds(seconds: int, server: OurServer, body: dict) -> float:
    """Rows that one round leaves waiting are written in the next, so every round pays for some."""
    process = psutil.Process(server.process.pid)
    request = Request(f"{server.url}/v1/policies/{MAIN}/act", encode(body), JSON | AUTH)
    before = sum(process.cpu_times()[:2])
    figures = run_wrk(request, 64, seconds)
    spent = sum(process.cpu_times()[:2]) - before
    if figures.refused or figures.broken or server.dropped_decisions():
        raise SystemExit("Requests failed or rows were dropped, so the figures would flatter.")
    return spent / figures.answered * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=10, help="of each round")
    args = parser.parse_args()
    require_wrk()
    with ExitStack() as stack, ThreadPoolExecutor(len(ROWS)) as threads:
        logs = [str(scratch(stack)) if logged else None for logged, _ in ROWS.values()]
        servers = [
            OurServer(stack, {MAIN: PolicyArgs(source="demo", log=log)}, on_ray=False)
            for log in logs
        ]
        measure, bodies = partial(microseconds, args.seconds), [it for _, it in ROWS.values()]
        _, *rounds = (list(threads.map(measure, servers, bodies)) for _ in range(1 + args.rounds))
    found = dict(zip(ROWS, zip(*rounds, strict=True), strict=True))
    for name, costs in found.items():
        print(f"{name}: {statistics.median(costs):.1f} µs an action")
    for ours, other in RATIOS:
        ratios = [b / a for a, b in zip(found[ours], found[other], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{ours} against {other}: {statistics.median(ratios):.2f} of the rate ({spread})")


if __name__ == "__main__":
    main()
