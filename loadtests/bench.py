"""Measure policyserve beside its peers, in turns. docs/benchmarks.md has the method."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

import bench_report
import workloads
from contenders import OurServer
from processes import DidNotStart
from trials import WrongAnswer, progress, take_turns
from workloads import MAIN, Plan
from wrk import require_wrk

import policyserve
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.serving.arguments import PolicyArgs

DEMO_CHECKPOINT = Path(__file__).parents[1] / "examples" / "cartpole"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default=str(DEMO_CHECKPOINT))
    parser.add_argument("--module-id", help="default: the checkpoint's first module")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--all",
        action="store_true",
        help="every peer and protocol; the checkpoint must act rightly as a bare RLModule",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="of each measurement")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a PNG or SVG to draw")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    require_wrk()
    checkpoint = open_checkpoint(args.checkpoint)
    module_id = args.module_id or checkpoint.module_ids[0]
    module = Path(checkpoint.location.path, "learner_group", "learner", "rl_module", module_id)
    policies = {MAIN: PolicyArgs(source=args.checkpoint, module_id=module_id, device=args.device)}

    with ExitStack() as stack:
        progress("Starting the servers")
        if args.all:
            policies |= workloads.other_policies(stack, args.device)
        server, plan = OurServer(stack, policies), Plan()
        workloads.against_serve(plan, stack, server, module)
        if args.all:
            workloads.against_other_servers(plan, stack, server, module)
            workloads.recurrent(plan, server)
            workloads.batches(plan, server)
            workloads.images(plan, server)
            workloads.in_process(plan, server, module)
        served, memory = server.describe(MAIN), [server.memory_mb(MAIN)]
        results = take_turns(
            plan.trials, args.rounds, args.seconds, lambda: memory.append(server.memory_mb(MAIN))
        )

    print(
        f"\n{args.checkpoint}: {served['algorithm']}, {served['runtime']} on {served['device']}; "
        f"{os.cpu_count()} cores, shared with the load; medians of {args.rounds} rounds of "
        f"{args.seconds} s"
    )
    bench_report.print_figures(results)
    bench_report.print_ratios(results, plan.comparisons)
    sizes = ", ".join(f"{size:.0f}" for size in memory)
    print(f"The replica's resident MB, after warm-up and after each round: {sizes}")
    if args.plot:
        bench_report.plot(results, args.plot)


if __name__ == "__main__":
    try:
        main()
    except (policyserve.PolicyServeError, DidNotStart, WrongAnswer) as error:
        raise SystemExit(f"error: {error}") from None
