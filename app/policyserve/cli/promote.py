"""Send an alias's new episodes, or a share of them, to a policy.

It edits the Serve config or RayService manifest, keeps its comments, and creates the alias if
there is none. With --steps it raises the share each time that the decision log's verdict passes,
and otherwise goes back and exits with 1. `policyserve rollback` undoes it.
"""

import argparse
import math
from typing import TYPE_CHECKING

from policyserve.cli.alias_moves import add_alias_arguments, move_alias
from policyserve.cli.options import add_criteria
from policyserve.errors import InputError

if TYPE_CHECKING:
    from policyserve.serving.promotion.alias_file import AliasFile

_OF_STEPS = {
    "by": "--by",
    "limits": "--limit",
    "max_regression": "--max-regression",
    "log": "--log",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_alias_arguments(parser, "; with --steps, of each step (default: 7d)")
    parser.add_argument("policy", metavar="ID", help="a policy in the config")
    parser.add_argument(
        "--source", help="first add the policy to the config, with the settings of the alias's own"
    )
    how_much = parser.add_mutually_exclusive_group()
    how_much.add_argument(
        "--share",
        type=_percent,
        default=100,
        metavar="PERCENT",
        help="of new episodes; the alias's other policies share the rest (default: 100)",
    )
    how_much.add_argument(
        "--steps",
        type=_steps,
        metavar="PERCENTS",
        help="shares to go through, such as 10,50,100; run it again to carry on after a kill",
    )
    parser.add_argument(
        "--log", metavar="URI", help="where --steps reads the log (default: as the config says)"
    )
    parser.add_argument(
        "--force", action="store_true", help="even if its spaces differ from those of the alias"
    )
    add_criteria(parser, "the verdict of each step")


def run(args: argparse.Namespace) -> int:
    from policyserve.serving.promotion.compatibility import add_source

    if args.steps:
        from policyserve.cli.promote_steps import SteppedPromotion

        return SteppedPromotion(args).run()
    for name, flag in _OF_STEPS.items():
        if getattr(args, name) is not None:
            raise InputError(f"{flag} needs --steps, such as --steps 10,50,100.")

    def move(file: "AliasFile") -> None:
        add_source(file, args.policy, args.source)
        file.promote(args.policy, args.share)

    return move_alias(args, move, force=args.force)


def _steps(text: str) -> list[float]:
    steps = [float(f"{_percent(it):.6g}") for it in text.split(",")]  # as the config holds them
    if steps != sorted(set(steps)) or not 0 < steps[0] < 100:
        raise argparse.ArgumentTypeError(
            "expected rising shares that begin above 0 and below 100, such as 10,50,100, received "
            f"{text!r}"
        )
    return steps


def _percent(text: str) -> float:
    try:
        share = float(text.removesuffix("%"))
    except ValueError:
        share = math.nan
    if not 0 <= share <= 100:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 100, received {text!r}")
    return share
