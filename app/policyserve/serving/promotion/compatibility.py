"""Whether an alias's callers can go on with the policies that it is moved to."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from policyserve import spaces
from policyserve.api.aliases import SPACES, modules_differ, modules_of
from policyserve.api.descriptions import Description
from policyserve.checkpoints.inspection import inspect
from policyserve.errors import CheckpointError, InputError, PolicyServeError, summarize
from policyserve.process.installs import explaining_missing
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.promotion.alias_file import AliasFile, shares

logger = logging.getLogger("policyserve")

Modules = list[Description]
"""The spaces of each module that a policy serves."""


def check_spaces(file: AliasFile, served: Mapping[str, Description], *, force: bool) -> None:
    """`served` is what a server says of its policies. The sources tell of any that it lacks."""
    before, new = shares(file.promoted_from or {}), sorted(shares(file.weights()))
    old = [] if force else sorted(before)
    if before.keys() >= set(new) or len(names := sorted({*new, *old})) < 2:
        return
    known = {name: modules_of(served[name]) for name in names if name in served}
    if len(known) < len(names) and file.promoted_from:  # a rollback waits for no storage
        known = _from_sources(file, names, served)
    for name in (it for it in new if it in known):
        for other in (it for it in known if modules_differ(known[name], known[it])):
            if other in new:
                raise InputError(
                    f"{file.alias} cannot share episodes among {new}, whose spaces differ. Give "
                    "weight only to policies of one env."
                )
            if all(modules_differ(known[name], known[it]) for it in old if it in known):
                raise InputError(
                    f"The spaces differ, so callers of {file.alias} would fail. {other} "
                    f"{_describe(known[other])}, and {name} {_describe(known[name])}. If the "
                    "callers change with it, pass --force."
                )


def add_source(file: AliasFile, policy_id: str, source: str | None) -> bool:
    """Whether it was added. It is read first, since one bad source spoils a whole config."""
    if source is None or not file.add_policy(policy_id, source):
        return False
    # A cluster's files are out of our reach, and only the server imports a rule.
    if not (file.is_manifest or file.policies()[policy_id].is_rule):
        try:
            _read_modules(file.policies()[policy_id], Path(file.path).expanduser().parent)
        except PolicyServeError as error:
            raise InputError(
                f"--source: {error} If only the server can read it, add it to {file.path} by hand."
            ) from error
    return True


def _from_sources(
    file: AliasFile, names: list[str], served: Mapping[str, Description]
) -> dict[str, Modules]:
    policies, known = file.policies(), {}
    if all(policies[name] == policies[names[0]] for name in names):
        return {}
    for name in names:
        try:
            known[name] = _read_modules(policies[name], Path(file.path).expanduser().parent)
        except PolicyServeError as error:
            if name in served:
                known[name] = modules_of(served[name])
            else:
                logger.warning(
                    "The spaces of %s were not checked. With --wait, a server that has it is "
                    "asked. %s",
                    *(name, summarize(error)),
                )
    return known


def _read_modules(args: PolicyArgs, beside: Path) -> Modules:
    """It runs none of a checkpoint's code."""
    if args.is_rule:
        if not args.spaces:
            raise CheckpointError("A rule has none until it is served.")
        return [dict(zip(SPACES, args.spaces, strict=True))]
    source = args.source
    # A relative path starts where the server runs, which is often beside its config.
    if source != "demo" and not os.path.exists(source) and os.path.exists(beside / source):
        source = str(beside / source)
    options = args.source_options().given()
    options = {key: options[key] for key in options.keys() - {"imports", "guards"}}
    with explaining_missing("Reading it"):
        modules: Modules = [
            *inspect(source, module_id=args.module_id, **options)["modules"].values()
        ]
    for module in modules:
        try:
            for kind in SPACES:
                spaces.from_json(module[kind])
        except (LookupError, ValueError, PolicyServeError):
            raise CheckpointError(module.get("refused", "Its spaces are unknown.")) from None
    return modules


def _describe(modules: Modules) -> str:
    pairs = ([str(spaces.from_json(it[kind]))[:200] for kind in SPACES] for it in modules)
    return " or ".join(dict.fromkeys(f"takes {seen} and gives {done}" for seen, done in pairs))
