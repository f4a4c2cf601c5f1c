"""Send a server millions of requests, asked in every way at once. Exits 1 if its memory grows."""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import psutil
from harness import callers
from harness.contenders import ALIAS, OurServer
from harness.processes import DidNotStart, replicas, resident_mb, scratch
from harness.report import table
from harness.trials import LeftOut, Trial, WrongAnswer, progress
from harness.workloads import AGENTS, MAIN
from harness.wrk import require_wrk
from untrained import untrained_agents

from policyserve.serving.arguments import PolicyArgs

WAYS = "act", "v2", "alias", "streams", "act_agents"
_CONNECTIONS, _SECONDS, _MOST_GROWTH_MB = 64, 5, 10


def trials(server: OurServer, ways: list[str]) -> dict[str, Trial]:
    """The connections are shared out evenly, so a slow way gets fewer of the requests."""
    found, each = {}, _CONNECTIONS // len(ways)
    if "act" in ways:
        found["act"] = server.act("act", MAIN).trial(each)
    if "v2" in ways:
        for name, binary in (("/v2 JSON", False), ("/v2 binary", True)):
            found[name] = server.infer(name, MAIN, binary).trial(each // 2)
    if "alias" in ways:  # the only way whose requests cross the gateway
        direct = server.infer("/v2 by an alias", MAIN, binary=True)
        url = direct.url.replace(f"/{MAIN}/", f"/{ALIAS}/")
        found[direct.name] = replace(direct, url=url).trial(each)
    if "streams" in ways:
        found["streams"] = callers.trial(server.act("streams", MAIN), each, stream=True)
    if "act_agents" in ways:
        found["act_agents"] = server.act_agents("act_agents", AGENTS).trial(each)
    return found


def watched(server: OurServer, policy_ids: list[str]) -> dict[str, psutil.Process]:
    """On Ray. Holding each process means that one which is replaced cannot pass for level."""
    names = {f"Replica of {name}": name for name in policy_ids} | {"Gateway": "_gateway"}
    return {title: replicas(server.process, name)[0] for title, name in names.items()}


def soak(args: argparse.Namespace, stack: ExitStack) -> None:
    ways, folder = list(dict.fromkeys(args.ways)), scratch(stack)
    policies = {MAIN: PolicyArgs(source=args.source)}
    if "act_agents" in ways:
        policies[AGENTS] = untrained_agents(folder / AGENTS)
    if args.log:
        log = {"log": str(folder / "log")}
        policies = {name: it.model_copy(update=log) for name, it in policies.items()}
    server = OurServer(stack, policies, on_ray=not args.no_ray)
    processes = {"Server": server.process} if args.no_ray else watched(server, list(policies))
    loads, answered, rows, sizes = trials(server, ways), Counter(), [], []
    threads = stack.enter_context(ThreadPoolExecutor(len(loads)))
    for fifth in range(1, 6):
        while answered.total() < args.requests * fifth / 5:
            runs = {name: threads.submit(it.run, _SECONDS) for name, it in loads.items()}
            answered.update({name: run.result().answered for name, run in runs.items()})
        sizes.append([resident_mb([process]) for process in processes.values()])
        rows.append([f"{answered.total():,}", *(f"{size:.1f}" for size in sizes[-1])])
        progress(f"{rows[-1][0]} requests, {' and '.join(rows[-1][1:])} MB")
    print(table(("Requests", *(f"{name}, MB" for name in processes)), rows), "\n")
    print(table(("Way", "Requests"), [(name, f"{count:,}") for name, count in answered.items()]))
    grown = [
        f"{name} grew by {last - first:.0f} MB after its warm-up."
        for name, first, last in zip(processes, sizes[0], sizes[-1], strict=True)
        if last - first > _MOST_GROWTH_MB
    ]
    if grown:
        raise SystemExit("\n".join(grown))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="demo")
    parser.add_argument("--requests", type=int, default=5_000_000)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="default: all")
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--log", action="store_true", help="keep a decision log")
    args = parser.parse_args()
    require_wrk()
    try:
        with ExitStack() as stack:
            soak(args, stack)
    except LeftOut as why:
        raise SystemExit(f"error: {why}. Leave it out with --ways.") from None
    except (DidNotStart, WrongAnswer, psutil.NoSuchProcess) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
