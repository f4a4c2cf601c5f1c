"""Have RLlib play a checkpoint: the RLlib that is installed here, or the owner's."""

import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.cures import flags
from policyserve.checkpoints.layout import CONSTRUCTOR_FILE, find_layout
from policyserve.checkpoints.pickles.state_files import find_state
from policyserve.checkpoints.recordings import Recording
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.envs import EnvSpec
from policyserve.errors import (
    CheckpointError,
    EnvError,
    InputError,
    PolicyServeError,
    UnsupportedError,
)
from policyserve.process.installs import has
from policyserve.storage import Location
from policyserve.verification.interpreter import ask, find_interpreter

_BESIDE_A_ROOT = ("params.json", "params.pkl", "result.json")


@dataclass(frozen=True, kw_only=True)
class RecordingOptions:
    """Which steps are wanted. The helper's Request says what each field means."""

    seeds: list[int]
    max_steps: int
    module_id: str | None
    every_module: bool = False
    needs_env: bool = False


def has_release(checkpoint: Checkpoint) -> bool:
    """Whether the Ray that is installed here is the one that wrote it."""
    return is_same_release(_installed(), checkpoint.ray_version)


def is_same_release(installed: str, saved: str | None) -> bool:
    return installed.split(".")[:2] == (saved or "").split(".")[:2]


def _installed() -> str:
    return metadata.version("ray") if has("ray") else "none"


def why_no_release(checkpoint: Checkpoint) -> str:
    return (
        f"Ray {checkpoint.ray_version or 'of an unknown release'} wrote it, and the Ray here is "
        f"{_installed()}."
    )


def require_release(checkpoint: Checkpoint, module_id: str | None) -> None:
    if not has_release(checkpoint):
        given = flags(checkpoint.options.given() | {"module_id": module_id})
        command = ["policyserve", "verify", str(checkpoint.location), *given, "--python", "PATH"]
        raise UnsupportedError(
            f"There is no reference to compare {checkpoint.location} with: "
            f"{why_no_release(checkpoint)}\nTo verify it with the Python that trained it, whose "
            f"path is PATH: {shlex.join(command)}"
        )


@dataclass(frozen=True)
class Reference:
    """The installed RLlib, with a checkpoint in a local folder and what it is to play."""

    name: str
    request: dict[str, Any]

    def play(
        self,
        make_env: Callable[[str, Any], Any] | None = None,
        call_env: Callable[[Callable[[], Any]], Any] | None = None,
        **more: Any,
    ) -> Recording:
        """In this process, so that envs and models which the caller has registered are known."""
        from policyserve.checkpoints.rllib.process_state import hushed, seeded
        from policyserve.verification.helper.failures import EnvFailure, Refusal
        from policyserve.verification.helper.recording import EnvAccess, Request, record

        by_name = make_env or (lambda *env: EnvSpec(*env).make())
        access = EnvAccess(by_name, call_env) if call_env else EnvAccess(by_name)
        try:
            with hushed(), seeded(0), redirect_stdout(sys.stderr):
                answer = record(Request(**self.request, **more), access)
        except Refusal as refusal:
            of_env = isinstance(refusal, EnvFailure)
            raise _refused(self.name, "RLlib", str(refusal), of_env) from refusal
        return _recording(self.name, answer, self.request["module_id"])


@dataclass(frozen=True)
class _OwnersReference(Reference):
    program: str

    def play(self, make_env: Any = None, call_env: Any = None, **more: Any) -> Recording:
        return _ask(self.name, self.program, self.request | more)[0]


@contextmanager
def reference_for(
    location: Location, options: SourceOptions, wanted: RecordingOptions, program: str | None = None
) -> Iterator[Reference]:
    """`program` is the owner's interpreter, if its RLlib is to play."""
    with request_for(location, options, wanted) as request:
        if program is None:
            yield Reference(str(location), request)
        else:
            yield _OwnersReference(str(location), request | {"imports": options.imports}, program)


def play_here(checkpoint: Checkpoint, wanted: RecordingOptions) -> Recording:
    require_release(checkpoint, wanted.module_id)
    with reference_for(checkpoint.location, checkpoint.options, wanted) as reference:
        return reference.play()


def play_there(
    python: Any, folder: Location, options: SourceOptions, wanted: RecordingOptions
) -> tuple[Recording, dict[str, Any]]:
    """The steps, and the helper's whole answer, with the networks that it traced."""
    program = find_interpreter(python)
    for name in options.imports:
        if name.endswith(".py") and not os.path.isfile(name):
            raise InputError(f"imports (--import): there is no file {name}.")
    with request_for(folder, options, wanted) as request:
        return _ask(folder, program, request | {"imports": options.imports, "trace": True})


def _ask(folder: object, program: str, request: dict[str, Any]) -> tuple[Recording, dict[str, Any]]:
    answer = ask(program, request)
    if "refusal" in answer:
        raise _refused(folder, f"The RLlib of {program}", answer["refusal"], answer["of_env"])
    return _recording(folder, answer, request["module_id"]), answer


def _recording(folder: object, answer: dict[str, Any], module_id: str | None) -> Recording:
    recording = Recording.from_plain(f"RLlib {answer['ray_version']}", answer)
    if module_id not in (None, *answer["module_ids"]):
        raise InputError(
            f"module_id (--module-id): expected one of {answer['module_ids']}, the modules of "
            f"{folder}, received {module_id!r}."
        )
    if not recording.episodes:
        why = "; ".join(f"{module_id}: {why}" for module_id, why in recording.idle.items())
        raise CheckpointError(f"RLlib gave no action with {folder} ({why}).")
    return recording


def _refused(folder: object, who: str, why: str, of_env: bool) -> PolicyServeError:
    why = why.rstrip(".")
    if of_env:
        return EnvError(
            f"{who} cannot play the env of {folder}: {why}. Give the env of training, with its "
            "wrappers, by --env and --env-config, or the module that registers it by --import."
        )
    return CheckpointError(
        f"{who} cannot play {folder}: {why}. If it needs code of yours, put that on PYTHONPATH, "
        "and give the module that registers it with --import. If you gave --env, check that it "
        "is the env of training. POLICYSERVE_DEBUG=1 shows the traceback."
    )


@contextmanager
def request_for(
    given: Location, options: SourceOptions, wanted: RecordingOptions
) -> Iterator[dict[str, Any]]:
    """RLlib wants the checkpoint's root, and most releases read only local files."""
    root, module_id, layout = given, wanted.module_id, find_layout(given)
    if layout and layout.root and _has_algorithm(layout.root):
        root, module_id = layout.root, module_id or layout.only
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(root.path), options.training_config
        if root.scheme:
            folder = Path(scratch, root.parent.name, root.name)
            names = [
                name for name, entry in root.listing(recursive=True).items() if not entry.is_dir
            ]
            for name in names:
                _download(root / name, folder / name)
            for name in _BESIDE_A_ROOT:
                _download(root.parent / name, folder.parent / name)
        if config and (remote := Location.parse(config)).scheme:
            config = str(_download(remote, Path(scratch, remote.name)))
        yield vars(wanted) | {
            "folder": str(folder),
            "module_id": module_id,
            "env": options.env,
            "env_config": options.env_config,
            "training_config": config,
        }


def _has_algorithm(root: Location) -> bool:
    return bool(find_state(root, "algorithm_state")) or (root / CONSTRUCTOR_FILE).is_file()


def _download(file: Location, target: Path) -> Path:
    if ".." not in target.parts and (data := file.read_if_there()) is not None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)
    return target
