"""What a server costs when it is not answering: time to start, idle CPU, and memory."""

import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median

import psutil

import policyserve
from harness.contenders import OurServer, encode
from harness.processes import running
from harness.report import table
from harness.trials import JSON, fetch, progress
from policyserve import spaces
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.modes import free_port

_NO_OP = "A Ray Serve application that does nothing"
_SETTLE_S, _IDLE_S = 5, 10


def start_times(checkpoint: PolicyArgs, bundle: PolicyArgs, rounds: int) -> str:
    """From the command to the first answer."""
    space = policyserve.load(bundle.source).observation_space
    body = encode({"observations": spaces.examples(space, 1), "states": None})
    serve = [sys.executable, "-m", "policyserve", "serve"]
    module = ["--module-id", checkpoint.module_id]
    commands = {
        _NO_OP: [sys.executable, "-m", "peers.no_op"],
        "`serve CHECKPOINT`": [*serve, checkpoint.source, *module, "--port"],
        "`serve BUNDLE`": [*serve, bundle.source, "--port"],
        "`serve --no-ray BUNDLE`": [*serve, "--no-ray", bundle.source, "--port"],
    }
    seconds = defaultdict(list)
    for number in range(rounds):
        progress(f"Starts, round {number + 1} of {rounds}")
        for name, command in commands.items():
            port, start = free_port(), time.monotonic()
            url = f"http://127.0.0.1:{port}/v1/policies/default/act_batch"
            with running([*command, port], {}, partial(fetch, url, JSON, body)):
                seconds[name].append(time.monotonic() - start)
    rows = [
        (name, f"{median(seen):.1f}", f"{median(seen) / median(seconds[_NO_OP]):.2f}")
        for name, seen in seconds.items()
    ]
    return table(("Command", "Seconds to the first action", "Over the first row"), rows)


def at_rest(bundle: PolicyArgs, many: int) -> str:
    """Of all the server's processes. Memory is their proportional set size."""
    rows = []
    for name, on_ray in (("On Ray Serve", True), ("With `--no-ray`", False)):
        cpu, memory = [], []
        for count in (1, many):
            progress(f"{name}, {count} idle policies")
            with ExitStack() as stack:
                server = OurServer(stack, {f"p{i}": bundle for i in range(count)}, on_ray)
                time.sleep(_SETTLE_S)
                family = [server.process, *server.process.children(recursive=True)]
                before = _cpu_seconds(family)
                time.sleep(_IDLE_S)
                used = sum(now - before[it] for it, now in _cpu_seconds(family).items())
                cpu.append(f"{used / _IDLE_S:.0%}")
                memory.append(sum(_megabytes(it) for it in family))
        further = (memory[1] - memory[0]) / (many - 1)
        rows.append((name, *cpu, f"{memory[0]:,.0f}", f"{further:,.0f}"))
    columns = "Idle CPU, one policy", f"{many} policies", "MB, one policy", "Each further policy"
    return table(("Server", *columns), rows)


def _cpu_seconds(processes: list[psutil.Process]) -> dict[psutil.Process, float]:
    seconds = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds[process] = sum(process.cpu_times()[:2])
    return seconds


def _megabytes(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_full_info()
        return getattr(memory, "pss", memory.uss) / 2**20
    return 0
