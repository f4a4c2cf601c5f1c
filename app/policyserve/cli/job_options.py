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

from policyserve.cli.options import add_source_options, positive_int, source_arguments

if TYPE_CHECKING:
    from policyserve.jobs.report.results import Summary


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--min-return", type=_finite, metavar="X", help="exit with 1 if a mean return is below X"
    )
    parser.add_argument(
        "--video", action="store_true", help="put the best and worst episodes in the report"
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
        type=_assignment,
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
    add_source_options(parser)


def run_and_print(args: argparse.Namespace, job: Callable[..., "Summary"]) -> int:
    from policyserve.cli.job_tables import print_summary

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
    names += ("envs_per_worker", "device")
    options: dict[str, Any] = {name: getattr(args, name) for name in names}
    if args.step_timeout is not None:
        options["step_timeout"] = args.step_timeout
    with _stdout_to_stderr():
        summary = job(**options, **source_arguments(args), agents=dict(args.agent), progress=True)
    if args.json:
        print(json.dumps(summary))
    else:
        print_summary(summary)
    least = -math.inf if args.min_return is None else args.min_return
    failing = [result for result in summary["results"] if result["mean_return"] < least]
    for result in failing:
        mean = result["mean_return"]
        print(f"{result['policy']}: mean return {mean:g} is below {least:g}", file=sys.stderr)
    return 1 if failing else 0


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


def _assignment(text: str) -> tuple[str, str]:
    agent, _, module = text.partition("=")
    if not (agent and module):
        raise argparse.ArgumentTypeError(f"expected AGENT=MODULE, received {text!r}")
    return agent, module


def _finite(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number, received {text!r}")
