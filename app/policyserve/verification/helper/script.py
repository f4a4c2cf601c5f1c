"""The helper as a program of the owner's interpreter: a request file in, an answer file out."""

from __future__ import annotations

import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from . import progress
from .failures import EnvFailure, Refusal, explain
from .owners_code import forbid_training, import_module, load_gpu_tensors_on_cpu

NO_RLLIB = 97
"""The exit code of an interpreter that lacks it."""


def main(request_file: str, answer_file: str) -> None:
    begin(request_file)
    # These need NumPy and RLlib, which `begin` has found.
    from . import plain
    from .recording import Request, record

    try:
        request = plain.loads(Path(request_file).read_bytes())
        stopped = [name for name in request.pop("imports") if not import_module(name)]
        progress.tick()
        answer = plain.dumps({**record(Request(**request)), "imports_train": bool(stopped)})
    except (Refusal, TypeError) as error:
        traceback.print_exc()
        answer = plain.dumps({"refusal": explain(error), "of_env": isinstance(error, EnvFailure)})
    end(answer_file, answer)


def begin(request_file: str) -> None:
    progress.file = request_file
    progress.tick()
    threading.Thread(
        target=_end_with, args=(os.getppid(), os.path.dirname(request_file)), daemon=True
    ).start()
    faulthandler.enable()
    if hasattr(faulthandler, "register"):  # so that the log shows where it hung
        faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    try:
        import ray.rllib  # noqa: F401
    except ImportError as error:
        print(f"RLlib cannot be imported ({error})", file=sys.stderr)
        sys.exit(NO_RLLIB)
    load_gpu_tensors_on_cpu()
    forbid_training()
    progress.tick()


def end(answer_file: str, answer: bytes) -> None:
    Path(answer_file).write_bytes(answer)
    # An env's threads would keep the interpreter from ending.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _end_with(parent: int, scratch: str) -> None:
    """We have a process group of our own, which a SIGKILL of the caller's does not reach."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(scratch, ignore_errors=True)  # the request may hold an env's secrets
    os.killpg(0, signal.SIGKILL)
