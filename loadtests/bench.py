"""Measure policyserve beside its peers, in turns. docs/benchmarks.md has the method."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness import footprint, report, workloads
from harness.contenders import OurServer
from harness.processes import DidNotStart, scratch
from harness.trials import WrongAnswer, progress, take_turns
from harness.workloads import LOGGED, MAIN, NO_RAY, ON_RAY, Plan
from harness.wrk import require_wrk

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
    add("--all", action="store_true", help="also other policies, protocols, and the footprint")
    add("--only", choices=("queries", "footprint"), help="one half of --all")
    add("--rounds", type=int, default=5)
    add("--seconds", type=int, default=2, help="of each measurement")
    add("--policies", type=int, default=30, help="in the footprint's larger server")
    add("--triton", type=Path, default=ROOT / ".tools" / "triton", help="its virtual environment")
    add("--plot", type=Path, metavar="FILE", help="a PNG or SVG to draw")
    add("--page", type=Path, metavar="FILE", help="a Markdown page whose tables to replace")
    args = parser.parse_args()
    if min(args.rounds, args.seconds, args.policies - 1) < 1:
        parser.error("--rounds and --seconds must be at least 1, and --policies at least 2")
    return args


def queries(args: argparse.Namespace, main: PolicyArgs) -> Sections:
    everything = args.all or args.only
    with ExitStack() as stack:
        progress("Starting the servers")
        policies = {MAIN: main, LOGGED: main.model_copy(update={"log": str(scratch(stack))})}
        others = workloads.other_policies(stack, args.device) if everything else {}
        server, plan = OurServer(stack, policies | others), Plan()
        workloads.queries(plan, ON_RAY, server)
        workloads.queries(plan, NO_RAY, OurServer(stack, policies, on_ray=False))
        workloads.against_peers(plan, stack, server.local[MAIN], args.triton)
        workloads.batches(plan, server)
        if everything:
            workloads.recurrent(plan, server)
            workloads.images(plan, server)
            workloads.one_caller(plan, stack, server)
        served = server.describe(MAIN)
        results = take_turns(plan.trials, args.rounds, args.seconds)
        if dropped := server.dropped_decisions():
            progress(f"The log dropped {dropped:,.0f} decisions, so its row flatters it")
    print(
        f"\n{args.checkpoint}: {served['algorithm']}, {served['runtime']} on {served['device']}; "
        f"{os.cpu_count()} cores, shared with the load; medians of {args.rounds} rounds of "
        f"{args.seconds} s"
    )
    yield "figures", report.figures(results)
    yield "ratios", report.ratios(results, plan.comparisons)
    yield "set-ups", report.table(("Peer [connections]", "Its best set-up"), plan.set_ups)
    if args.plot:
        report.plot(results, plan.plotted, args.plot)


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


def main() -> None:
    args = parse_arguments()
    require_wrk()
    module_id = args.module_id or open_checkpoint(args.checkpoint).module_ids[0]
    policy = PolicyArgs(source=args.checkpoint, module_id=module_id, device=args.device)
    halves = {"queries": queries, "footprint": costs}
    for half in [args.only] if args.only else list(halves)[: 1 + args.all]:
        for name, text in halves[half](args, policy):
            print(f"\n{text}", flush=True)
            if args.page:
                report.fill(args.page, name, text)


if __name__ == "__main__":
    try:
        main()
    except (policyserve.PolicyServeError, DidNotStart, WrongAnswer) as error:
        raise SystemExit(f"error: {error}") from None
