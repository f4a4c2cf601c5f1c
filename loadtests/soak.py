"""Send one replica millions of requests, and print its memory as they go. Exits 1 if it grows."""

import argparse
from contextlib import ExitStack

from harness.contenders import OurServer
from harness.processes import scratch
from harness.report import table
from harness.trials import progress
from harness.wrk import require_wrk

from policyserve.serving.arguments import PolicyArgs

_MOST_GROWTH_MB = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="demo")
    parser.add_argument("--requests", type=int, default=5_000_000)
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--log", action="store_true", help="keep a decision log")
    args = parser.parse_args()
    require_wrk()
    with ExitStack() as stack:
        policy = PolicyArgs(source=args.source, log=str(scratch(stack)) if args.log else None)
        server = OurServer(stack, {"main": policy}, on_ray=not args.no_ray)
        trial, answered, sizes = server.act("policyserve", "main").trial(64), 0, []
        for fifth in range(1, 6):
            while answered < args.requests * fifth / 5:
                answered += trial.run(5).answered
            sizes.append((answered, server.memory_mb("main")))
            progress(f"{answered:,} requests, {sizes[-1][1]:.1f} MB")
    print(table(("Requests", "Resident MB"), [(f"{n:,}", f"{mb:.1f}") for n, mb in sizes]))
    first, last = sizes[0][1], sizes[-1][1]
    if last - first > _MOST_GROWTH_MB:
        raise SystemExit(f"The replica grew by {last - first:.0f} MB after its warm-up.")


if __name__ == "__main__":
    main()
