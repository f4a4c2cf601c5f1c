"""Run a built image's files as a container runtime would, but with no limit on CPU or memory."""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil


class Image:
    def __init__(self, name):
        folder = Path(os.environ["POLICYSERVE_TEST_IMAGES"], name)
        self.root = (folder / "root").resolve()
        self.config = json.loads((folder / "config.json").read_text())
        self.env = dict(variable.split("=", 1) for variable in self.config["Env"])


@dataclass
class Sandbox:
    """What a container's processes see."""

    image: Image
    host: object
    hosts_file: Path
    user: str
    env: dict
    read_only: bool = True
    mounts: dict = field(default_factory=dict)
    """By path in the container: a path outside it, and whether that is read-only."""
    shared_memory_bytes: int = 64 * 2**20

    def command(self, arguments):
        root, workdir = self.image.root, self.image.config["WorkingDir"]
        (root / "etc/hosts").touch()
        options = ["--ro-bind" if self.read_only else "--bind", root, "/"]
        options += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        options += ["--perms", "1777", "--size", self.shared_memory_bytes, "--tmpfs", "/dev/shm"]
        options += ["--ro-bind", self.hosts_file, "/etc/hosts"]
        for path in (workdir, *self.mounts):
            (root / path.lstrip("/")).mkdir(parents=True, exist_ok=True)
        for path, (source, read_only) in sorted(self.mounts.items()):
            options += ["--ro-bind" if read_only else "--bind", source, path]
        options += ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts"]
        options += ["--hostname", self.host.name, "--chdir", workdir, "--clearenv"]
        for name, value in (self.image.env | {"HOSTNAME": self.host.name} | self.env).items():
            options += ["--setenv", name, value]
        if "HOME" not in self.image.env | self.env:
            options += ["--setenv", "HOME", self._home()]
        user, group = self.user.split(":")
        drop = [f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
        drop += ["--inh-caps=-all", "--bounding-set=-all"]
        return [*self.host.enter, "bwrap", *map(str, options), "setpriv", *drop, *arguments]

    def succeeds(self, arguments):
        return subprocess.run(self.command(arguments), capture_output=True).returncode == 0

    def _home(self):
        users = (it.split(":") for it in (self.image.root / "etc/passwd").read_text().splitlines())
        return next((it[5] for it in users if it[2] == self.user.split(":")[0]), "/")


class Container:
    def __init__(self, sandbox, arguments, log):
        with log.open("a") as file:
            command = sandbox.command(arguments)
            self._bwrap = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    @property
    def exit_code(self):
        return self._bwrap.poll()

    def signal(self, number):
        """To its process 1 alone. When that ends, the kernel kills the others."""
        with suppress(psutil.NoSuchProcess):
            for first in self._bwrap.children():
                first.send_signal(number)

    def memory_bytes(self):
        """Without mapped files, which the kernel can drop."""
        total = 0
        for process in self._bwrap.children(recursive=True):
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                own = (it for it in lines if it.startswith(("Pss_Anon:", "Pss_Shmem:")))
                total += 1024 * sum(int(it.split()[1]) for it in own)
        return total


def empty_folder(path):
    """As an `emptyDir` is: anyone may write to it."""
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o777)
    return path
