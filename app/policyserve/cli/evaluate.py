"""Score policies on the same seeds, and say whether they really differ."""

import argparse
from functools import partial

from policyserve.cli.job_options import PLAYER_HELP, add_job_options, run_and_print
from policyserve.cli.options import positive_int, split_named_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="[NAME=]SOURCE", help=f"a policy's URL; {PLAYER_HELP}"
    )
    parser.add_argument(
        "--out", metavar="URI", help="keep the episodes and report.html here; a rerun resumes"
    )
    parser.add_argument(
        "--top", type=positive_int, metavar="K", help="play the K best checkpoints of a Tune folder"
    )
    add_job_options(parser, comparing=True)


def run(args: argparse.Namespace) -> int:
    from policyserve.jobs.local import evaluate
    from policyserve.jobs.opening import Named

    sources = [Named(*split_named_source(argument)) for argument in args.sources]
    return run_and_print(args, partial(evaluate, sources, top=args.top))
