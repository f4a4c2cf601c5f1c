"""Serve policies over HTTP.

Give checkpoints and rules or, for replicas, autoscaling, GPUs and aliases, a Ray Serve config:
--print-config writes one to start from, and --config serves it and applies each saved change.
"""

import argparse
import os
from typing import TYPE_CHECKING, Any

from policyserve.checkpoints.source_options import OPTION_NAMES
from policyserve.cli import options
from policyserve.errors import InputError
from policyserve.process.installs import has, require

if TYPE_CHECKING:
    from policyserve.serving.arguments import JobsArgs, PolicyArgs

_CATALOG = {
    "envs": ("--env", "NAME=ENV"),
    "baselines": ("--baseline", "NAME=MODULE:RULE"),
    "scenarios": ("--scenario", "NAME=JSON"),
}
_NOT_WITH_CONFIG = (
    "storage",
    *_CATALOG,
    "python",
    "device",
    "runtime",
    "module_id",
    *sorted(OPTION_NAMES),
)
_FOR_A_RULE = ("imports", "guards", "log")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = f"{options.SOURCE_HELP}; or module:rule"
    parser.add_argument("sources", nargs="*", metavar="[ID=]SOURCE", help=what)
    parser.add_argument("--config", metavar="FILE", help="a Ray Serve config, in place of sources")
    parser.add_argument(
        "--no-ray", action="store_true", help="serve from this one process, which starts quickly"
    )
    parser.add_argument("--host", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, help="default: 8000")
    parser.add_argument(
        "--allow-no-auth",
        action="store_true",
        help="listen beyond loopback although POLICYSERVE_API_KEYS is not set",
    )
    parser.add_argument(
        "--allow-origin",
        action="append",
        metavar="URL",
        help="let web pages from there call the server, as in http://localhost:3000; repeatable",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="cuda shares one GPU among them")
    parser.add_argument("--runtime", choices=("auto", "torch", "onnx"), help="default: auto")
    parser.add_argument("--log", metavar="URI", help="write each decision and reward there")
    parser.add_argument("--storage", metavar="URI", help="turns on /v1/jobs, which writes there")
    for name, (flag, form) in _CATALOG.items():
        what = f"one of the {name} that jobs may ask for by NAME; repeatable"
        what += ". Without NAME=, the env whose spaces a rule has" * (name == "envs")
        parser.add_argument(flag, action="append", dest=name, metavar=form, help=what)
    parser.add_argument("--python", metavar="PATH", help="the interpreter that runs jobs' envs")
    parser.add_argument("--print-config", action="store_true", help="print the config and exit")
    options.add_source_options(parser, env_help="")


def run(args: argparse.Namespace) -> int:
    from policyserve.api.keys import NO_AUTH_VARIABLE
    from policyserve.api.origins import ORIGINS_VARIABLE, read_origin
    from policyserve.serving.launcher import config as configs
    from policyserve.serving.launcher.console import run_server
    from policyserve.serving.launcher.decision_logs import check_logs
    from policyserve.serving.launcher.following import ConfigFollower

    if bool(args.sources) == bool(args.config):
        raise InputError("Give either checkpoints, as [ID=]SOURCE, or --config FILE.")
    if not args.no_ray and not args.print_config:
        require("ray", "Serving on Ray", otherwise="pass --no-ray")
    if args.no_ray and args.storage:
        raise InputError("--storage turns on jobs, which need Ray. Leave out --no-ray.")
    if args.allow_no_auth:
        os.environ[NO_AUTH_VARIABLE] = "1"
    if args.allow_origin:
        origins = [read_origin(it, "--allow-origin") for it in args.allow_origin]
        os.environ[ORIGINS_VARIABLE] = ",".join(origins)

    for name in _NOT_WITH_CONFIG if args.config else ():
        if getattr(args, name, None):
            flag = (name[:-1] if name in (*_CATALOG, "imports") else name).replace("_", "-")
            raise InputError(f"--{flag} does not go with --config. Set it in {args.config}.")
    flags = {"host": args.host, "port": args.port}
    http_options = {key: it for key, it in flags.items() if it is not None}
    follower = ConfigFollower(args.config, http_options, log=_log(args)) if args.config else None
    if follower:
        config = follower.config
    else:
        policies = _policies(args)
        policies = _with_spaces(policies) if args.print_config else policies
        config = configs.build_config(policies, jobs=_jobs(args), **http_options)
    if args.print_config:
        configs.check_config(config, on_ray=has("ray") and not args.no_ray)
        print(configs.dump_config(config), end="")
        return 0
    check_logs(config)
    return run_server(config, on_ray=not args.no_ray, follower=follower)


