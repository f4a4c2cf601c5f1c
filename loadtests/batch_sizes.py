"""Actions a second by batch size, on a device and on the CPU, in one process with no server.

Without a source it takes the CartPole example, and RLlib's default CNN for Atari frames.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from statistics import median
from time import perf_counter

from harness.report import table

import policyserve
from policyserve import nests, spaces

HERE = Path(__file__).parent
BATCHES = {str(size): [size] for size in (1, 16, 64, 256)} | {"mixed": [3, 40, 1, 17, 9, 64, 26]}
"""A server's batches are mixed."""
ROUNDS = 3


def rate(policy: policyserve.Policy, sizes: Sequence[int], seconds: float) -> float:
    examples = spaces.examples(policy.observation_space, max(sizes), 0)
    batches = [[nests.take(examples, row) for row in range(size)] for size in sizes]
    for batch in batches:  # a device plans each size at its first pass
        policy.act_batch(batch)
    actions, started, turns = 0, perf_counter(), cycle(batches)
    while (elapsed := perf_counter() - started) < seconds or not actions:
        policy.act_batch(batch := next(turns))
        actions += len(batch)
    return actions / elapsed


def measure(source: str, device: str, seconds: float) -> str:
    rows = []
    cpu = policyserve.load(source, device="cpu")
    for runtime in ("torch", "onnx"):
        try:
            policy = policyserve.load(source, device=device, runtime=runtime)
        except policyserve.PolicyServeError as error:
            print(f"Left out {runtime}. {error}", file=sys.stderr)
            continue
        for name, sizes in BATCHES.items():
            pairs = [[rate(it, sizes, seconds) for it in (policy, cpu)] for _ in range(ROUNDS)]
            rates = (f"{median(column):,.0f}" for column in zip(*pairs, strict=True))
            rows.append((runtime, name, *rates, f"{median(a / b for a, b in pairs):.2f}"))
    if not rows:
        sys.exit(f"{source} does not run on {device}.")
    return table(
        ("Runtime", "Batch", f"On {device}", f"CPU in {cpu.runtime}", "Times as fast"), rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SOURCE")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each measurement")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sources = {source: source for source in args.sources}
        if not sources:
            subprocess.run([sys.executable, HERE / "image_policy.py", folder], check=True)
            sources = {"CartPole": str(HERE.parent / "examples/cartpole"), "Atari frames": folder}
        for name, source in sources.items():
            print(f"\nActions a second of {name}\n\n{measure(source, args.device, args.seconds)}")


if __name__ == "__main__":
    try:
        main()
    except policyserve.PolicyServeError as error:
        sys.exit(str(error))
