"""Time and peak memory of the `log` commands on an episode of images, and on many small files.

Usage: python loadtests/awkward_logs.py images|files [LOG]

LOG is a folder to keep the log in. If it exists, it is read as it is.
"""

import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from gymnasium.spaces import Box, Discrete
from large_log import measure

from policyserve.checkpoints.sources import open_checkpoint
from policyserve.decisions import files
from policyserve.decisions.writer import DecisionLog
from policyserve.policy.batch import Batch, PolicyOutput

FRAMES, SHAPE = 1000, (224, 224, 3)
FILES, ROWS_A_FILE = 10_000, 10


class Camera:
    """As much of a policy as the log needs."""

    version, includes, random_when_greedy = "camera", (), False
    observation_space, action_space = Box(0, 255, SHAPE, np.uint8), Discrete(2)

    def __call__(self, batch: Batch) -> PolicyOutput:
        still = np.zeros(batch.size, np.int64)
        return PolicyOutput(still, still, None, {})


def write_images(folder: str) -> None:
    """One episode of 150 MB."""
    rng = np.random.default_rng(0)
    with closing(DecisionLog(folder, "a", Camera(), 5, 2**26)) as log:
        for step in range(FRAMES):
            frame = rng.integers(100, 116, (1, *SHAPE), np.uint8)
            while log.queued_bytes > 2**25:
                time.sleep(0.01)
            log.decide(Batch(frame, 1, keys=[("drive", step, None)]))
            ending = (True, False, frame) if step == FRAMES - 1 else ()
            log.rewards("request", [("drive", step, None, 1.0, *ending)])
    assert not any(log.dropped.values())


def write_files(folder: str) -> None:
    """One-step episodes, in a pair of files for every five seconds."""
    seen = np.zeros((FILES // 2 * ROWS_A_FILE, 4), np.float32)
    with tempfile.TemporaryDirectory() as whole:
        with closing(DecisionLog(whole, "a", open_checkpoint("demo").build(), 600, 2**30)) as log:
            for number in range(len(seen)):
                log.rewards("request", [(str(number), 0, None, 1.0, True, False, seen[:1])])
            log.decide(Batch(seen, len(seen), keys=[(str(n), 0, None) for n in range(len(seen))]))
        for kind in files.COLUMNS:
            table, now = pq.read_table(sorted(Path(whole).glob(f"{kind}/*/*/*"))), datetime.now(UTC)
            for number in range(FILES // 2):
                file = Path(folder, files.file_name(kind, "a", now + timedelta(seconds=5 * number)))
                file.parent.mkdir(parents=True, exist_ok=True)
                pq.write_table(table.slice(number * ROWS_A_FILE, ROWS_A_FILE), file)


def main(what: str, kept: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        log = kept or f"{scratch}/log"
        if not Path(log).exists():
            measure(__file__, "--write", what, log)
        commands = ["compare --baseline a", "compact", "compare --baseline a"]
        if what == "images":
            commands = [
                "show --episode drive",
                f"dataset --policy a --out {scratch}/columns",
                f"dataset --policy a --out {scratch}/episodes --format episodes",
                "replay numpy:iterable",
            ]
        print("| Command | CPU seconds | Peak MB |\n|---|---|---|")
        for command in commands:
            name, *options = command.split()
            _, seconds, peak = measure("-m", "policyserve", "log", name, log, *options)
            print(f"| {command.replace(scratch, '')} | {seconds:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        {"images": write_images, "files": write_files}[sys.argv[2]](sys.argv[3])
    else:
        main(*sys.argv[1:])
