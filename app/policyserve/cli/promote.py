"""Send an alias's new episodes, or a share of them, to a policy.

It edits the Serve config or RayService manifest, keeps its comments, and creates the alias if
there is none. `policyserve rollback` undoes it.
"""

import argparse
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from policyserve.cli.options import positive_int
from policyserve.errors import InputError, ServerError

if TYPE_CHECKING:
    from policyserve.serving.promotion.alias_file import AliasFile

_TRIES = 100  # each is lost only to another command that saved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_alias_arguments(parser)
    parser.add_argument("policy", metavar="ID", help="a policy in the config")
    parser.add_argument(
        "--share",
        type=_percent,
        default=100,
        metavar="PERCENT",
        help="of new episodes; the alias's other policies share the rest (default: 100)",
    )
    parser.add_argument(
        "--force", action="store_true", help="even if its spaces differ from those of the alias"
    )


def run(args: argparse.Namespace) -> int:
    return move_alias(args, lambda file: file.promote(args.policy, args.share), force=args.force)


def add_alias_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("alias", metavar="ALIAS", help="the name that callers use")
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="a Serve config or a RayService manifest"
    )
    parser.add_argument(
        "--wait",
        metavar="URL",
        help="return once this server routes accordingly; its key is POLICYSERVE_API_KEY",
    )
    parser.add_argument(
        "--timeout", type=positive_int, default=300, metavar="S", help="of --wait (default: 300)"
    )


def move_alias(
    args: argparse.Namespace, move: "Callable[[AliasFile], None]", *, force: bool = False
) -> int:
    from policyserve.serving.promotion.alias_file import AliasFile
    from policyserve.serving.promotion.compatibility import check_spaces
    from policyserve.serving.promotion.routing import Routing, describe

    server = None if args.wait is None else Routing(args.wait, retries=3)
    for _ in range(_TRIES):
        file = AliasFile(args.config, args.alias)
        move(file)
        try:
            served = server.served() if server else {}
        except ServerError as error:
            raise type(error)(
                f"{error} {args.config} was left as it is. To change it without the server, leave "
                "out --wait."
            ) from error
        check_spaces(file, served, force=force)
        if file.save():
            break
    else:
        raise InputError(f"{args.config} keeps changing, so it was not saved. Run this again.")
    weights = file.weights()
    print(f"{args.config} sends {args.alias} to {describe(weights)}.", flush=True)
    if file.is_manifest:
        print(f"Apply it with: kubectl apply -f {args.config}", file=sys.stderr, flush=True)
    if server:
        with server:
            server.wait(args.alias, weights, args.timeout)
        print("The server now routes accordingly.")
    return 0


def _percent(text: str) -> float:
    try:
        share = float(text.removesuffix("%"))
    except ValueError:
        share = math.nan
    if not 0 <= share <= 100:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 100, received {text!r}")
    return share
