"""The parts of a Serve config that are ours: each builder's `args`, and the gateway's aliases."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from policyserve import spaces
from policyserve.api.aliases import check_aliases
from policyserve.checkpoints.source_options import OPTION_NAMES, SourceOptions
from policyserve.errors import InputError, PolicyServeError

ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
POLICIES_PREFIX = "/v1/policies/"

Name = Annotated[str, Field(pattern=f"^{ID_PATTERN}$")]
SpacePair = tuple[dict[str, Any], dict[str, Any]]
"""The observation space and the action space, in their JSON form."""
Model = TypeVar("Model", bound=BaseModel)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


if TYPE_CHECKING:
    _SourceKeys = _Strict
else:
    _SourceKeys = create_model(
        "_SourceKeys",
        __base__=_Strict,
        **{option.name: (option.type, option.default) for option in fields(SourceOptions)},
    )


class PolicyArgs(_SourceKeys):
    source: str = Field(min_length=1)
    module_id: str | None = Field(default=None, coerce_numbers_to_str=True)
    version: str | None = None
    """If given, a checkpoint of any other version is refused."""
    observation_space: dict[str, Any] | None = None
    action_space: dict[str, Any] | None = None
    """These two are a rule's, as a policy's description gives them."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    runtime: Literal["auto", "torch", "onnx"] = "auto"
    max_batch_size: int = Field(default=1024, ge=1)
    deadline_s: float = Field(default=5.0, gt=0, allow_inf_nan=False)
    log: str | None = Field(default=None, min_length=1)
    log_flush_s: float = Field(default=5.0, gt=0, le=3600)
    log_queue_bytes: int = Field(default=64 * 2**20, ge=1)

    @field_validator("observation_space", "action_space")
    @classmethod
    def _check_space(cls, form: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            return None if form is None else spaces.to_json(spaces.from_json(form))
        except (
            LookupError,
            ValueError,
            TypeError,
            AttributeError,
            AssertionError,
            PolicyServeError,
        ):
            raise ValueError(
                "expected a space as a policy's description gives it, such as "
                "{type: Discrete, n: 2, start: 0}"
            ) from None

    @model_validator(mode="after")
    def _check_pair(self) -> "PolicyArgs":
        if (self.observation_space is None) != (self.action_space is None):
            raise ValueError("give both observation_space and action_space, or neither")
        return self

    @property
    def is_rule(self) -> bool:
        if ":" not in self.source or "/" in self.source:  # which spares most servers the import
            return False
        from policyserve.rollouts.players.baselines import is_rule

        return is_rule(self.source)

    @property
    def spaces(self) -> SpacePair | None:
        seen, done = self.observation_space, self.action_space
        return (seen, done) if seen and done else None

    def source_options(self) -> SourceOptions:
        return SourceOptions.of(self.model_dump(include=set(OPTION_NAMES)))


class JobsArgs(_Strict):
    storage: str = Field(min_length=1)
    envs: dict[Name, str] = {}
    baselines: dict[Name, Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]] = {}
    scenarios: dict[Name, dict[str, Any]] = {}
    python: str | None = Field(default=None, min_length=1)
    max_workers: int | None = Field(default=None, ge=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"


class GatewayArgs(_Strict):
    """None: a change of `args` restarts replicas, so the gateway's settings are `user_config`."""


class GatewaySettings(_Strict):
    aliases: dict[str, dict[str, float]] = {}

    @field_validator("aliases", mode="before")
    @classmethod
    def _check(cls, aliases: Any) -> Any:
        if isinstance(aliases, Mapping):  # `production: cartpole` is short for all the weight
            aliases = {name: {to: 1} if isinstance(to, str) else to for name, to in aliases.items()}
        return check_aliases({} if aliases is None else aliases)


def parse(model: type[Model], value: Any, where: str) -> Model:
    """Validate, with an InputError that names the key as `where.key`."""
    if isinstance(value, Mapping):
        refuse_unknown_keys(value, model.model_fields, where)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] != "missing" and not isinstance(problem["input"], dict | list):
            reason += f"; received {problem['input']!r}"
        raise InputError(f"{(where + path).lstrip('.') or 'config'}: {reason}.") from None


def refuse_unknown_keys(given: Iterable[Any], known: Iterable[str], where: str) -> None:
    names = sorted(known)
    for key in given:
        if key not in names:
            close = get_close_matches(str(key).lower(), names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Expected one of {names}."
            path = f"{where}.{key}".lstrip(".")
            raise InputError(f"{path}: unknown key. {hint if names else 'It takes none.'}")


def absolute(source: str) -> str:
    """A config should work from any folder."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else source
