"""Read a decision log: report, show an episode, make a dataset, compare, replay or compact."""

import argparse
import json
import sys
from typing import Any

from policyserve.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, summary: str, recent: str = "episodes that began", tagged: str = "episodes"
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("uri", metavar="URI", help="what `serve --log` was given")
        sub.add_argument(
            "--since",
            metavar="TIME",
            help=f"only {recent} after a time (2030-01-31T09:00Z) or an age (30m, 7d)",
        )
        sub.add_argument(
            "--where",
            action="append",
            metavar="TAG=VALUE",
            help=f"only {tagged} with this tag; repeat it for more tags, or for more values of one",
        )
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.set_defaults(log_command=name)
        return sub

    report = command("report", "How each policy is doing, and what needs a look.")
    report.add_argument("--out", metavar="FILE", help="write the page here, such as report.html")
    report.add_argument(
        "--baseline", metavar="ID", help="the policy to beat (default: the one that the newest met)"
    )
    options.add_criteria(report, "the verdicts, as for `log compare`")

    show = command("show", "What happened in one episode.")
    show.add_argument("--episode", metavar="ID", required=True, help="its episode_id")
    show.add_argument("--step", type=int, metavar="N", help="show all of this step, and no other")
    show.add_argument(
        "--source",
        metavar="SOURCE",
        help=f"with --step, say which fields moved its decision most: {options.SOURCE_HELP}; or "
        "module:rule",
    )
    options.add_source_options(show)

    dataset = command("dataset", "Write a policy's whole episodes for offline training.")
    dataset.add_argument("--policy", metavar="ID", required=True, help="whose episodes to take")
    dataset.add_argument("--out", metavar="DIR", required=True, help="a folder, s3:// or gs://")
    dataset.add_argument(
        "--format",
        choices=("columns", "episodes"),
        default="columns",
        help="a row a step, or RLlib's episodes (default: columns)",
    )

    compare = command("compare", "Compare returns. The verdicts hold however often you look.")
    compare.add_argument("--baseline", metavar="ID", required=True, help="the policy to beat")
    options.add_criteria(
        compare, "a verdict; with a margin or a limit, it exits with 1 unless all pass"
    )

    replay = command("replay", "Run a candidate on the logged observations.")
    replay.add_argument("source", metavar="SOURCE", help=f"{options.SOURCE_HELP}; or module:rule")
    replay.add_argument("--policy", metavar="ID", help="take only this policy's decisions")
    replay.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        metavar="X",
        help="continuous actions this close agree (default: 0.0001)",
    )
    options.add_source_options(replay)

    command(
        "compact",
        "Merge small files. Servers and readers may go on meanwhile.",
        "files written",
        "days",
    )


def run(args: argparse.Namespace) -> int:
    import policyserve
    from policyserve.cli import log_tables

    shared: dict[str, Any] = {"since": args.since, "where": args.where, "progress": True}
    failure = None
    if "source" in args:
        shared |= options.source_arguments(args) | {"module_id": args.module_id}
    if args.log_command == "report":
        shared |= options.criteria(args)
        result = policyserve.log_report(args.uri, args.out, baseline=args.baseline, **shared)
    elif args.log_command == "show":
        result = policyserve.log_show(
            args.uri, args.episode, step=args.step, source=args.source, **shared
        )
    elif args.log_command == "dataset":
        result = policyserve.log_dataset(
            args.uri, args.policy, args.out, format=args.format, **shared
        )
    elif args.log_command == "compare":
        result = policyserve.log_compare(
            args.uri, args.baseline, **options.criteria(args), **shared
        )
        if args.max_regression is not None or args.limits:
            failure = log_tables.gate_failure(result)
    elif args.log_command == "compact":
        result = policyserve.log_compact(args.uri, **shared)
    else:
        result = policyserve.log_replay(
            args.uri, args.source, policy=args.policy, tolerance=args.tolerance, **shared
        )
    if args.json:
        _print_json(result)
    else:
        getattr(log_tables, args.log_command)(result)
    if failure:
        print(failure, file=sys.stderr)
    return 1 if failure else 0


def _print_json(result: dict[str, Any]) -> None:
    """A list goes item by item: all of an episode's images at once would take gigabytes."""
    encode = json.JSONEncoder(default=lambda array: array.tolist()).encode
    for place, (name, value) in enumerate(result.items()):
        print(", " if place else "{", encode(name), ": ", sep="", end="")
        if isinstance(value, list) and value:
            for row, item in enumerate(value):
                print(", " if row else "[", encode(item), sep="", end="")
            print("]", end="")
        else:
            print(encode(value), end="")
    print("}")
