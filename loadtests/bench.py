"""Measure policyserve beside its peers, in turns. docs/benchmarks.md has the method."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness import footprint, plan, report, workloads
from harness.contenders import load_here
from harness.processes import DidNotStart, scratch
from harness.trials import WrongAnswer, progress, take_turns
from harness.wrk import require_wrk
from peers.servers import FIXED

import policyserve
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.serving.arguments import PolicyArgs

ROOT = Path(__file__).parents[1]
Sections = Iterator[tuple[str, str]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoint", nargs="?", default=str(ROOT / "examples" / "cartpole"))
    add("--module-id", help="default: the checkpoint's first module")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--all", action="store_true", help="also images, other callers, the footprint and jobs")
    add("--only", choices=("queries", "footprint", "rollouts"), help="one part of --all")
    add("--rows", type=_pattern, metavar="REGEX", help="only the targets and rows that match")
    add("--rounds", type=int, default=7)
    add("--seconds", type=int, default=1, help="of each measurement")
    add("--policies", type=int, default=30, help="in the footprint's larger server")
    add("--triton", type=Path, default=ROOT / ".tools" / "triton", help="its virtual environment")
    add("--plot", type=Path, metavar="FILE", help="a PNG or SVG to draw")
    add("--page", type=Path, metavar="FILE", help="a Markdown page whose tables to replace")
    args = parser.parse_args()
    if min(args.rounds, args.seconds, args.policies - 1) < 1:
        parser.error("--rounds and --seconds must be at least 1, and --policies at least 2")
    if args.rows:
        if args.page or args.all or args.only not in (None, "queries"):
            parser.error("--rows picks among the queries, so it takes no --all, --only or --page")
        args.only = "queries"
    return args


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def queries(args: argparse.Namespace, main: PolicyArgs) -> Sections:
    rows, targets = plan.select(args.rows, everything=bool(args.all or args.only))
    with ExitStack() as stack:
        ready = plan.prepare(stack, rows, main, args.triton)
        results = take_turns(ready.trials, args.rounds, args.seconds)
        if dropped := sum(server.dropped_decisions() for server in ready.servers):
            progress(f"The log dropped {dropped:,.0f} decisions, so its row flatters it")
    print(
        f"\n{args.checkpoint}: {load_here(main).runtime} on {args.device}; "
        f"{os.cpu_count()} cores, shared with the load; medians of {args.rounds} rounds of "
        f"{args.seconds} s"
    )
    yield "figures", report.figures(results)
    if ready.set_ups:
        yield "set-ups", report.table(("Peer [connections]", "Its best set-up"), ready.set_ups)
    if compared := [it for it in workloads.comparisons() if {it.ours, it.peer} <= results.keys()]:
        yield "ratios", report.ratios(results, compared)
    if targets:
        yield "targets", report.targets(results, targets)
    if args.plot:
        report.plot(results, workloads.PLOTTED, FIXED, args.plot)


def costs(args: argparse.Namespace, main: PolicyArgs) -> Sections:
    with ExitStack() as stack:
        bundle = PolicyArgs(source=str(scratch(stack) / "bundle"))
        export = [
            sys.executable,
            "-m",
            "policyserve",
            "export",
            main.source,
            "--out",
            bundle.source,
        ]
        if subprocess.run([*export, "--module-id", main.module_id], stdout=sys.stderr).returncode:
            raise SystemExit("The footprint is measured on a bundle, and this policy gives none.")
        yield "starts", footprint.start_times(main, bundle, min(args.rounds, 3))
        yield "at-rest", footprint.at_rest(bundle, args.policies)


def rollouts(args: argparse.Namespace, main: PolicyArgs) -> Sections:
    """In a process of its own, whose CPU time is the measure."""
    command = [sys.executable, ROOT / "loadtests" / "rollouts.py", "--source", main.source]
    rounds = ["--rounds", str(min(args.rounds, 3))]
    if (done := subprocess.run(command + rounds, stdout=subprocess.PIPE, text=True)).returncode:
        raise SystemExit(done.returncode)
    yield "rollouts", done.stdout.strip()


def main() -> None:
    args = parse_arguments()
    require_wrk()
    module_id = args.module_id or open_checkpoint(args.checkpoint).module_ids[0]
    policy = PolicyArgs(source=args.checkpoint, module_id=module_id, device=args.device)
    parts = {"queries": queries, "footprint": costs, "rollouts": rollouts}
    for part in [args.only] if args.only else parts if args.all else ["queries"]:
        for name, text in parts[part](args, policy):
            print(f"\n{text}", flush=True)
            if args.page:
                report.fill(args.page, name, text)


if __name__ == "__main__":
    try:
        main()
    except (policyserve.PolicyServeError, DidNotStart, WrongAnswer) as error:
        raise SystemExit(f"error: {error}") from None