def _policies(args: argparse.Namespace) -> "dict[str, PolicyArgs]":
    from policyserve.checkpoints.sources import open_checkpoint
    from policyserve.checkpoints.teams import acting_modules, plays_whole
    from policyserve.serving.arguments import PolicyArgs, absolute

    given = options.source_options(args)
    shared: dict[str, Any] = given.given()
    shared |= {
        "device": args.device or "auto",
        "runtime": args.runtime or "auto",
        "log": _log(args),
    }
    policies, rule_env = {}, _take_rule_env(args)
    for argument in args.sources:
        name, source = options.split_named_source(argument)
        if source.endswith((".yaml", ".yml")):
            raise InputError(f"{source} is a config. Serve it with --config {source}.")
        name, own = name or "default", shared
        modules: dict[str, str | None] = {name: None}
        if PolicyArgs(source=source or ".").is_rule:
            own = {key: shared[key] for key in shared.keys() & _FOR_A_RULE} | {"env": rule_env}
        elif args.module_id is not None:
            modules = {name: open_checkpoint(source, given).choose_module(args.module_id)}
        elif (checkpoint := open_checkpoint(source, given)).multi_agent:
            modules = {f"{name}.{module}": module for module in acting_modules(checkpoint)}
            if plays_whole(checkpoint):
                modules[name] = None
        for policy_id, module in modules.items():
            if policy_id in policies:
                raise InputError(
                    f"Two sources have the ID {policy_id!r}. Name each of them, as ID=SOURCE."
                )
            policies[policy_id] = PolicyArgs(source=absolute(source), module_id=module, **own)
    if rule_env and not any(it.is_rule for it in policies.values()):
        raise InputError(
            f"--env: expected NAME=ENV, since no source is a rule, received {rule_env!r}."
        )
    return policies


def _take_rule_env(args: argparse.Namespace) -> str | None:
    """The first --env that has no name. The others are for jobs."""
    unnamed: str | None = next((it for it in args.envs or () if it and "=" not in it), None)
    if unnamed:
        args.envs.remove(unnamed)
    return unnamed


def _with_spaces(policies: "dict[str, PolicyArgs]") -> "dict[str, PolicyArgs]":
    """A config spells out a rule's spaces, so that it needs no env and no other policy."""
    from policyserve.serving.launcher.preflight import preflight

    rules = [name for name, it in policies.items() if it.is_rule]
    loaded = preflight(policies) if rules else {}
    for name in rules:
        seen, done = loaded[name].pinned.spaces or (None, None)
        update = {"env": None, "observation_space": seen, "action_space": done}
        policies = policies | {name: policies[name].model_copy(update=update)}
    return policies


def _jobs(args: argparse.Namespace) -> "JobsArgs | None":
    from policyserve.serving.arguments import JobsArgs, absolute, parse
    from policyserve.storage import Location

    catalog = {name: options.by_name(*how, getattr(args, name)) for name, how in _CATALOG.items()}
    python = {"python": absolute(args.python)} if args.python else {}
    if args.storage is None:
        flags = [flag for name, (flag, _) in _CATALOG.items() if catalog[name]]
        if flags := flags + ["--python"] * bool(python):
            raise InputError(f"{flags[0]} is for jobs, which need --storage URI as well.")
        return None
    return parse(JobsArgs, {"storage": str(Location.parse(args.storage)), **catalog, **python}, "")


def _log(args: argparse.Namespace) -> str | None:
    from policyserve.storage import Location, is_uri

    if args.log == "":
        raise InputError("--log: expected a folder, s3:// or gs://, received nothing.")
    return args.log if args.log is None or is_uri(args.log) else str(Location.parse(args.log))
