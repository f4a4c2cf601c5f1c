"""Outside programs that stay up for a block."""

import subprocess
from contextlib import contextmanager, suppress

import psutil

from serving.servers import wait_until


@contextmanager
def daemon(command, log, ready, env=None, timeout=120):
    """Waits until `ready()`, and in the end kills the program and all that it started."""
    with log.open("w") as file:
        process = psutil.Popen(
            [str(part) for part in command], stdout=file, stderr=subprocess.STDOUT, env=env
        )

    def is_up():
        assert process.poll() is None, log.read_text()[-3000:]
        return ready()

    try:
        wait_until(is_up, timeout, f"{command[0]}, which logs to {log}")
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait(30)
