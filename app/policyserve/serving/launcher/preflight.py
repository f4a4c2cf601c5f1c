"""Load a config's policies before any is served, so that a bad checkpoint is one clear line."""

import multiprocessing
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from policyserve.checkpoints.readers.bundle.reader import find_bundle
from policyserve.checkpoints.sources import locate
from policyserve.errors import CheckpointError, PolicyServeError
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.pinning import PinnedPolicy, pin


@dataclass(frozen=True)
class Loaded:
    args: PolicyArgs
    pinned: PinnedPolicy


def preflight(
    policies: Mapping[str, PolicyArgs],
    meanwhile: Callable[[], None] = lambda: None,
    serving: Mapping[str, Loaded] | None = None,
) -> dict[str, Loaded]:
    """A checkpoint or a rule loads in a child process, so its code and torch do not stay here.

    `meanwhile` is called once, while the child works. `serving` are the config's other policies.
    """
    loaded = {}
    for name, args in policies.items():
        if args.is_rule:
            continue
        try:
            place = locate(args.source)
            if find_bundle(place) if place.is_dir() else not place.is_file():  # or it is missing
                loaded[name] = Loaded(args, pin(args))
        except PolicyServeError as error:
            raise type(error)(f"policy {name}: {error}") from None
    if others := {name: it for name, it in policies.items() if name not in loaded}:
        in_order = dict(sorted(others.items(), key=lambda it: it[1].is_rule))
        known = {**(serving or {}), **loaded}
        beside = {name: replace(it.pinned, pickled=None) for name, it in known.items()}
        return loaded | _load_apart(in_order, beside, meanwhile)
    meanwhile()
    return loaded


def _load_apart(
    policies: dict[str, PolicyArgs], beside: dict[str, PinnedPolicy], meanwhile: Callable[[], None]
) -> dict[str, Loaded]:
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=_load_all, args=(policies, beside, sender))
    child.start()
    sender.close()
    loaded = {}
    try:
        meanwhile()
        for name, args in policies.items():
            try:
                result = results.recv()
            except EOFError:
                child.join()
                result = CheckpointError(
                    f"The process that loaded {args.source} ended with status {child.exitcode}."
                )
            if isinstance(result, PolicyServeError):
                raise type(result)(f"policy {name}: {result}")
            loaded[name] = Loaded(args, result)
    finally:
        child.kill()
        child.join()
        results.close()
    return loaded


def _load_all(
    policies: dict[str, PolicyArgs], beside: dict[str, PinnedPolicy], results: Connection
) -> None:
    """Rules come last, since they may take the spaces of the others."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, without a traceback
    pins: dict[str, PinnedPolicy] = {}
    for name, args in policies.items():
        try:
            key = args.model_dump_json()
            pinned = pins[key] = beside[name] = pins.get(key) or pin(args, beside)
        except PolicyServeError as error:
            results.send(type(error)(str(error)))
            return
        results.send(pinned)
