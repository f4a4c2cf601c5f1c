"""Send an alias's new episodes, or a share of them, to a policy.

It edits the Serve config or RayService manifest, keeps its comments, and creates the alias if
there is none. `policyserve rollback` undoes it.
"""

import argparse
import math
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from policyserve.cli.options import positive_int
from policyserve.errors import InputError, ServerError, printable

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
        "--dashboard",
        metavar="URL",
        help="also move the alias on the Ray cluster with this dashboard, as a pending KubeRay "
        "upgrade needs; its token is RAY_AUTH_TOKEN",
    )
    parser.add_argument(
        "--timeout", type=positive_int, default=300, metavar="S", help="of --wait (default: 300)"
    )


def move_alias(
    args: argparse.Namespace, move: "Callable[[AliasFile], None]", *, force: bool = False
) -> int:
    from policyserve.serving.promotion.alias_file import AliasFile
    from policyserve.serving.promotion.compatibility import check_spaces
    from policyserve.serving.promotion.dashboard import Dashboard
    from policyserve.serving.promotion.routing import Routing, describe

    server = None if args.wait is None else Routing(args.wait, retries=3)
    cluster = None if args.dashboard is None else Dashboard(args.dashboard)
    unchanged = f"{args.config} was left as it is."
    for _ in range(_TRIES):
        file = AliasFile(args.config, args.alias)
        move(file)
        with _adding(f"{unchanged} To change it without the server, leave out --wait."):
            served = server.served() if server else {}
        with _adding(unchanged):
            live = cluster.config_with(args.alias, file.weights()) if cluster else {}
        check_spaces(file, served, force=force)
        if file.save():
            break
    else:
        raise InputError(f"{args.config} keeps changing, so it was not saved. Run this again.")
    weights = file.weights()
    print(f"{args.config} sends {args.alias} to {describe(weights)}.", flush=True)
    if apply := _apply_command(file):
        _tell(f"Apply it with: {apply}")
    if cluster:
        retry = _resend_command(file, args.dashboard)
        with cluster, _adding(f"The file is saved. To try the cluster again, run: {retry}"):
            cluster.deploy(live)
        print(f"The cluster at {args.dashboard} has been given the same split.", flush=True)
    if server:
        advice = "Check that the server has been given this file, and whether its log refuses it."
        if cluster:
            advice = "Check that --wait and --dashboard name the same cluster."
        elif apply:
            advice = (
                f"Check that the file has been applied. While `kubectl describe rayservice` shows "
                "UpgradeInProgress as True, KubeRay gives the change only to the new cluster. To "
                "reach the one that has the traffic, forward its head's port 8265, set "
                f"RAY_AUTH_TOKEN, and run: {_resend_command(file, 'http://127.0.0.1:8265')}"
            )
        with server:
            server.wait(args.alias, weights, args.timeout, _tell, advice)
        print("The server now routes accordingly.")
    return 0


def _apply_command(file: "AliasFile") -> str | None:
    """None unless the file is one for Kubernetes."""
    folder = Path(file.path).parent
    if file.is_manifest:
        return shlex.join(["kubectl", "apply", "-f", file.path])
    if (folder / "kustomization.yaml").is_file():
        # An overlay may be built on this folder, and applying the base would undo it.
        return f"kubectl apply -k {shlex.quote(str(folder))} (or your overlay of it)"
    return None


def _resend_command(file: "AliasFile", dashboard: str) -> str:
    """It leaves the file's split as it is, where a second rollback would go further back."""
    from policyserve.serving.promotion.alias_file import shares

    policy, share = max(shares(file.weights()).items(), key=lambda it: it[1])
    words = ["policyserve", "promote", file.alias, policy, "--share", str(share)]
    return shlex.join([*words, "--config", file.path, "--dashboard", dashboard])


@contextmanager
def _adding(consequence: str) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        raise type(error)(f"{error} {consequence}") from error


def _tell(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _percent(text: str) -> float:
    try:
        share = float(text.removesuffix("%"))
    except ValueError:
        share = math.nan
    if not 0 <= share <= 100:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 100, received {text!r}")
    return share
