"""Release a policy under a new ID again and again, and print the memory. Exits 1 if it grows."""

import argparse
import sys
import time
from contextlib import ExitStack, suppress

import psutil
from harness.processes import running, scratch
from harness.report import table
from harness.trials import progress

import policyserve
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config, dump_config
from policyserve.serving.launcher.modes import free_port

_MOST_GROWTH = 1.15
_WARM_UP = 5
_RELEASE_S = 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="demo", help="a large one shows the most")
    parser.add_argument("--releases", type=int, default=50)
    parser.add_argument("--no-ray", action="store_true")
    args = parser.parse_args()
    with ExitStack() as stack:
        path, port, sizes = scratch(stack) / "config.yaml", free_port(), []

        def release(number: int) -> None:
            config = build_config({f"v{number}": PolicyArgs(source=args.source)}, port=port)
            path.write_text(dump_config(config) + "...\n")

        release(0)
        command = [sys.executable, "-m", "policyserve", "serve", "--config", path]
        server = stack.enter_context(running(command + ["--no-ray"] * args.no_ray, {}))
        for number in range(1, args.releases + 1):
            release(number)
            client = stack.enter_context(policyserve.Client(f"http://127.0.0.1:{port}"))
            _call_once_alone(client, f"v{number}")  # its connection stays open
            time.sleep(1)
            sizes.append(_memory_mb(server))
            progress(f"release {number}, {sizes[-1]:.0f} MB")
    rows = [(str(at + 1), f"{mb:.0f}") for at, mb in enumerate(sizes) if (at + 1) % _WARM_UP == 0]
    print(table(("Release", "Resident MB"), rows))
    # The least of several, since Ray's workers come and go.
    first, last = min(sizes[_WARM_UP : 2 * _WARM_UP] or sizes), min(sizes[-_WARM_UP:])
    if last > _MOST_GROWTH * first:
        raise SystemExit(f"The server grew from {first:.0f} MB to {last:.0f} MB.")


def _call_once_alone(client: policyserve.Client, name: str) -> None:
    ends = time.monotonic() + _RELEASE_S
    while time.monotonic() < ends:
        with suppress(policyserve.PolicyServeError):
            if [(it["id"], it["ready"]) for it in client.policies()] == [(name, True)]:
                policy = client.policy(name)
                policy.act(policy.observation_space.sample(), state=None)
                return
        time.sleep(0.2)
    raise SystemExit(f"{name} was not served within {_RELEASE_S} s.")


def _memory_mb(server: psutil.Process) -> float:
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20


if __name__ == "__main__":
    main()
