"""The manifest, a stored format: every later release must read what any earlier one wrote."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from policyserve.errors import CheckpointError, IncurableError
from policyserve.storage import Location

FILE = "manifest.json"
FORMAT = "policyserve bundle"
FORMAT_VERSION = 3


class _Model(BaseModel):
    """A field that a later format added has a default."""

    model_config = ConfigDict(extra="forbid")


class GraphFile(_Model):
    file: str
    sha256: str
    inputs: dict[str, str]
    """For people: each tensor's type and shape."""
    outputs: dict[str, str]


class Module(_Model):
    version: str
    network: str
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    masked: bool
    input_transforms: list[dict[str, Any]]
    act_graph: GraphFile
    value_graph: GraphFile | None
    initial_state: Any
    distribution: dict[str, Any]
    cannot_explore: str | None
    action_transforms: list[dict[str, Any]]
    samples: Any = None
    """Observations that it can act on, if it fails on made-up ones."""
    assumes_order: bool = False


class Origin(_Model):
    algorithm: str
    format: str
    ray_version: str | None
    checkpoint: str
    """The folder's name alone: a full path would tell of the machine."""
    exported_by: str


class Env(_Model):
    name: str | None
    config: dict[str, Any]
    encoded: bool = False
    """Whether an object with a `$` key in the config stands for what JSON lacks."""
    secrets: list[str] = []
    left_out: list[str] = []
    """Where the config lacks a secret, and where it lacks an object."""
    sampler: dict[str, bool | int | str | None] = {}
    """The fields of SamplerRules in which training differed from its release's defaults."""


class Manifest(_Model):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    origin: Origin
    env: Env
    multi_agent: bool
    agents: dict[str, str] | None
    """Each agent's module, where that was fixed in training."""
    modules: dict[str, Module]
    guards: dict[str, Any] | None = None

    def to_bytes(self) -> bytes:
        content = self.model_dump() | {"format_version": FORMAT_VERSION}
        return _readable(content | {"sha256": _checksum(content)}).encode() + b"\n"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_manifest(folder: Location) -> Manifest:
    file = folder / FILE
    if not file.is_file():
        raise damaged(file, "it is missing")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"it is not JSON: {error}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damaged(file, "it is not the manifest of a bundle")
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise IncurableError(
            f"{folder} is a bundle of format {version}, and this policyserve reads up to "
            f"{FORMAT_VERSION}. Upgrade policyserve."
        )
    if content.pop("sha256", None) != _checksum(content):
        raise damaged(file, "its content does not match its checksum")
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(file, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def damaged(file: Location, why: str) -> CheckpointError:
    return CheckpointError(
        f"The bundle's {file} is damaged ({why}). Copy the bundle again, or export it again."
    )


def _checksum(content: dict[str, Any]) -> str:
    """Of the content, not the bytes, so that a change of line endings does no harm."""
    return sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _readable(value: Any, indent: str = "") -> str:
    """Indented JSON that keeps short objects, and lists of numbers, on one line."""
    flat = json.dumps(value, allow_nan=False)
    if len(flat) + len(indent) <= 80 or "{" not in flat or not isinstance(value, dict | list):
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _readable(v, inner) for v in value) + f"\n{indent}]"
    fields = (f"{inner}{json.dumps(key)}: {_readable(v, inner)}" for key, v in value.items())
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
