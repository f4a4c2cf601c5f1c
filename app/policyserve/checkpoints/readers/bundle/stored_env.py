"""The env that a bundle names: without its secrets, and with no say over what code runs."""

from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import gymnasium
from pydantic import TypeAdapter

from policyserve.checkpoints.readers.bundle import env_config, manifest
from policyserve.checkpoints.readers.bundle.named_code import check_env_config, check_env_name
from policyserve.checkpoints.training.sampling import rules_of_release
from policyserve.envs import EnvSpec, redaction
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.errors import EnvError, InputError, summarize
from policyserve.storage import Location


def store_env(env: EnvSpec, origin: manifest.Origin) -> manifest.Env:
    with suppress(EnvError):  # then the stand-ins for its objects are left out
        env = env.opened()
    config, left_out = redaction.redacted(dict(env.config)), list[str]()
    form = env_config.encode(config, left_out)
    return manifest.Env(
        name=env.name,
        config=form,
        encoded=env_config.is_encoded(form),
        secrets=redaction.hidden_keys(config),
        left_out=left_out,
        sampler=_unusual_rules(env, origin),
    )


def _unusual_rules(env: EnvSpec, origin: manifest.Origin) -> dict[str, Any]:
    usual, rules = asdict(rules_of_release(origin.format, origin.ray_version)), asdict(env.rules)
    entry_point = getattr(gymnasium.registry.get(env.name or ""), "entry_point", None)
    if str(entry_point).startswith("gymnasium."):  # it is never told which sub-env it is
        del rules["workers"], rules["envs_per_worker"]
    return {name: value for name, value in rules.items() if value != usual[name]}


def read_env(stored: manifest.Env, origin: manifest.Origin, bundle: Location) -> EnvSpec:
    try:
        usual = asdict(rules_of_release(origin.format, origin.ray_version))
        rules = TypeAdapter(SamplerRules).validate_python(usual | stored.sampler)
    except ValueError as error:
        raise manifest.damaged(bundle / manifest.FILE, "env.sampler cannot be read") from error
    try:
        config = dict(env_config.decode(stored.config)) if stored.encoded else stored.config
    except (ValueError, TypeError, LookupError, ArithmeticError, InputError) as error:
        raise manifest.damaged(bundle / manifest.FILE, f"env.config: {summarize(error)}") from error
    return EnvSpec(
        stored.name,
        config,
        rules=rules,
        check_name=partial(check_env_name, stored.name or ""),
        check_config=partial(_check_config, stored),
    )


def what_it_lacks(stored: manifest.Env) -> list[str]:
    """For whoever exports it."""
    lacking = []
    if stored.name is None:
        lacking.append("The bundle names no env, so `evaluate` and `rollout` will need --env.")
    if stored.secrets:
        lacking.append(
            f"The secrets under {stored.secrets} are left out of the bundle's env config. A job "
            "takes them from --env-config or --scenario."
        )
    if set_by := stored.sampler.get("task_set_by"):
        lacking.append(f"In training, {set_by} set the env's task, so a job will need --env.")
    return lacking + [_lacks_objects(stored)] * bool(stored.left_out)


def _check_config(stored: manifest.Env) -> None:
    if stored.left_out:
        raise EnvError(_lacks_objects(stored))
    check_env_config(stored.config)


def _lacks_objects(stored: manifest.Env) -> str:
    return (
        f"A bundle is only data, so it does not hold the objects under {stored.left_out} in its "
        "env's config. To play it, give the whole config with --env-config."
    )
