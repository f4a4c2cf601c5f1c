"""Single JSON queries against policyserve and its peers, taking turns in one run."""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from contenders import NO_OP, OURS, STOCK, Contender, start_ours, start_stock
from processes import DidNotStart
from rich import box
from rich.console import Console
from rich.table import Table
from wrk import Figures, require_wrk, run_wrk

import policyserve
from policyserve import nests
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.serving.arguments import PolicyArgs

DEMO_CHECKPOINT = Path(__file__).parents[1] / "examples" / "cartpole"
CONNECTIONS = (1, 64)
TARGETS = {STOCK: 15, NO_OP: 0.6}
"""Our requests a second over the peer's, at 64 connections."""

Results = dict[tuple[str, int], list[Figures]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default=str(DEMO_CHECKPOINT))
    parser.add_argument("--module-id", help="default: the checkpoint's first module")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5, help="of each measurement")
    args = parser.parse_args()
    require_wrk()
    checkpoint = open_checkpoint(args.checkpoint)
    module_id = args.module_id or checkpoint.module_ids[0]
    policy = PolicyArgs(source=args.checkpoint, module_id=module_id, device=args.device)

    with ExitStack() as stack:
        progress("Starting the servers")
        contenders, description = start_ours(stack, policy)
        check_answer(contenders[0], policy, description["example_request"])
        contenders += stock_if_able(stack, Path(checkpoint.location.path), policy, contenders[0])
        results, memory = measure(contenders, args.rounds, args.seconds)
    print(
        f"\n{args.checkpoint}: {description['algorithm']}, {description['runtime']} on "
        f"{description['device']}; {os.cpu_count()} cores, shared with wrk; "
        f"medians of {args.rounds} rounds of {args.seconds} s"
    )
    report(results, memory)


def check_answer(ours: Contender, policy: PolicyArgs, request: dict[str, Any]) -> None:
    local = policyserve.load(policy.source, module_id=policy.module_id, device="cpu")
    expected = nests.to_plain(local.act(**request).action)
    if not same(served := ours.ask()["action"], expected):
        raise SystemExit(f"The server's action is {served}, but the checkpoint's is {expected}.")


def same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(same(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(np.isclose(one, other, rtol=1e-4, atol=1e-4))


def stock_if_able(
    stack: ExitStack, checkpoint: Path, policy: PolicyArgs, ours: Contender
) -> list[Contender]:
    """The bare RLModule cannot take the raw observations of every policy."""
    folder = checkpoint / "learner_group" / "learner" / "rl_module" / str(policy.module_id)
    if not folder.is_dir():
        progress(f"Leaving out {STOCK}: there is no RLModule at {folder}")
        return []
    with ExitStack() as attempt:
        try:
            stock = start_stock(attempt, folder, policy.device, ours.request.body)
            action = stock.ask()["action"]
        except (DidNotStart, OSError) as error:
            progress(f"Leaving out {STOCK}, which fails here: {str(error).splitlines()[-1]}")
            return []
        if not same(action, right := ours.ask()["action"]):
            progress(f"{STOCK} gives the wrong action here: {action}, where RLlib gives {right}")
        stack.push(attempt.pop_all())
        return [stock]


def measure(
    contenders: list[Contender], rounds: int, seconds: int
) -> tuple[Results, dict[str, list[float]]]:
    results: Results = defaultdict(list)
    memory = {}
    for contender in contenders:
        run_wrk(contender.request, max(CONNECTIONS), seconds=3)  # warm-up
        memory[contender.name] = [contender.memory_mb()]
    for number in range(rounds):
        progress(f"Round {number + 1} of {rounds}")
        for connections in CONNECTIONS:
            for contender in contenders:
                figures = run_wrk(contender.request, connections, seconds)
                if figures.refused or figures.broken:
                    raise SystemExit(f"{contender.name} failed requests: {figures}")
                results[contender.name, connections].append(figures)
                contender.ask()  # it waits behind whatever wrk left in the queue
        for contender in contenders:
            memory[contender.name].append(contender.memory_mb())
    return results, memory


def report(results: Results, memory: dict[str, list[float]]) -> None:
    def median(name: str, connections: int, figure: str) -> float:
        return statistics.median(getattr(run, figure) for run in results[name, connections])

    columns = ("server", "connections", "requests/s", "range", "p50 ms", "p99 ms")
    table = Table(*columns, box=box.MARKDOWN)
    for (name, connections), runs in results.items():
        rates = [run.per_second for run in runs]
        table.add_row(
            name,
            str(connections),
            f"{statistics.median(rates):,.0f}",
            f"{min(rates):,.0f}-{max(rates):,.0f}",
            f"{median(name, connections, 'p50_ms'):.2f}",
            f"{median(name, connections, 'p99_ms'):.2f}",
        )
    Console(width=120).print(table)
    for peer, target in TARGETS.items():
        if (peer, 64) in results:
            ratio = median(OURS, 64, "per_second") / median(peer, 64, "per_second")
            verdict = "met" if ratio >= target else "MISSED"
            print(f"{ratio:5.2f} times {peer} (target {target}: {verdict})")
    print("\nA replica's resident memory in MB, after warm-up and after each round:")
    for name, sizes in memory.items():
        print(f"  {name}: {', '.join(f'{size:.0f}' for size in sizes)}")


def progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        main()
    except (policyserve.PolicyServeError, DidNotStart) as error:
        raise SystemExit(f"error: {error}") from None
