"""The arguments of `evaluate` and `rollout`, and how both run and report a job."""

import argparse
import ctypes
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from policyserve.cli.options import (
    SOURCE_HELP,
    add_source_options,
    by_name,
    positive_int,
    source_arguments,
)

if TYPE_CHECKING:
    from policyserve.jobs.report.results import Summary

PLAYER_HELP = f"{SOURCE_HELP}; `random`; or a rule, as module:function or module:Class"


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--min-return", type=_finite, metavar="X", help="exit with 1 if a mean return is below X"
    )
    parser.add_argument(
        "--video", action="store_true", help="put the best and worst episodes in the report"
    )
    add = parser.add_argument_group("conditions and measures; each may be repeated").add_argument
    add(
        "--scenario",
        action="append",
        metavar="NAME=JSON",
        help="play with this merged over the env's config",
    )
    add(
        "--info",
        action="append",
        metavar="KEY[:sum|mean|last|max]",
        help="measure this key of each step's info (default: its sum in an episode)",
    )
    add(
        "--opponent",
        action="append",
        metavar="AGENT=SOURCE",
        help="this source plays that agent, and a return is that of the other agents",
    )
    add = parser.add_argument_group("playing").add_argument
    add("--episodes", type=positive_int, default=100, metavar="N", help="(default: 100)")
    add("--seed", type=int, default=0, metavar="S", help="episode i has seed S + i (default: 0)")
    add(
        "--max-steps",
        type=positive_int,
        metavar="N",
        help="cut episodes here (default: the env's own limit, or 10000)",
    )
    add("--explore", action="store_true", help="sample actions as in training")
    add(
        "--agent",
        action="append",
        default=[],
        metavar="AGENT=MODULE",
        help="who plays an agent, in place of the checkpoint's mapping; may be repeated",
    )
    add(
        "--workers",
        type=positive_int,
        default=1,
        metavar="N",
        help="1 plays in this process; more play on Ray, at RAY_ADDRESS if it is set (default: 1)",
    )
    add(
        "--device",
        default="auto",
        help="where networks run: auto (CUDA if there is a GPU), cpu, cuda or cuda:N",
    )
    add(
        "--envs-per-worker",
        type=positive_int,
        metavar="N",
        help="most envs stepped side by side (default: 64, or fewer for large observations)",
    )
    add(
        "--step-timeout",
        type=_finite,
        metavar="SECONDS",
        help="when an env call counts as hung; 0 waits for ever (default: 30)",
    )
    parser.add_argument(
        "--no-check",
        action="store_true",
        help="do not compare with RLlib's own sampler: for a simulator that cannot run twice",
    )
    add_source_options(parser)


def run_and_print(args: argparse.Namespace, job: Callable[..., "Summary"]) -> int:
    from policyserve.cli.job_tables import print_summary
    from policyserve.jobs.report.answer import answer
    from policyserve.jobs.report.wording import conditions

    names: tuple[str, ...] = (
        "out",
        "episodes",
        "seed",
        "max_steps",
        "explore",
        "workers",
        "video",
        "module_id",
    )
    names += ("envs_per_worker", "device", "info")
    options: dict[str, Any] = {name: getattr(args, name) for name in names}
    options["scenarios"] = by_name("--scenario", "NAME=JSON", args.scenario)
    options["opponents"] = by_name("--opponent", "AGENT=SOURCE", args.opponent)
    options["agents"] = {}
    for text in args.agent:  # the last one for an agent holds
        options["agents"] |= by_name("--agent", "AGENT=MODULE", [text])
    if args.step_timeout is not None:
        options["step_timeout"] = args.step_timeout
    options["check"] = not args.no_check
    with _stdout_to_stderr():
        summary = job(**options, **source_arguments(args), progress=True)
    if args.json:
        print(json.dumps(summary))
        if "verdicts" in summary:  # for CI's log
            print(answer(summary), file=sys.stderr)
    else:
        print_summary(summary)
    least = -math.inf if args.min_return is None else args.min_return
    failing = [result for result in summary["results"] if result["mean_return"] < least]
    for result in failing:
        who, mean = f"{result['policy']} {conditions(result)}".strip(), result["mean_return"]
        print(f"{who}: mean return {mean:g} is below {least:g}", file=sys.stderr)
    passed = all(verdict["verdict"] == "pass" for verdict in summary.get("verdicts", ()))
    return 0 if passed and not failing else 1


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Envs print, from Python and from C, and standard output is for the results alone."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


def _finite(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number, received {text!r}")
