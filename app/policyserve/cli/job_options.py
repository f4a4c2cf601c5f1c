"""The arguments of `evaluate` and `rollout`, and how both run and report a job."""

import argparse
import ctypes
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import TYPE_CHECKING, Any, get_args, get_origin

from policyserve.checkpoints.source_options import OPTION_NAMES
from policyserve.cli.options import (
    ENV_HELP,
    SOURCE_HELP,
    add_source_options,
    by_name,
    positive_int,
)
from policyserve.errors import InputError
from policyserve.wire.job_options import OPTIONS, Option

if TYPE_CHECKING:
    from policyserve.jobs.report.results import Summary

PLAYER_HELP = f"{SOURCE_HELP}; `random`; or a rule, as module:function or module:Class"
_ENV_HELP = f"{ENV_HELP}, or a simulator as exec:COMMAND or tcp://HOST:PORT"


def add_job_options(parser: argparse.ArgumentParser, *, comparing: bool) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--min-return", type=_finite, metavar="X", help="exit with 1 if a mean return is below X"
    )
    groups = cache(parser.add_argument_group)
    for name, option in OPTIONS.items():
        if comparing or not option.compares:
            groups(option.group).add_argument(_flag(name), dest=name, **_parsing(option))
    groups(OPTIONS["scenarios"].group).add_argument(
        "--scenarios",
        dest="scenario_file",
        metavar="FILE",
        help="take scenarios from YAML, JSON or CSV, with a row for each",
    )
    add_source_options(parser, env_help=_ENV_HELP)


def _flag(name: str) -> str:
    negation = "no-" if OPTIONS[name].default is True else ""
    return OPTIONS[name].flag or f"--{negation}{name.replace('_', '-')}"


def _parsing(option: Option) -> dict[str, Any]:
    text = option.help[0].lower() + option.help[1:]
    if option.default is True:
        return {"action": "store_false", "help": f"do not {text}"}
    if option.default is False:
        return {"action": "store_true", "help": text}
    kinds = get_args(option.type) or (option.type,)
    if any(map(get_origin, kinds)):  # a list or a dict
        return {"action": "append", "metavar": option.metavar, "help": f"{text}; may be repeated"}
    read = positive_int if option.within and option.within[0] == 1 else kinds[0]
    read = _finite if option.type is float else read
    text += "" if option.default is None else f" (default: {option.default})"
    return {"type": read, "default": option.default, "metavar": option.metavar, "help": text}


def job_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """As the Python API's keywords."""
    options = {name: value for name, value in vars(args).items() if name in OPTIONS}
    # The last one for an agent holds.
    options["agents"] = list({it.partition("=")[0]: it for it in args.agents or ()}.values())
    for name, value in options.items():
        if "=" in (form := OPTIONS[name].metavar or ""):
            options[name] = by_name(_flag(name), form, value)
    if args.scenario_file is not None:
        from policyserve.jobs.scenario_file import read_scenarios

        filed = read_scenarios(args.scenario_file)
        if both := sorted(filed.keys() & options["scenarios"].keys()):
            raise InputError(f"--scenario {both[0]}: {args.scenario_file} has that name too.")
        options["scenarios"] = filed | options["scenarios"]
    given = {name: getattr(args, name) for name in ("out", "module_id", *OPTION_NAMES)}
    return options | given


def run_and_print(args: argparse.Namespace, job: Callable[..., "Summary"]) -> int:
    from policyserve.cli.job_tables import print_summary
    from policyserve.jobs.report.answer import answer
    from policyserve.jobs.report.wording import conditions

    options = job_arguments(args)
    with _stdout_to_stderr():
        summary = job(**options, progress=True)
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
