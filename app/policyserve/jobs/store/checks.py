"""`check.json`: how far each result of a job was checked against RLlib's sampler."""

from collections.abc import Iterator
from typing import Literal

from pydantic import ValidationError

from policyserve.jobs.spec import JobSpec, Stored
from policyserve.jobs.store.folder import CHECK, DamagedError, JobFolder

Level = Literal["episodes", "actions"] | None


class Checked(Stored):
    checked: Level
    reason: str | None


_EDITED = Checked(
    checked=None, reason="Some episodes were played before the env's source was edited."
)


class Checks(Stored):
    env_code: str
    """The version of the env's source that was checked."""
    final: bool
    """False if the check was turned off or could not run, so that a rerun may get further."""
    results: list[list[Checked]]
    """For each scenario, and in it for each policy."""


def read_checks(folder: JobFolder) -> Checks | None:
    """A damaged file counts as none, since the check can be made again."""
    try:
        return Checks.model_validate(folder.read_json(CHECK))
    except (DamagedError, ValidationError):
        return None


def checked_of_results(checks: Checks, spec: JobSpec, env_codes: set[str]) -> Iterator[Checked]:
    """In the order of a summary's results."""
    for of_policies in checks.results:
        for match in range(len(spec.matches)):
            found = of_policies[match % len(spec.policies)]
            yield _EDITED if found.checked and env_codes - {checks.env_code} else found


def write_checks(folder: JobFolder, checks: Checks) -> None:
    folder.write_json(CHECK, checks.model_dump(mode="json"))
