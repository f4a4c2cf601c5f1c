"""Score policies on the same seeds, and say whether they really differ."""

import argparse
from functools import partial

from policyserve.cli.job_options import add_job_options, run_and_print
from policyserve.cli.options import SOURCE_HELP, positive_int, split_named_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="[NAME=]SOURCE", help=f"{SOURCE_HELP}; or a policy's URL"
    )
    parser.add_argument(
        "--out", metavar="URI", help="keep the episodes and report.html here; a rerun resumes"
    )
    parser.add_argument(
        "--top", type=positive_int, metavar="K", help="play the K best checkpoints of a Tune folder"
    )
    add_job_options(parser)


def run(args: argparse.Namespace) -> int:
    from policyserve.jobs.local import Named, evaluate

    sources = [Named(*split_named_source(argument)) for argument in args.sources]
    return run_and_print(args, partial(evaluate, sources, top=args.top))
