"""How a simulator is named: `exec:COMMAND` or `tcp://HOST:PORT`."""

import os
import shlex
from urllib.parse import urlsplit

from policyserve.envs.redaction import redacted
from policyserve.errors import EnvError

EXEC, TCP = "exec:", "tcp://"


def is_simulator(name: object) -> bool:
    return isinstance(name, str) and name.startswith((EXEC, TCP))


def command_of(name: str) -> list[str]:
    """Split as a shell would split it. Nothing else of a shell applies, but for `~`."""
    try:
        words = shlex.split(name.removeprefix(EXEC), posix=os.name == "posix")
    except ValueError as error:
        # Where a quote is open, nobody can tell where a secret ends, so the command is not shown.
        raise EnvError(f"env (--env): the command cannot be split into words ({error}).") from error
    if not words:
        raise EnvError('env (--env): expected a command after exec:, as in "exec:node plant.js".')
    return [os.path.expanduser(word) for word in words]


def address_of(name: str) -> tuple[str, int]:
    try:
        parts = urlsplit(name)
        if parts.hostname and parts.port and name.rstrip("/") == TCP + parts.netloc:
            if "@" in parts.netloc:
                raise EnvError("env (--env): tcp:// takes no user or password.")
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise EnvError(f"env (--env): expected tcp://HOST:PORT, received {redacted(name)}.")
