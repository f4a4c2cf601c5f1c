"""The entry point. Commands import what is heavy inside `run`, so that `--help` is instant."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from policyserve.cli.terminal import guard_output
from policyserve.errors import PolicyServeError
from policyserve.process.installs import explaining_missing
from policyserve.process.signals import Interrupted, stopping_on

# Each is a module here, with a docstring, `add_arguments(parser)` and `run(args) -> exit code`.
COMMANDS = (
    "demo",
    "inspect",
    "verify",
    "serve",
    "promote",
    "rollback",
    "log",
    "evaluate",
    "rollout",
    "export",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="policyserve",
        description="Serve, evaluate and record RLlib policies, acting exactly as in training.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("policyserve"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = import_module(f"policyserve.cli.{name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = commands.add_parser(
            name, help=summary, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Sources may stand on either side of an option, which argparse allows no subcommand."""
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "sources") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.sources = [*args.sources, *rest]
    return args


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII terminal must not lose a result
        sys.stdout.reconfigure(errors="backslashreplace")
    guard_output()
    args = _parse(argv)
    # As with `python -m`, the user's env and module code can sit in the current folder.
    sys.path.append(os.getcwd())
    logger = logging.getLogger("policyserve")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        with stopping_on("SIGTERM", "SIGHUP"), explaining_missing("This command"):
            status = int(args.run(args))
        sys.stdout.flush()
        return status
    except PolicyServeError as error:
        if os.environ.get("POLICYSERVE_DEBUG"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as stop:
        return stop.exit_code if isinstance(stop, Interrupted) else 130
    except BrokenPipeError:  # as after `| head`; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
