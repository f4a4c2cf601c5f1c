"""Ray Serve configs: make one, read one, and find the mistakes that Serve would let pass."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from policyserve.errors import InputError
from policyserve.serving.arguments import (
    ID_PATTERN,
    POLICIES_PREFIX,
    GatewayArgs,
    GatewaySettings,
    JobsArgs,
    PolicyArgs,
    parse,
)
from policyserve.serving.launcher import serve_schema

Config = dict[str, Any]

GATEWAY, POLICY, JOBS = (f"policyserve.serving:{name}" for name in ("gateway", "policy", "jobs"))
HISTORY_KEY = "policyserve_rollback"
"""Where `promote` keeps earlier splits in JSON, which has no comments. Serve ignores it."""
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
# Frees the slot of a stalled upload. It also cuts WebSocket streams, so it is long: an action's
# own deadline is the policy's `deadline_s`.
_CONNECTION_LIMIT_S = 600
_DEPLOYMENT_NAMES = {GATEWAY: "Gateway", POLICY: "Policy"}


def build_config(
    policies: Mapping[str, PolicyArgs],
    *,
    jobs: JobsArgs | None = None,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
) -> Config:
    # No policy ID starts with an underscore, so these names cannot clash with one.
    applications: list[Config] = [{"name": "_gateway", "route_prefix": "/", "import_path": GATEWAY}]
    # Half of the GPU stays free for the replicas that an update starts.
    gpu_share = math.floor(500 / max(1, len(policies))) / 1000
    applications += [policy_application(name, args, gpu_share) for name, args in policies.items()]
    if jobs is not None:
        applications.append(_application("_jobs", "/v1/jobs", JOBS, jobs))
    http_options = {"host": host, "port": port, "request_timeout_s": _CONNECTION_LIMIT_S}
    return {"http_options": http_options, "applications": applications}


def policy_application(policy_id: str, args: PolicyArgs, gpu_share: float = 0.25) -> Config:
    deployment: Config = {"name": "Policy", "num_replicas": 1}
    if args.device == "cuda":
        deployment["ray_actor_options"] = {"num_cpus": 0.01, "num_gpus": gpu_share}
    application = _application(policy_id, POLICIES_PREFIX + policy_id, POLICY, args)
    return application | {"deployments": [deployment]}


def policy_applications(config: Config) -> Iterator[Config]:
    return (app for app in config["applications"] if builder_of(app) == POLICY)


def aliases_of(config: Config) -> dict[str, dict[str, float]]:
    """Of a config that has been checked."""
    gateway = next(app for app in config["applications"] if builder_of(app) == GATEWAY)
    settings = [deployment.get("user_config") for deployment in gateway.get("deployments", [])]
    return GatewaySettings.model_validate(next(filter(None, settings), {})).aliases


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config, sort_keys=False)


def as_config(config: Any, path: str | os.PathLike[str]) -> Config:
    if not isinstance(config, dict):
        raise InputError(
            f"{path} is not a Ray Serve config. `policyserve serve SOURCE --print-config` "
            "writes one to start from."
        )
    given = config.get("http_options") or {}
    if not isinstance(given, dict):
        raise InputError(f"http_options: expected keys such as host and port, received {given!r}.")
    served = {key: it for key, it in config.items() if key != HISTORY_KEY}
    return served | {"http_options": build_config({})["http_options"] | given}


def check_config(config: Config, *, on_ray: bool = True) -> None:
    """Raise an InputError at the first mistake. Without Ray, options of Ray's alone pass."""
    serve_schema.check_keys(config)
    (serve_schema.check_with_ray if on_ray else serve_schema.check_without_ray)(config)
    places = {f"applications[{i}]": app for i, app in enumerate(config["applications"])}
    policy_ids = [app.get("name") for app in policy_applications(config)]
    # The gateway comes last, or a mistake in a policy would show as one in an alias.
    for where, application in sorted(places.items(), key=lambda it: builder_of(it[1]) == GATEWAY):
        _check_application(application, where, policy_ids)
    if GATEWAY not in map(builder_of, places.values()):
        raise InputError(
            f"applications: expected one with import_path {GATEWAY} and route_prefix /. It "
            "answers the listing, health and readiness routes."
        )


