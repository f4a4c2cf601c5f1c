"""What the decision log costs a server, in CPU time, which other work on the machine sways less."""

import argparse
import statistics
import time
from contextlib import ExitStack

import psutil
from harness.contenders import OurServer, encode
from harness.processes import replicas, scratch
from harness.workloads import LOGGED, MAIN
from harness.wrk import Request, require_wrk, run_wrk

from policyserve.serving.arguments import PolicyArgs

FLUSH_S = 0.5
PLAIN = {"observation": [0.01, 0.2, -0.03, 0.4]}
NAMED = PLAIN | {"episode_id": "s07-2030-01-31", "step": 17}
TAGGED = NAMED | {"tags": {"site": "s07", "region": "north", "firmware": "2.4.1"}}
ROWS = {
    "no log": (MAIN, NAMED),
    "log": (LOGGED, NAMED),
    "no log, three tags": (MAIN, TAGGED),
    "log, three tags": (LOGGED, TAGGED),
}
RATIOS = [
    ("log", "no log"),
    ("log, three tags", "no log, three tags"),
    ("log, three tags", "no log"),
]


def microseconds(
    server: OurServer, on_ray: bool, policy_id: str, body: dict, seconds: int
) -> float:
    """Of the replica's CPU for each action, up to when its rows have been written."""
    [process] = replicas(server.process, policy_id) if on_ray else [server.process]
    process = psutil.Process(process.pid)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {server.key}"}
    request = Request(f"{server.url}/v1/policies/{policy_id}/act", encode(body), headers)
    before = sum(process.cpu_times()[:2])
    figures = run_wrk(request, 64, seconds)
    time.sleep(2 * FLUSH_S)
    if figures.refused or figures.broken or server.dropped_decisions():
        raise SystemExit("Requests failed or rows were dropped, so the figures would flatter.")
    return (sum(process.cpu_times()[:2]) - before) / figures.answered * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of each measurement")
    args = parser.parse_args()
    require_wrk()
    found: dict[str, list[float]] = {name: [] for name in ROWS}
    with ExitStack() as stack:
        logged = PolicyArgs(source="demo", log=str(scratch(stack)), log_flush_s=FLUSH_S)
        policies = {MAIN: PolicyArgs(source="demo"), LOGGED: logged}
        server = OurServer(stack, policies, on_ray=not args.no_ray)
        for policy_id in policies:  # to warm up
            microseconds(server, not args.no_ray, policy_id, TAGGED, 1)
        for _ in range(args.rounds):
            for name, row in ROWS.items():
                found[name].append(microseconds(server, not args.no_ray, *row, args.seconds))
    for name, costs in found.items():
        print(f"{name}: {statistics.median(costs):.1f} µs an action")
    for ours, other in RATIOS:
        ratios = [b / a for a, b in zip(found[ours], found[other], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{ours} against {other}: {statistics.median(ratios):.2f} of the rate ({spread})")


if __name__ == "__main__":
    main()
