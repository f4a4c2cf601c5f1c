"""Ray's version numbers."""

import re

from policyserve.checkpoints.pickles.inert import reading
from policyserve.checkpoints.pickles.state_files import read_json
from policyserve.storage import Location

Release = tuple[int, int]

MIRRORED = (2, 61)
"""The release whose modules and connectors we build on."""


def ray_version(file: Location) -> str | None:
    """From `rllib_checkpoint.json` or a component's `metadata.json`, if it is there."""
    if not file.is_file():
        return None
    with reading(file):
        release_of(version := read_json(file)["ray_version"])
    return str(version)


def release_of(version: str) -> Release:
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if not numbers:
        raise ValueError(f"{version!r} is not a Ray version")
    return int(numbers[1]), int(numbers[2])
