"""How often `log report` finds a fault at one site, and how often it alarms with nothing wrong.

Usage: python loadtests/drift.py [RUNS]
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from decisions import fleets

LOGS = [(20, 14), (20, 4), (20, 1), (1, 14), (1, 4)]
"""Sites and days."""


def main(runs: int) -> None:
    rng = np.random.default_rng(0)
    references = {"Own past": None, "Filter": fleets.moments_of_training(rng)}
    print(f"| Of {runs} logs | {' | '.join(references)} |\n|---|---|---|")
    for sites, days in LOGS:
        alarms, causes = Counter(), Counter()
        for _ in range(runs):
            seen = fleets.steady(rng, sites, days)
            for name, moments in references.items():
                found = fleets.drift_in(seen, moments=moments)
                alarms[name] += bool(found)
                causes.update({f"{fleets.NAMES[it.column]} {it.kind}" for it in found})
        cells = " | ".join(str(alarms[name]) for name in references)
        print(f"| False alarms, sites: {sites}, days: {days} | {cells} |", *causes.items())
    for fault in fleets.FAULTS:
        cells = []
        for moments in references.values():
            found = [fleets.catches(rng, fault, moments) for _ in range(runs)]
            hours = [steps / 4 for steps in found if steps is not None]
            cells.append(f"{len(hours)}, dated within {np.percentile(hours, 90):.1f} h")
        print(f"| Found: {fault} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)