def check_jobs(config: Config) -> None:
    """Raise if jobs could not write their results, or find the envs and rules on offer."""
    import gymnasium

    from policyserve.envs import EnvSpec
    from policyserve.envs.simulators.addresses import is_simulator
    from policyserve.envs.simulators.factories import simulators_named
    from policyserve.rollouts.players.baselines import Baseline
    from policyserve.storage import Location
    from policyserve.verification.interpreter import find_interpreter

    for application in config["applications"]:
        if builder_of(application) == JOBS and not application.get("runtime_env"):
            args = JobsArgs(**application["args"])
            if args.python is not None:
                find_interpreter(args.python)
            for env in args.envs.values():
                if is_simulator(env):
                    simulators_named(env)
                if is_simulator(env) or args.python:
                    continue
                make = EnvSpec(env).maker()
                # Only making it tells a misspelt ID from one that leaves out its version.
                if ":" not in env and env not in gymnasium.registry:
                    make().close()
            for baseline in args.baselines.values():
                Baseline.of(baseline)
            Location.parse(args.storage).check_writable()


def _check_application(application: Config, where: str, policy_ids: list[Any]) -> None:
    builder, args = builder_of(application), application.get("args", {})
    if builder == POLICY:
        name = application.get("name", "")
        if not re.fullmatch(ID_PATTERN, name):
            raise InputError(
                f"{where}.name: expected a policy ID of letters, digits, '_', '.' and '-' that "
                f"starts with a letter or digit, received {name!r}."
            )
        prefix = POLICIES_PREFIX + name
        _check_device(parse(PolicyArgs, args, f"{where}.args"), application, where)
    elif builder == JOBS:
        prefix = "/v1/jobs"
        parse(JobsArgs, args, f"{where}.args")
    elif builder == GATEWAY:
        prefix = "/"
        parse(GatewayArgs, args, f"{where}.args")
    elif builder.startswith("policyserve"):
        raise InputError(
            f"{where}.import_path: expected one of {[GATEWAY, POLICY, JOBS]}, received {builder!r}."
        )
    else:
        return  # the user's own application
    if (given := application.get("route_prefix")) != prefix:
        raise InputError(f"{where}.route_prefix: expected {prefix!r}, received {given!r}.")
    for index, deployment in enumerate(application.get("deployments", [])):
        place, name = f"{where}.deployments[{index}]", deployment["name"]
        if name != (expected := _DEPLOYMENT_NAMES.get(builder, name)):
            raise InputError(f"{place}.name: expected {expected!r}, received {name!r}.")
        if index and builder in _DEPLOYMENT_NAMES:
            raise InputError(f"{place}: {name!r} is listed twice. Merge the two entries.")
        if builder == GATEWAY:
            _check_aliases(deployment.get("user_config") or {}, f"{place}.user_config", policy_ids)
        elif builder == POLICY and deployment.get("user_config") is not None:
            raise InputError(f"{place}.user_config: a policy takes none. Its settings are `args`.")


def _check_device(args: PolicyArgs, application: Config, where: str) -> None:
    deployments = application.get("deployments", [])
    has_gpu = any(d.get("ray_actor_options", {}).get("num_gpus") for d in deployments)
    if args.device == "cuda" and not has_gpu:
        raise InputError(
            f"{where}.args.device: cuda needs a share of a GPU. Add "
            "`deployments: [{name: Policy, ray_actor_options: {num_gpus: 0.25}}]`."
        )


def _check_aliases(user_config: Any, where: str, policy_ids: list[Any]) -> None:
    for alias, weights in parse(GatewaySettings, user_config, where).aliases.items():
        if alias in policy_ids:
            raise InputError(f"{where}.aliases.{alias}: a policy has this ID. Rename one of them.")
        for target in weights.keys() - set(policy_ids):
            raise InputError(
                f"{where}.aliases.{alias}: expected policy IDs from {policy_ids}, "
                f"received {target!r}."
            )


def _application(name: str, prefix: str, builder: str, args: PolicyArgs | JobsArgs) -> Config:
    arguments = args.model_dump(exclude_defaults=True)
    return {"name": name, "route_prefix": prefix, "import_path": builder, "args": arguments}


def builder_of(application: Config) -> str:
    """Serve also takes `module.name` for `module:name`."""
    path: str = application["import_path"]
    return path if ":" in path else ":".join(path.rsplit(".", 1))
