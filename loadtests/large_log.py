"""Time and peak memory of each `policyserve log` command on large logs, beside DuckDB.

Usage: python loadtests/large_log.py [DECISIONS ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from policyserve.checkpoints.sources import open_checkpoint
from policyserve.decisions.writer import DecisionLog
from policyserve.policy.batch import Batch
from policyserve.wire.tags import read_tags

SIDE_BY_SIDE, LENGTH = 1000, 100
PEER = "DuckDB: mean return by policy"
PEER_CODE = """
import sys, duckdb
steps = "select distinct policy, episode_id, step from read_parquet($1)"
rewards = "select distinct episode_id, step, reward from read_parquet($2)"
returns = f'''select policy, sum(reward) total from ({steps}) join ({rewards})
              using (episode_id, step) group by policy, episode_id'''
files = [f"{sys.argv[1]}/{kind}/*/*/*.parquet" for kind in ("decisions", "rewards")]
print(duckdb.execute(f"select policy, avg(total) from ({returns}) group by 1", files).fetchall())
"""


def write_log(folder: str, decisions: int) -> None:
    """As two replicas would, with no server: `a` and `b` take turns at a thousand episodes."""
    function = open_checkpoint("demo").build()
    rng = np.random.default_rng(0)
    sites = [read_tags({"site": f"s{i % 20:02}"}) for i in range(SIDE_BY_SIDE)]
    for wave in range(decisions // (SIDE_BY_SIDE * LENGTH)):
        episodes = [f"{wave:06}-{rng.bytes(12).hex()}" for _ in range(SIDE_BY_SIDE)]
        with closing(DecisionLog(folder, "ab"[wave % 2], function, 5, 2**28)) as log:
            for step in range(LENGTH):
                seen = rng.normal(scale=0.1, size=(SIDE_BY_SIDE, 4)).astype(np.float32)
                batch = Batch(seen, SIDE_BY_SIDE, keys=[(it, step, None) for it in episodes])
                batch.request_ids = [rng.bytes(16).hex()] * SIDE_BY_SIDE
                batch.tags = sites
                log.decide(batch)
                ending = (True, False, seen[:1]) if step == LENGTH - 1 else ()
                for episode, reward in zip(episodes, seen[:, 0].tolist(), strict=True):
                    log.rewards("request", [(episode, step, None, reward, *ending)])
        assert not any(log.dropped.values())
    print(episodes[0])


def measure(*arguments: str) -> tuple[str, float, float]:
    """Its output, CPU seconds and peak MB."""
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(sizes: list[int]) -> None:
    print(
        "| Decisions | Command | CPU seconds | Peak MB | Memory beside DuckDB |\n"
        + "|---" * 5
        + "|"
    )
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            log = str(Path(scratch, "log"))
            episode = measure(__file__, "--write", log, str(size))[0].strip()
            rows = {PEER: measure("-c", PEER_CODE, log)}
            for name, *options in (
                ("show", "--episode", episode),
                ("compare", "--baseline", "a"),
                ("report", "--by", "site", "--out", str(Path(scratch, "report.html"))),
                ("dataset", "--policy", "a", "--out", str(Path(scratch, "data"))),
                ("replay", "demo"),
            ):
                rows[name] = measure("-m", "policyserve", "log", name, log, *options, "--json")
            compared = json.loads(rows["compare"][0])["results"]
            assert sum(result["episodes"] for result in compared) * LENGTH == size
            for name, (_, seconds, peak) in rows.items():
                ratio = peak / rows[PEER][2]
                print(f"| {size:,} | {name} | {seconds:.0f} | {peak:,.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_log(sys.argv[2], int(sys.argv[3]))
    else:
        main([int(size) for size in sys.argv[1:]] or [1_000_000, 10_000_000])
