"""How `promote` and `rollback` save a change to an alias, and see it take effect."""

import argparse
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from policyserve.errors import InputError, ServerError, printable

if TYPE_CHECKING:
    from policyserve.serving.promotion.alias_file import AliasFile

Move = Callable[["AliasFile"], object]

WAIT_S = 300
UNITS_S = {"d": 86_400, "h": 3600, "m": 60, "s": 1}

_TRIES = 100  # each is lost only to another command that saved


def add_alias_arguments(parser: argparse.ArgumentParser, timeout: str = "") -> None:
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
        "--timeout",
        type=_seconds,
        metavar="TIME",
        help=f"of --wait, in seconds or as in 30m, 12h or 7d (default: {WAIT_S}){timeout}",
    )


def move_alias(args: argparse.Namespace, move: Move, *, force: bool = False) -> int:
    put_in_force(args, save_checked(args, move, force=force), args.timeout or WAIT_S)
    return 0


def save_checked(args: argparse.Namespace, move: Move, *, force: bool) -> "AliasFile":
    """Only if the server and the cluster answer, and callers could go on."""
    from policyserve.serving.promotion.compatibility import check_spaces
    from policyserve.serving.promotion.dashboard import Dashboard
    from policyserve.serving.promotion.routing import Routing

    unchanged = f"{args.config} was left as it is."

    def checked(file: "AliasFile") -> None:
        move(file)
        served = {}
        if args.wait is not None:
            cure = f"{unchanged} To change it without the server, leave out --wait."
            with Routing(args.wait, retries=3) as server, _adding(cure):
                served = server.served()
        if args.dashboard is not None:
            with Dashboard(args.dashboard) as cluster, _adding(unchanged):
                cluster.config_with(args.alias, file.weights())
        check_spaces(file, served, force=force)

    return save(args, checked)


def save(args: argparse.Namespace, move: Move) -> "AliasFile":
    from policyserve.serving.promotion.alias_file import AliasFile

    for _ in range(_TRIES):
        file = AliasFile(args.config, args.alias)
        move(file)
        if file.save():
            return file
    raise InputError(f"{args.config} keeps changing, so it was not saved. Run this again.")


def put_in_force(args: argparse.Namespace, file: "AliasFile", timeout_s: float) -> None:
    from policyserve.serving.promotion.dashboard import Dashboard
    from policyserve.serving.promotion.routing import Routing, describe

    weights = file.weights()
    print(f"{args.config} sends {args.alias} to {describe(weights)}.", flush=True)
    if apply := _apply_command(file):
        tell(f"Apply it with: {apply}")
    if args.dashboard is not None:
        retry = _resend_command(file, args.dashboard)
        with (
            Dashboard(args.dashboard) as cluster,
            _adding(f"The file is saved. To try the cluster again, run: {retry}"),
        ):
            cluster.deploy(cluster.config_with(args.alias, weights))
        print(f"The cluster at {args.dashboard} has been given the same split.", flush=True)
    if args.wait is not None:
        advice = "Check that the server has been given this file, and whether its log refuses it."
        if args.dashboard is not None:
            advice = "Check that --wait and --dashboard name the same cluster."
        elif apply:
            advice = (
                f"Check that the file has been applied. While `kubectl describe rayservice` shows "
                "UpgradeInProgress as True, KubeRay gives the change only to the new cluster. To "
                "reach the one that has the traffic, forward its head's port 8265, set "
                f"RAY_AUTH_TOKEN, and run: {_resend_command(file, 'http://127.0.0.1:8265')}"
            )
        with Routing(args.wait, retries=3) as server:
            server.wait(args.alias, weights, timeout_s, tell, advice)
        print("The server now routes accordingly.", flush=True)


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


def tell(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _seconds(text: str) -> int:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,8})([dhms]?)", text)):
        raise argparse.ArgumentTypeError(
            f"expected whole seconds above 0, or a time such as 30m, 12h or 7d, received {text!r}"
        )
    return int(found[1]) * UNITS_S[found[2] or "s"]
