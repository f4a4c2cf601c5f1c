"""A policy's version, beside what each earlier release called the same policy.

Stored tokens, pins and jobs hold those names. If a release comes to hash more, it adds a field to
Versions and says how to get it in this file alone.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from policyserve.policy.fingerprint import fingerprint, fingerprint_by_types


class Versions(NamedTuple):
    current: str
    without_files: str
    """From before a hash covered the user's other files, or hid a config's secrets."""
    by_types: str
    """From when it knew an object only by its type."""

    @classmethod
    def of(cls, value: Any, current: str) -> "Versions":
        return cls(current, fingerprint(value), fingerprint_by_types(value))

    @classmethod
    def of_code(
        cls, digest: str, files: Mapping[str, str], by_types: str | None = None
    ) -> "Versions":
        """`digest` covers all but the user's `files`."""
        return cls(fingerprint([digest, files]) if files else digest, digest, by_types or digest)

    @property
    def earlier(self) -> tuple[str, ...]:
        """For a holder's `earlier_versions`. Empty where nothing has changed, as is usual."""
        return self[1:] if len(set(self)) > 1 else ()

    def map(self, change: Callable[[str], str]) -> "Versions":
        return Versions(*map(change, self))


def known_versions(holder: Any) -> Versions:
    """Of anything that has a `version`."""
    earlier = getattr(holder, "earlier_versions", ())
    if not earlier:  # a pickled policy may have the one earlier name that its release knew
        earlier = holder.version, getattr(holder, "former_version", None) or holder.version
    return Versions(holder.version, *earlier)


def combine(modules: Mapping[str, Any], *how: Any) -> Versions:
    """Of modules that play together. A lone one keeps the version that it has everywhere else."""
    each = [known_versions(module) for module in modules.values()]
    if len(each) == 1:
        return each[0]
    by_release = (dict(zip(modules, it, strict=True)) for it in zip(*each, strict=True))
    return Versions(*(fingerprint([versions, *how]) for versions in by_release))
