"""Run the helper in another interpreter, the owner's or ours, and leave nothing behind there."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from shutil import which
from typing import Any

import psutil

from policyserve.errors import CheckpointError, InputError, PolicyServeError, summarize
from policyserve.rollouts.envs.pool import Stopped
from policyserve.verification import helper
from policyserve.verification.helper import plain, progress, script

TIMEOUT_VARIABLE = "POLICYSERVE_PYTHON_TIMEOUT"
_TIMEOUT_S, _START_S = 300, 30
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.M)

# The helper gets a package name of its own. Its folder stays off sys.path, where its files would
# hide the owner's modules of the same names.
_START = """
import sys
if sys.version_info < (3, 7):
    sys.exit("it is Python %d.%d, and 3.7 is the oldest that works" % sys.version_info[:2])
import importlib.util
spec = importlib.util.spec_from_file_location("policyserve_helper", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
module, files, sys.argv[1:] = sys.argv[2], sys.argv[3:], []
importlib.import_module("policyserve_helper." + module).main(*files)
"""
_RELEASE = "import ray, tree; print(ray.__version__)"
_CACHES = ("TMPDIR", "KERAS_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR", "RAY_TMPDIR")


def ask(program: str, request: dict[str, Any]) -> dict[str, Any]:
    try:
        encoded = plain.dumps(request)
    except TypeError as error:
        raise InputError(f"env_config: with python=, it must be JSON, but {error}.") from error
    arguments = helper_command("script")
    return dict(plain.loads(run_python(program, arguments, encoded, {"CUDA_VISIBLE_DEVICES": ""})))


def helper_command(module: str) -> list[str]:
    """The arguments with which a Python runs the `main` of one of the helper's modules."""
    return ["-c", _START, helper.__file__, module]


def release_in(program: str) -> str | None:
    """That of its Ray, if it has RLlib."""
    with suppress(OSError, subprocess.TimeoutExpired):
        asking = [program, "-B", "-c", _RELEASE]
        done = subprocess.run(
            asking,
            env=owners_variables(program),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_timeout(),
            check=False,
        )
        if done.returncode == 0:
            return done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    return None


def run_python(
    program: str,
    arguments: list[str],
    request: bytes,
    variables: dict[str, str],
    should_stop: Callable[[], bool] = lambda: False,
) -> bytes:
    """The program is given the files of the request and of its answer."""
    timeout = _timeout()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        asked, answered, log = (Path(scratch, name) for name in ("request", "answer", "log"))
        asked.write_bytes(request)
        os.utime(asked, (0, 0))  # the helper touches it as its heartbeat
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    [program, "-B", *arguments, asked, answered],
                    env=owners_variables(program) | dict.fromkeys(_CACHES, scratch) | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # a signal reaches only us, and `_end` misses nothing
                )
            except OSError as error:
                why = summarize(error)
                raise InputError(f"python (--python): {program} cannot run: {why}.") from error
        try:
            code = _wait(process, asked, timeout, should_stop)
        finally:
            _end(process)
        printed = log.read_text(errors="replace")
        if os.environ.get("POLICYSERVE_DEBUG"):
            sys.stderr.write(printed)
        if code == 0 and answered.is_file():
            return answered.read_bytes()
        began = asked.stat().st_mtime > 0 and code != script.NO_RLLIB
        raise _no_answer(program, code, printed, timeout, began=began)


def _wait(
    process: subprocess.Popen[bytes],
    heartbeat: Path,
    timeout: float,
    should_stop: Callable[[], bool],
) -> int | None:
    """The exit code, or None if its heartbeat stopped for too long."""
    last, since = 0.0, time.monotonic()
    while time.monotonic() - since < (timeout if last else min(timeout, _START_S)):
        if should_stop():
            raise Stopped
        progress.tick()  # where this process is a check, which is watched in turn
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.2)
        if (touched := heartbeat.stat().st_mtime) != last:
            last, since = touched, time.monotonic()
    return None


def _end(process: subprocess.Popen[bytes]) -> None:
    """Also what it started, such as an env's simulator, even if that has lost its parent."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
    finally:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()


def _no_answer(
    program: str, code: int | None, printed: str, timeout: float, *, began: bool
) -> PolicyServeError:
    last = printed.strip().rpartition("\n")[2][-400:] or "it printed nothing"
    if not began:
        return InputError(
            f"python (--python): {program} cannot be used: {last}. Give the Python of the "
            "environment that trained the checkpoint."
        )
    # A crash or our signal prints the stack, innermost frame first.
    frames = _FRAME.findall(re.split("Current thread|Stack \\(", printed)[-1])
    libraries = f"-packages|/lib/python|^<|{re.escape(os.path.dirname(helper.__file__))}"
    own = [frame for frame in frames if not re.search(libraries, frame[0])]
    place = "".join(f" at {os.path.basename(file)} line {n}" for file, n in (own or frames)[:1])
    if code is None:
        what = f"made no progress for {timeout:g} s{place}, and was stopped"
        what += f". If it is only slow, set {TIMEOUT_VARIABLE} to more seconds"
    else:
        what = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        what += f"{place} before it gave an answer" + ("" if place else f" ({last})")
    return CheckpointError(f"{program} {what}. POLICYSERVE_DEBUG=1 shows all of its output.")


def _timeout() -> float:
    given = os.environ.get(TIMEOUT_VARIABLE, "").strip() or str(_TIMEOUT_S)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", given) or not float(given):
        raise InputError(f"{TIMEOUT_VARIABLE}: expected seconds above 0, received {given!r}.")
    return float(given)


def find_interpreter(python: Any) -> str:
    """Links are not followed, since a virtual environment is known by the path of its link."""
    if not (isinstance(python, str | os.PathLike) and os.fspath(python)):
        raise InputError(f"python (--python): expected the path of a Python, received {python!r}.")
    path = os.path.expanduser(python)
    inside = (os.path.join(path, name) for name in ("bin/python", "Scripts/python", "python"))
    if found := which(path) or next(filter(None, map(which, inside)), None):
        return os.path.abspath(found)
    raise InputError(
        f"python (--python): {path} is neither a program nor an environment's folder. In the "
        "environment that trained the checkpoint, `which python` prints the path to give."
    )


def owners_variables(program: str) -> dict[str, str]:
    """No bytecode is written beside the owner's files, and Ray cannot start by itself."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONHOME"} | {
        "PATH": os.pathsep.join([os.path.dirname(program), os.environ.get("PATH", "")]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "RAY_ENABLE_AUTO_CONNECT": "0",
    }
