"""Show what a checkpoint holds: its spaces, its network and its transforms in order.

None of the checkpoint's code runs unless you add --load. What you name with --import or --env does.
"""

import argparse
import json
import posixpath
from collections.abc import Iterator
from typing import Any

from policyserve.cli.options import SOURCE_HELP, add_source_options, source_arguments

_RANKS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument(
        "--load", action="store_true", help="load it too, and show the runtime and version"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    from policyserve.checkpoints.inspection import inspect

    found = inspect(args.source, load=args.load, module_id=args.module_id, **source_arguments(args))
    print(json.dumps(found, indent=2) if args.json else "\n".join(map(_printable, _lines(found))))
    return 0


def _lines(found: dict[str, Any]) -> Iterator[str]:
    written_by = f", written by Ray {found['ray_version']}" if found["ray_version"] else ""
    env_config = f" with {json.dumps(found['env_config'])}" if found["env_config"] else ""
    yield _field("checkpoint", found["checkpoint"])
    yield _field("format", found["format"] + written_by)
    yield _field("algorithm", found["algorithm"])
    yield _field("env", (found["env"] or "none") + env_config)
    for module_id, module in found["modules"].items():
        yield ""
        yield f"module {module_id}"
        yield from _module_lines(module)
    if found["ranking"]:
        yield ""
        yield from _ranking_lines(found["ranking"])


def _module_lines(module: dict[str, Any]) -> Iterator[str]:
    for kind in ("observation", "action"):
        if f"{kind}_space" in module:
            yield from _space_lines(f"  {kind}", module[f"{kind}_space"])
    if "network" in module:
        yield _field("  network", module["network"])
    if "refused" in module:
        yield from _fields("  refused", module["refused"].split("\n"))
        return
    steps = [f"{number}. {step}" for number, step in enumerate(module["transforms"], 1)]
    yield from _fields("  transforms", steps or ["none"])
    slow = ", ".join(module["rllib_runs"])
    yield _field(
        "  path", f"RLlib runs {slow}" if slow else "fast: every step is policyserve's own"
    )
    if "runtime" in module:
        yield _field("  runtime", f"{module['runtime']} on {module['device']}")
        yield _field("  stateful", "yes: pass `state` along" if module["stateful"] else "no")
        yield _field("  version", module["version"])
        yield from _fields("  notes", module["notes"])


def _space_lines(label: str, form: dict[str, Any]) -> Iterator[str]:
    parts = dict(_space_parts(form, ""))
    width = max(map(len, parts), default=0)
    rows = [f"{name[1:]:{width + 1}}{part}" for name, part in parts.items()]
    return _fields(label, [row.lstrip() for row in rows])


def _space_parts(form: dict[str, Any], name: str) -> Iterator[tuple[str, str]]:
    from policyserve import spaces

    if form["type"] in ("Dict", "Tuple"):
        parts = form["spaces"]
        for key, part in parts.items() if form["type"] == "Dict" else enumerate(parts):
            yield from _space_parts(part, f"{name}.{key}")
    else:
        yield name, spaces.shorthand(spaces.from_json(form)) if len(form) > 1 else form["type"]


def _ranking_lines(ranking: dict[str, Any]) -> Iterator[str]:
    if ranking["metric"] is None:
        yield "ranking: newest first, since no checkpoint has a score"
    else:
        order = "highest" if ranking["mode"] == "max" else "lowest"
        yield f"ranking by {ranking['metric']}, {order} first"
    yield f"  {'rank':>4}  {'score':>10}  {'iteration':>9}  checkpoint"
    for rank, row in enumerate(ranking["checkpoints"][:_RANKS_SHOWN], 1):
        score = "-" if row["score"] is None else f"{row['score']:.5g}"
        iteration = "-" if row["iteration"] is None else row["iteration"]
        folder = posixpath.basename(row["checkpoint"].partition("?")[0])
        yield f"  {rank:>4}  {score:>10}  {iteration:>9}  {row['trial']}/{folder}"
    if (hidden := len(ranking["checkpoints"]) - _RANKS_SHOWN) > 0:
        yield f"  and {hidden} more, which --json lists"
    if ranking["failed_trials"]:
        yield f"  failed, and passed over: {', '.join(ranking['failed_trials'])}"
    for checkpoint in ranking["unreported"][:_RANKS_SHOWN]:
        yield f"  passed over for a damaged or missing log or state file: {checkpoint}"


def _field(label: str, text: str) -> str:
    return f"{label:15}{text}"


def _fields(label: str, rows: list[str]) -> Iterator[str]:
    return (_field("" if index else label, row) for index, row in enumerate(rows))


def _printable(line: str) -> str:
    """Names come from a file that may not be trusted, and must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in line)
