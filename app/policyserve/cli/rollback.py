"""Undo the last `promote` of an alias.

Run it again to undo the one before that.
"""

import argparse

from policyserve.cli.alias_moves import add_alias_arguments, move_alias


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_alias_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return move_alias(args, lambda file: file.roll_back())
