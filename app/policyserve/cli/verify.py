"""Check that a checkpoint acts and scores here as it does in RLlib.

RLlib's own code restores the checkpoint and plays seeded episodes. Our policy must choose its
actions, to within 1e-4, and our episode loop must meet its observations, rewards and endings.
For a bundle or an exported ONNX file, the steps of its proof are replayed, with no need of Ray.
Exits with 1 at the first difference.
"""

import argparse
import reprlib

from policyserve.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=f"{options.SOURCE_HELP}, or a .onnx file")
    options.add_python_option(parser)
    for flag, default, text in (
        ("--episodes", 3, "how many to play"),
        ("--max-steps", 1000, "where to cut an episode"),
    ):
        parser.add_argument(
            flag,
            type=options.positive_int,
            default=default,
            metavar="N",
            help=f"{text} (default: {default})",
        )
    parser.add_argument("--seed", type=int, default=0, help="of the first episode (default: 0)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--runtime", choices=("auto", "torch", "onnx"), default="auto")
    options.add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    from policyserve.nests import to_plain
    from policyserve.verification.comparison import TOLERANCE
    from policyserve.verification.findings import explain_failure
    from policyserve.verification.verify import verify

    result = verify(
        args.source,
        python=args.python,
        episodes=args.episodes,
        max_steps=args.max_steps,
        seed=args.seed,
        module_id=args.module_id,
        device=args.device,
        runtime=args.runtime,
        **options.source_arguments(args),
    )
    runtimes = ", ".join(f"{module} in {runtime}" for module, runtime in result.runtimes.items())
    for note in result.notes:
        print(f"Note: {note}")
    if result:
        episodes = f"Only actions were compared. {result.checked_reason}"
        if result.checked == "episodes":
            same = "Its observations, rewards and endings are the same here."
            episodes = f"{same} {result.checked_reason or ''}".rstrip()
        print(
            f"All {result.actions:,} actions of {result.episodes} episode(s) agree with "
            f"{result.reference} within {TOLERANCE:g}.\n"
            f"Largest difference: {result.largest_difference:.1g} ({runtimes}).\n{episodes}"
        )
        return 0
    if (first := result.disagreement) is None or result.callback_change:
        print(explain_failure(result))
        return 1
    agent = "" if first.agent_id is None else f", agent {first.agent_id}"
    print(
        f"After {result.actions:,} that agree, an action differs at seed {first.seed}, step "
        f"{first.step}{agent} ({runtimes}):\n"
        f"  observation  {reprlib.repr(to_plain(first.observation))}\n"
        f"  RLlib        {to_plain(first.rllib)}\n"
        f"  policyserve  {to_plain(first.ours)}"
    )
    return 1
