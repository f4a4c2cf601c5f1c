"""What a server's jobs may ask for. Callers choose by name: only the operator names code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from pydantic_core import to_jsonable_python

from policyserve.envs.redaction import hidden_keys, redacted
from policyserve.errors import InputError, JobError, UnavailableError, UnknownPolicyError
from policyserve.jobs.queue.schemas import JobRequest, PinnedRequest, ServedSource
from policyserve.jobs.settings import check_sources
from policyserve.rollouts.players.baselines import RANDOM, is_rule
from policyserve.wire.job_options import MOST_SERVED_EPISODES

Served = Mapping[str, ServedSource | None]
"""By policy ID; None while a policy is loading."""

_MOST_PLAYED = 32 * MOST_SERVED_EPISODES
_MOST_RESULTS = 256
_MOST_VALUES = 1000
_DEEPEST = 8


@dataclass(frozen=True)
class Catalog:
    envs: Mapping[str, str] = field(default_factory=dict)
    baselines: Mapping[str, str] = field(default_factory=dict)
    scenarios: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    python: str | None = None

    def pin(self, request: JobRequest, served: Served, now: str) -> PinnedRequest:
        if request.env is not None and request.env not in self.envs:
            raise InputError(
                f"env: expected one of the names that the operator configured, "
                f"{sorted(self.envs)}, received {request.env!r}. Leave it out to play the "
                "checkpoint's own env."
            )
        if len(set(request.policies)) < len(request.policies):
            raise InputError(f"policies: expected each ID once, received {request.policies}.")
        if request.matches > _MOST_RESULTS:
            raise InputError(
                f"policies: expected up to {_MOST_RESULTS} results, one for each policy, scenario "
                f"and opponent in cross-play, received {request.matches}."
            )
        if (played := request.episodes * request.matches) > _MOST_PLAYED:
            raise InputError(
                f"episodes: expected up to {_MOST_PLAYED:,} for all policies and scenarios "
                f"together, received {played:,}."
            )
        pinned = PinnedRequest(
            created=now,
            request=request,
            sources=[self._source("policies", name, served) for name in request.policies],
            env=None if request.env is None else redacted(self.envs[request.env]),
            python=self.python,
            scenarios=self._scenarios(request),
            opponents={
                agent: self._source("opponents", name, served)
                for agent, name in request.opponents.items()
            },
        )
        check_sources(pinned.settings(), request.policies, bool(request.opponents))
        sources = [*pinned.sources, *pinned.opponents.values()]
        if pinned.env is None and all(isinstance(source, str) for source in sources):
            raise InputError(f"env: baselines name none, so give one of {sorted(self.envs)}.")
        return pinned

    def with_secrets(self, served: Callable[[], Served], pinned: PinnedRequest) -> PinnedRequest:
        """Puts back what `pin` left out, from what the server is configured with now."""

        def source(name: str, held: ServedSource | str) -> ServedSource | str:
            if isinstance(held, str) or not hidden_keys(held.options):
                return held
            for its, now in served().items():
                is_named = now and its in (name, f"{name}.{now.module_id}")
                if now and is_named and _as_stored(now.options) == held.options:
                    return held.model_copy(update={"options": now.options})
            raise _gone(f"the policy {name}")

        def scenario(name: str, held: dict[str, Any]) -> dict[str, Any]:
            if hidden_keys(held) and _as_stored(self.scenarios.get(name)) != held:
                raise _gone(f"the scenario {name}")
            return self.scenarios[name] if hidden_keys(held) else held

        if hidden_keys(env := pinned.env):
            env = self.envs.get(pinned.request.env or "")
            if redacted(env) != pinned.env:
                raise _gone(f"the env {pinned.request.env}")
        names = pinned.request.opponents
        return pinned.model_copy(
            update={
                "env": env,
                "sources": list(map(source, pinned.request.policies, pinned.sources)),
                "opponents": {a: source(names[a], it) for a, it in pinned.opponents.items()},
                "scenarios": {name: scenario(name, it) for name, it in pinned.scenarios.items()},
            }
        )

    def _scenarios(self, request: JobRequest) -> dict[str, dict[str, Any]]:
        if isinstance(request.scenarios, dict):
            for name, config in request.scenarios.items():
                _check_numbers(name, config)
            return request.scenarios
        names = request.scenarios
        if len(set(names)) < len(names) or not self.scenarios.keys() >= set(names):
            raise InputError(
                "scenarios: expected names that the operator configured, each once, from "
                f"{sorted(self.scenarios)}, received {names}."
            )
        return {name: redacted(self.scenarios[name]) for name in names}

    def _source(self, where: str, name: str, served: Served) -> ServedSource | str:
        """`game` stands for a multi-agent checkpoint that is served as `game.<module ID>`."""
        baselines = {RANDOM: RANDOM, **self.baselines}
        found = [served[name]] if name in served else []
        found = found or [
            source
            for its, source in served.items()
            if (its == f"{name}.{source.module_id}" if source else its.startswith(f"{name}."))
        ]
        if found and name in self.baselines:
            raise InputError(f"{where}: {name!r} is both a policy and a baseline of this server.")
        if not found and name in baselines:
            return baselines[name]
        if None in found:
            raise UnavailableError(f"The policy {name!r} has not loaded yet.")
        if len({source.location for source in found if source}) != 1:
            raise UnknownPolicyError(
                f"{where}: expected IDs from {sorted(served)} or the baselines "
                f"{sorted(baselines)}, received {name!r}."
            )
        assert found[0] is not None
        if is_rule(rule := found[0].location):
            raise InputError(
                f"{where}: {name!r} is a served rule, and a job takes a rule as a baseline. Offer "
                f"it under another name, with --baseline NAME={rule}."
            )
        return found[0].model_copy(update={"options": redacted(found[0].options)})


def _as_stored(config: Any) -> Any:
    return to_jsonable_python(redacted(config))


def _gone(what: str) -> JobError:
    return JobError(
        f"A job stores no secrets, and this server no longer has {what} as it was when the job "
        "was submitted. Submit it again."
    )


def _check_numbers(name: str, config: dict[str, Any]) -> None:
    """An env may take a string for a file or a class, so those are the operator's to give."""
    level, count = list(config.values()), 0
    for _ in range(_DEEPEST):
        if (count := count + len(level)) > _MOST_VALUES:
            break
        for value in level:
            if isinstance(value, str) or (isinstance(value, float) and not isfinite(value)):
                raise InputError(
                    f"scenarios.{name}: expected finite numbers and booleans, received "
                    f"{value!r:.80}. Only a scenario that the operator configured may hold text."
                )
        nested = [value for value in level if isinstance(value, dict | list)]
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise InputError(
            f"scenarios.{name}: expected up to {_MOST_VALUES} values, nested up to {_DEEPEST} deep."
        )
