"""Arguments that several commands share."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

from policyserve.checkpoints.source_options import OPTION_NAMES, SourceOptions
from policyserve.errors import InputError
from policyserve.storage.yaml_file import parse_json

SOURCE_HELP = "a checkpoint, bundle or Tune folder: a path, s3:// or gs://"
ENV_HELP = "a Gymnasium ID or module:name"
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def add_source_options(parser: argparse.ArgumentParser, *, env_help: str = ENV_HELP) -> None:
    """An empty `env_help` is for a command whose own --env means something else."""
    group = parser.add_argument_group("reading the source")
    group.add_argument("--module-id", metavar="ID", help="one module of a multi-agent checkpoint")
    group.add_argument(
        "--import",
        action="append",
        dest="imports",
        metavar="MODULE",
        help="import your module or .py file first, for what it registers; may be repeated",
    )
    group.add_argument(
        "--training-config",
        metavar="FILE",
        help="params.json, params.pkl or YAML, for a checkpoint that lacks its config",
    )
    group.add_argument(
        "--assume-default-connectors",
        action="store_true",
        help="accept a module that was copied out without its connectors",
    )
    group.add_argument("--metric", help="ranks a Tune folder (default: mean episode return)")
    group.add_argument("--mode", choices=("max", "min"), help="of --metric (default: max)")
    group.add_argument(
        "--guards",
        metavar="FILE|JSON",
        help='limits such as \'{"low": -1, "high": 1, "max_change": 0.1, "strict": true}\'',
    )
    if env_help:
        group.add_argument("--env", help=f"{env_help} (default: the checkpoint's own)")
        group.add_argument(
            "--env-config",
            type=json_object,
            metavar="JSON",
            help="replaces the checkpoint's env_config",
        )


def add_python_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        metavar="PATH",
        help="let the Python that trained it restore it; nothing is installed or changed there",
    )


def source_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the user gave, as the Python API's keywords."""
    return source_options(args).given()


def source_options(args: argparse.Namespace) -> SourceOptions:
    return SourceOptions.of({name: getattr(args, name, None) for name in OPTION_NAMES})


def split_named_source(argument: str) -> tuple[str | None, str]:
    """`ID=SOURCE` or `SOURCE`. Tune's folder names contain `=`, so a real path is never split."""
    name, equals, source = argument.partition("=")
    if not equals or os.path.exists(os.path.expanduser(argument)) or "://" in name:
        return None, argument
    if not _ID.fullmatch(name):
        raise InputError(
            f"{argument} is neither a path that exists nor ID=SOURCE. An ID has letters, digits, "
            "'_', '.' and '-', and starts with a letter or digit."
        )
    return name, source


def json_object(text: str) -> dict[str, Any]:
    problem = f"expected a JSON object such as '{{\"size\": 3}}', received {text!r}"
    try:
        value = parse_json(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(f"{problem} ({error})") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(problem)
    return value


def by_name(flag: str, form: str, given: Sequence[str] | None) -> dict[str, Any]:
    """The values of a repeatable option, whose `form` is such as `NAME=ENV` or `NAME=JSON`."""
    found: dict[str, Any] = {}
    for text in given or ():
        name, _, value = text.partition("=")
        if not (name and value) or name in found:
            raise InputError(
                f"{flag}: expected {form}, each {form.partition('=')[0]} once, received {text!r}."
            )
        try:
            found[name] = json_object(value) if form.endswith("=JSON") else value
        except argparse.ArgumentTypeError as error:
            raise InputError(f"{flag} {name}: {error}.") from None
    return found


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, received {text!r}")
    return int(text)


def add_criteria(parser: argparse.ArgumentParser, title: str) -> None:
    """What a verdict from the decision log rests on."""
    group = parser.add_argument_group(title)
    group.add_argument(
        "--by", metavar="TAG", help="compare within each value of a tag, such as site, and combine"
    )
    group.add_argument(
        "--limit",
        action="append",
        dest="limits",
        metavar="LIMIT",
        help="bound an episode's mean of a measure, as in 'violations<=0.1'; may be repeated",
    )
    group.add_argument(
        "--max-regression", type=float, metavar="X", help="pass a policy that earns at most X less"
    )


def criteria(args: argparse.Namespace) -> dict[str, Any]:
    return {"max_regression": args.max_regression or 0.0, "by": args.by, "limits": args.limits}
