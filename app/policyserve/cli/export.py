"""Write a policy as a bundle, which needs neither Ray nor torch.

A bundle is a folder with ONNX graphs and a JSON manifest. It is checked against its source before
it is written, and is then a SOURCE like any other.
"""

import argparse

from policyserve.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, or a URI")
    options.add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    from policyserve.checkpoints.export import export

    arguments = options.source_arguments(args)
    folder = export(args.source, out=args.out, module_id=args.module_id, **arguments)
    print(f"Wrote the bundle {folder}. It acts as its source does.")
    return 0
