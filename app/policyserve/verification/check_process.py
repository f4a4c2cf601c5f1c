"""Run checks in a process of their own: beside a job's work, and where callbacks can do no harm."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import cloudpickle

from policyserve.checkpoints.imports import Imported
from policyserve.envs.tune_private import Registry
from policyserve.errors import CheckpointError, PolicyServeError, summarize
from policyserve.rollouts.players.lineup import Lineup
from policyserve.verification.check import Check
from policyserve.verification.comparison import Verification
from policyserve.verification.confinement import Confinement
from policyserve.verification.interpreter import run_python

Task = tuple[Imported, Check, Lineup]
Found = Verification | PolicyServeError
"""An error says why there was nothing to compare with."""


class CheckProcess:
    """Made on the caller's thread, since it pickles what a job is about to use. Run on any."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._confined = any(check.with_callbacks for _, check, _ in tasks)
        self._tasks = [_pickled(task) for task in tasks]
        self._registry = Registry.of_this_process()

    def run(self, should_stop: Callable[[], bool] = lambda: False) -> list[Found]:
        request = pickle.dumps((self._confined, self._registry, self._tasks))
        # Not by PYTHONPATH, which would reach an owner's Python that the check starts.
        path = list(map(os.path.abspath, sys.path))
        start = f"import sys; sys.path[:] = {path!a}; from {__name__} import main; main()"
        variables = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        answer = run_python(sys.executable, ["-P", "-c", start], request, variables, should_stop)
        return list(pickle.loads(answer))


def _pickled(task: Task) -> bytes | PolicyServeError:
    try:
        return bytes(cloudpickle.dumps(task))
    except Exception as error:
        return CheckpointError(f"It cannot be sent to another process ({summarize(error)}).")


def main() -> None:
    from policyserve.verification.helper import script

    request_file, answer_file = sys.argv[1:]
    del sys.argv[1:]
    script.begin(request_file)
    confined, registry, tasks = pickle.loads(Path(request_file).read_bytes())
    registry.restore()
    confinement = Confinement(os.path.dirname(answer_file)) if confined else None
    script.end(answer_file, pickle.dumps([_run(task, confinement) for task in tasks]))


def _run(task: bytes | PolicyServeError, confinement: Confinement | None) -> Found:
    if isinstance(task, PolicyServeError):
        return task
    try:
        _, check, lineup = pickle.loads(task)
        found: Verification = check.run(lambda _: lineup, confinement)
    except BaseException as error:  # a module that is imported may exit, or begin to train
        traceback.print_exc()
        kind = type(error) if isinstance(error, PolicyServeError) else CheckpointError
        return kind(summarize(error))
    return found
