"""Write a policy as a bundle, as one ONNX file or as C. None needs Ray or torch.

A bundle is a folder with ONNX graphs and a JSON manifest, and is a SOURCE like any other. The ONNX
file and the C take the raw observation and give the env's greedy action, in any language. Each is
written only if it reproduces the steps of a reference, which it then carries as its proof.
"""

import argparse

from policyserve.cli import options

_WROTE = {
    "bundle": "Wrote the bundle {}. It acts as its source does.",
    "onnx": "Wrote {}, and its proof beside it. It acts as its source does.",
    "c": "Wrote {}. policy.h says how to call it, and selftest.c replays its proof.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="a new folder or .onnx file, or its URI"
    )
    parser.add_argument("--format", choices=_WROTE, default="bundle", help="(default: bundle)")
    parser.add_argument("--opset", type=int, metavar="N", help="for onnx: 15 to 23 (default: 18)")
    parser.add_argument(
        "--agent-id", metavar="AGENT", help="for onnx and c: the agent whose policy to write"
    )
    options.add_python_option(parser)
    options.add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    from policyserve.exporting.export import export

    own = {name: getattr(args, name) for name in ("format", "opset", "module_id", "agent_id")}
    arguments = options.source_arguments(args)
    place = export(args.source, out=args.out, python=args.python, **own, **arguments)
    print(_WROTE[args.format].format(place))
    return 0
