"""Every error that policyserve raises. Each has a stable `code` and says what to do.

PolicyServeError
├── InputError             an argument, option or request is wrong
│   ├── OutsideSpaceError  strict guards refused an observation
│   ├── StateVersionError  a state token was made by another version of the policy
│   └── TooLargeError      a request is past a stated limit
├── CheckpointError        a source is missing, damaged or needs code that is not here
│   └── UnsupportedError   it is sound, but we cannot be sure to act as RLlib does
│       └── IncurableError
├── StorageError           a folder or bucket cannot be reached
├── EnvError               an environment cannot be made, or does not fit the policy
├── ActionError            the policy could not compute an action
├── JobError               a job failed while it ran
│   └── CheckError         its policy or its episodes differ from RLlib's, so it gives no score
└── ServerError            a server did not start, or gave an answer that is not ours
    ├── NotFoundError      it has no such route or job
    │   └── UnknownPolicyError
    ├── UnauthorizedError  the API key is missing, wrong or may not do this
    └── UnavailableError   it is full, not ready or out of reach; a later try may work
"""

import logging
import re
from enum import Enum
from typing import ClassVar, Self

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control codes other than tab and newline, and the marks that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class PolicyServeError(Exception):
    code: ClassVar[str] = "internal_error"
    http_status: ClassVar[int] = 500
    exit_code: ClassVar[int] = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(PolicyServeError):
    code = "invalid_input"
    http_status = 422
    exit_code = 2


class OutsideSpaceError(InputError):
    code = "observation_outside_space"


class StateVersionError(InputError):
    code = "state_version_mismatch"
    http_status = 409


class TooLargeError(InputError):
    code = "too_large"
    http_status = 413


class Cure(Enum):
    """An option that may get past a refusal. Each value is its flag, with a placeholder."""

    IMPORT = "--import", "MODULE"
    TRAINING_CONFIG = "--training-config", "FILE"
    ENV = "--env", "ENV"
    PYTHON = "--python", "PATH"


class CheckpointError(PolicyServeError):
    code = "bad_checkpoint"
    exit_code = 2
    commands: tuple[str, ...] = ()
    """Its cures as whole commands, once the source is known."""

    def __init__(self, reason: str, *cures: Cure) -> None:
        super().__init__(reason)
        self.reason, self.cures = printable(reason), cures

    def __str__(self) -> str:
        return printable("\n".join((self.reason, *self.commands)))

    def reworded(self, reason: str) -> Self:
        return type(self)(reason, *self.cures)


class UnsupportedError(CheckpointError):
    """What is unsupported here may still run in the Python that trained it."""

    code = "unsupported"
    http_status = 422


class IncurableError(UnsupportedError):
    """The checkpoint lacks something, or its actions do not repeat, in any Python."""


class StorageError(PolicyServeError):
    code = "storage_error"
    exit_code = 2


class EnvError(PolicyServeError):
    code = "bad_env"
    http_status = 422
    exit_code = 2


class ActionError(PolicyServeError):
    code = "action_failed"
    http_status = 422


class JobError(PolicyServeError):
    code = "job_failed"


class CheckError(JobError):
    code = "check_failed"


class ServerError(PolicyServeError):
    code = "server_error"


class NotFoundError(ServerError):
    code = "not_found"
    http_status = 404
    exit_code = 2


class UnknownPolicyError(NotFoundError):
    code = "unknown_policy"


class UnauthorizedError(ServerError):
    code = "unauthorized"
    http_status = 401
    exit_code = 2


class UnavailableError(ServerError):
    code = "unavailable"
    http_status = 503


def summarize(error: BaseException) -> str:
    """Another library's exception as one bounded line, to quote in a message of ours."""
    text = printable(" ".join(str(error).split()))
    if isinstance(error, PolicyServeError):
        return text
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def printable(text: str) -> str:
    """Text that cannot steer a terminal. Colours are dropped, and other codes are spelt out."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n"))
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)


def _guard_record(record: logging.LogRecord) -> bool:
    """A logger's filter, for programs that use the library with handlers of their own."""
    message = record.getMessage()
    if (safe := printable(message)) != message:
        record.msg, record.args = safe, None
    return True


logging.getLogger("policyserve").addFilter(_guard_record)
