"""Write a policy as a bundle, which needs neither Ray nor torch.

A bundle is a folder with ONNX graphs and a JSON manifest, and is a SOURCE like any other. It is
written only if it reproduces the steps of a reference, which it then carries as its proof.
"""

import argparse

from policyserve.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, or a URI")
    options.add_python_option(parser)
    options.add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    from policyserve.exporting.export import export

    arguments = options.source_arguments(args)
    folder = export(
        args.source, out=args.out, python=args.python, module_id=args.module_id, **arguments
    )
    print(f"Wrote the bundle {folder}. It acts as its source does.")
    return 0
