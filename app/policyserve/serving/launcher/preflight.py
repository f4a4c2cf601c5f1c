"""Load a config's policies before any is served, so that a bad checkpoint is one clear line."""

import multiprocessing
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
    policies: Mapping[str, PolicyArgs], meanwhile: Callable[[], None] = lambda: None
) -> dict[str, Loaded]:
    """A checkpoint loads in a child process, so that its code, torch and RLlib do not stay here.

    `meanwhile` is called once, while the child works.
    """
    loaded = {}
    for name, args in policies.items():
        try:
            place = locate(args.source)
            if find_bundle(place) if place.is_dir() else not place.is_file():  # or it is missing
                loaded[name] = Loaded(args, pin(args))
        except PolicyServeError as error:
            raise type(error)(f"policy {name}: {error}") from None
    if others := {name: it for name, it in policies.items() if name not in loaded}:
        return loaded | _load_apart(others, meanwhile)
    meanwhile()
    return loaded


def _load_apart(
    policies: Mapping[str, PolicyArgs], meanwhile: Callable[[], None]
) -> dict[str, Loaded]:
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=_load_all, args=(list(policies.values()), sender))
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


def _load_all(policies: list[PolicyArgs], results: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, without a traceback
    pins: dict[str, PinnedPolicy] = {}
    for args in policies:
        try:
            key = args.model_dump_json()
            pinned = pins[key] = pins.get(key) or pin(args)
        except PolicyServeError as error:
            results.send(type(error)(str(error)))
            return
        results.send(pinned)
