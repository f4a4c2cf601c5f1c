"""Record a policy's episodes as a dataset, and score it."""

import argparse
from functools import partial
from typing import get_args

from policyserve.cli.job_options import PLAYER_HELP, add_job_options, run_and_print
from policyserve.cli.options import split_named_source
from policyserve.wire.job_options import Format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="[NAME=]SOURCE", help=PLAYER_HELP)
    parser.add_argument(
        "--out", metavar="URI", required=True, help="a folder, s3:// or gs://; a rerun resumes"
    )
    parser.add_argument(
        "--format",
        choices=get_args(Format),
        default="columns",
        help="a row a step, RLlib's episodes, or a Minari dataset (default: columns)",
    )
    add_job_options(parser, comparing=False)


def run(args: argparse.Namespace) -> int:
    from policyserve.jobs.local import rollout
    from policyserve.jobs.opening import Named

    source = Named(*split_named_source(args.source))
    return run_and_print(args, partial(rollout, source, format=args.format))
