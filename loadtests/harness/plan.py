"""From the rows that were asked for to their trials, starting only the servers that they need."""

import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from peers.servers import Peers, SetUps, bare_graph
from untrained import untrained_agents, untrained_policy

from harness import workloads
from harness.contenders import OurServer, load_here
from harness.processes import scratch
from harness.report import Target
from harness.trials import Endpoint, LeftOut, Trial, progress
from harness.workloads import AGENTS, IMAGES, LOGGED, MAIN, ON_RAY, RECURRENT, OurRow, PeerRow, Row
from policyserve.serving.arguments import PolicyArgs

_FINALISTS, _FINAL_ROUNDS = 2, 2


@dataclass
class Plan:
    trials: list[Trial]
    servers: Collection[OurServer]
    set_ups: list[tuple[str, str]]
    """The one that was chosen for each of the peers' rows."""


def select(pattern: re.Pattern[str] | None, everything: bool) -> tuple[list[Row], list[Target]]:
    """A pattern picks the rows whose name it matches, and both rows of each such target."""
    rows, targets = list(workloads.rows(everything or bool(pattern))), list(workloads.targets())
    if pattern is None:
        return rows, targets
    names = {row.name for row in rows if pattern.search(row.name)}
    names |= {row for it in targets if pattern.search(it.name) for row in (it.ours, it.other)}
    if not names:
        known = "\n".join(f"  {it.name}" for it in (*targets, *rows))
        raise SystemExit(f"error: --rows matches none of these targets and rows:\n{known}")
    return (
        [row for row in rows if row.name in names],
        [target for target in targets if {target.ours, target.other} <= names],
    )


def prepare(stack: ExitStack, rows: Sequence[Row], main: PolicyArgs, triton: Path) -> Plan:
    ours = [row for row in rows if isinstance(row, OurRow)]
    folder = scratch(stack)
    peers = [row for row in rows if isinstance(row, PeerRow)]
    trials, set_ups = _peers(stack, peers, main, triton) if peers else ({}, [])
    policy_ids = dict.fromkeys(row.policy_id for row in ours)
    policies = {it: _policy(it, main, folder / it) for it in policy_ids}
    servers = {}
    for name in dict.fromkeys(row.server for row in ours):
        progress(f"Starting {name}")
        needed = {row.policy_id: policies[row.policy_id] for row in ours if row.server == name}
        servers[name] = OurServer(stack, needed, on_ray=name == ON_RAY)
    for row in ours:
        try:
            trials[row.name] = row.prepare(servers[row.server], row.name, row.policy_id)
        except LeftOut as why:
            progress(f"Leaving out {row.name}: {why}")
    in_order = [replace(trials[row.name], name=row.name) for row in rows if row.name in trials]
    return Plan(in_order, servers.values(), set_ups)


def _policy(policy_id: str, main: PolicyArgs, folder: Path) -> PolicyArgs:
    """The others are untrained, which costs the same, and have RLlib's default networks."""
    if policy_id in (MAIN, LOGGED):
        return main.model_copy(update={"log": str(folder) if policy_id == LOGGED else None})
    progress(f"Making the policy {policy_id!r}")
    if policy_id == IMAGES:
        script = Path(__file__).parents[1] / "image_policy.py"
        subprocess.run([sys.executable, script, folder], check=True, capture_output=True)
    make = {
        RECURRENT: lambda: untrained_policy(folder, seed=0, use_lstm=True),
        AGENTS: lambda: untrained_agents(folder),
        IMAGES: lambda: PolicyArgs(source=str(folder)),
    }
    return make[policy_id]().model_copy(update={"device": main.device})


def _peers(
    stack: ExitStack, rows: Sequence[PeerRow], main: PolicyArgs, triton: Path
) -> tuple[dict[str, Trial], list[tuple[str, str]]]:
    trials, chosen, policy = {}, [], load_here(main)
    if bare_graph(policy) is None or len(policy.observation_space.shape) != 1:
        progress("Leaving out the peers, which need an ONNX graph that takes one vector")
        return trials, chosen
    peers = Peers(scratch(stack), MAIN, policy, triton)
    for peer in dict.fromkeys(row.peer for row in rows):
        if not (set_ups := peers.set_ups(peer)):
            progress(f"Leaving out {peer}, which is not installed")
            continue
        progress(f"Tuning {peer}")
        for row, (name, endpoint) in _tune(stack, set_ups, [r for r in rows if r.peer == peer]):
            trials[row.name] = endpoint.trial(row.connections)
            chosen.append((row.name, name))
    return trials, chosen


def _tune(
    stack: ExitStack, set_ups: SetUps, rows: Sequence[PeerRow]
) -> list[tuple[PeerRow, tuple[str, Endpoint]]]:
    """The best set-up for each row. The others are stopped, or their idling would slow the rest."""
    stacks = {name: stack.enter_context(ExitStack()) for name in set_ups}
    started = {name: start(stacks[name]) for name, start in set_ups.items()}
    best = {row: _best({n: it[row.binary] for n, it in started.items()}, row) for row in rows}
    for name in started.keys() - best.values():
        stacks[name].close()
    for row, name in best.items():
        if row.connections > 1:
            started[name][row.binary].check_under_load()
    return [(row, (name, started[name][row.binary])) for row, name in best.items()]


def _best(endpoints: dict[str, Endpoint], row: PeerRow) -> str:
    """Each runs for a second. Rates are noisy, so the fastest then run again in turns."""
    trials = {name: endpoint.trial(row.connections) for name, endpoint in endpoints.items()}
    if row.connections == 1:
        return min(trials, key=lambda name: trials[name].run(1).p50_ms)
    rates = {name: [trial.run(1).per_second] for name, trial in trials.items()}
    finalists = sorted(rates, key=rates.__getitem__)[-_FINALISTS:]
    for name in finalists * _FINAL_ROUNDS:
        rates[name].append(trials[name].run(1).per_second)
    return max(finalists, key=lambda name: median(rates[name]))
