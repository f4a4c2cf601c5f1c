"""What a job makes of simulators that wait, and what a step in a trivial one costs us. Needs cc."""

import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from harness.report import table

import policyserve

SOURCE = Path(__file__).parent / "peers" / "simulator.c"
ROUNDS = 3


def run(program: Path, wait_us: int, jitter_us: int, width: int, episodes: int) -> list[float]:
    """Steps a second, and our CPU microseconds a step, of a whole job with its probe and starts."""
    began, used = time.perf_counter(), time.process_time()
    env = f"exec:{program} {wait_us} {jitter_us}"
    summary = policyserve.evaluate("demo", env=env, envs_per_worker=width, episodes=episodes)
    steps = summary["results"][0]["steps"]
    return [steps / (time.perf_counter() - began), 1e6 * (time.process_time() - used) / steps]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "simulator")
        subprocess.run(["cc", "-O2", SOURCE, "-o", program], check=True)
        run(program, 0, 0, 1, 1)  # imports
        rows = []
        for name, jitter in (("5 ms", 0), ("0 to 10 ms", 5000)):
            pairs = [
                [run(program, 5000, jitter, width, 8 * width)[0] for width in (1, 16)]
                for _ in range(ROUNDS)
            ]
            one, many = (f"{median(rates):,.0f}" for rates in zip(*pairs, strict=True))
            rows.append((name, one, many, f"{median(b / a for a, b in pairs):.1f}"))
        print(table(("A step waits", "Steps a second with 1", "With 16", "Ratio"), rows), "\n")
        costs = [
            (str(width), f"{median(run(program, 0, 0, width, 256)[1] for _ in range(ROUNDS)):.0f}")
            for width in (1, 4, 16)
        ]
        print(table(("Trivial simulators", "Our CPU microseconds a step"), costs))


if __name__ == "__main__":
    main()
