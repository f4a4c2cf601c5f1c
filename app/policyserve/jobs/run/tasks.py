"""The one loop that sends out a job's tasks and tries them again, wherever the workers are."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import TypeVar

from policyserve.errors import EnvError, JobError, PolicyServeError, summarize
from policyserve.rollouts.envs.pool import EnvFault, Stopped

logger = logging.getLogger("policyserve")

T = TypeVar("T")

_MOST_FAULTS = 3
_MOST_LOSSES = 5
_POLL_S = 0.2


class WorkerLost(JobError):
    """A worker's process ended while it had a task."""


@dataclass
class Tries:
    """Which errors earn a task another try, and how many it has had."""

    doing: Callable[[int], str]
    """Ends the sentence "A worker died while it ..."."""
    retried: tuple[type[PolicyServeError], ...] = (EnvFault, WorkerLost)
    _failures: Counter[tuple[int, bool]] = field(default_factory=Counter)
    _faults: dict[int, EnvFault] = field(default_factory=dict)

    def allows(self, task: int, error: PolicyServeError) -> bool:
        return isinstance(error, self.retried) or self._follows_a_fault(task, error)

    def _follows_a_fault(self, task: int, error: PolicyServeError) -> bool:
        """A fault may take a simulator down with it, so that no new env can be made."""
        return isinstance(error, EnvError) and task in self._faults

    def count(self, task: int, error: PolicyServeError) -> None:
        if isinstance(error, EnvFault):
            self._faults[task] = error
        lost = isinstance(error, WorkerLost)
        self._failures[task, lost] += 1
        message = f"A worker died while it {self.doing(task)} ({error})." if lost else str(error)
        if self._follows_a_fault(task, error):
            message = f"{self._faults[task]} Then: {message}"
        message += " " * (not message.endswith("\n"))
        if (count := self._failures[task, lost]) >= (_MOST_LOSSES if lost else _MOST_FAULTS):
            raise JobError(f"{message}Gave up after {count} tries.") from error
        logger.warning("%sTrying again.", message)


def run_tasks(
    tasks: Iterable[int],
    submit: Callable[[int], Future[T]],
    capacity: int,
    on_result: Callable[[int, T], None],
    tries: Tries,
    should_stop: Callable[[], bool],
) -> None:
    waiting = deque(tasks)
    running: dict[Future[T], int] = {}
    try:
        while waiting or running:
            if should_stop():
                raise Stopped
            while waiting and len(running) < capacity:
                task = waiting.popleft()
                running[submit(task)] = task
            done = wait(running, _POLL_S, FIRST_COMPLETED).done
            # Successes first, so that they are stored even if the job then fails.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                task = running.pop(future)
                try:
                    result = future.result()
                except PolicyServeError as error:
                    if not tries.allows(task, error):
                        raise
                    tries.count(task, error)
                    waiting.appendleft(task)
                else:
                    on_result(task, result)
    finally:
        for future in running:
            future.cancel()


def run_here(work: Callable[[], T]) -> Future[T]:
    """On this very thread, which some simulators and Ctrl-C need."""
    future: Future[T] = Future()
    try:
        future.set_result(work())
    except PolicyServeError as error:
        future.set_exception(error)
    return future


def as_value(work: Callable[[], T]) -> T | PolicyServeError:
    """A worker returns its errors, so that whatever Ray raises means a lost worker."""
    try:
        return work()
    except PolicyServeError as error:
        return error
    except Exception as error:
        return JobError(f"A worker failed: {summarize(error)}")
