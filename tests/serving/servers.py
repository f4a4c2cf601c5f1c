"""A real `policyserve serve` in a child process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from policyserve.serving.launcher.config import dump_config, policy_application
from policyserve.serving.launcher.following import ConfigFollower
from policyserve.serving.launcher.modes import free_port

POLICYSERVE = (sys.executable, "-m", "policyserve")
ON_RAY = [pytest.mark.cluster, pytest.mark.slow]


def wait_until(condition, timeout=60, what="a condition"):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.1)
    return result


class Command:
    """A command that stays up. Its standard output and error go to `output`."""

    def __init__(self, command, folder, port, env=None):
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self._log = folder / "output.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("POLICYSERVE_")}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                cwd=folder,
                env=inherited | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        started = self.descendants()
        self.stop()
        for process in started:
            if process.is_running():
                process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, *texts, start=0, timeout=300):
        """The output from `start` on, once it has one of these texts."""

        def seen():
            ended = self.process.poll() is not None
            found = any(text in self.output[start:] for text in texts)
            assert found or not ended, self.output
            return found

        wait_until(seen, timeout, texts)
        return self.output[start:]

    def descendants(self):
        if self.process.poll() is not None:
            return []
        return psutil.Process(self.process.pid).children(recursive=True)

    def replicas(self, application):
        def title(process):
            try:
                return " ".join(process.cmdline())
            except psutil.Error:
                return ""

        return [p for p in self.descendants() if f"ServeReplica:{application}:" in title(p)]

    def stop(self, signal_number=signal.SIGINT):
        """SIGINT goes to the whole process group, as a terminal sends it."""
        self.http.close()
        if self.process.poll() is None:
            (os.killpg if signal_number == signal.SIGINT else os.kill)(
                self.process.pid, signal_number
            )
        return self.process.wait(60)


class Server(Command):
    """`policyserve serve --config`, ready once it is made."""

    def __init__(self, config, folder, env=None, *, on_ray=True):
        port = free_port()
        self.folder, self.on_ray = folder, on_ray
        self.path = folder / "config.yaml"
        self.save(config)
        command = [*POLICYSERVE, "serve", "--config", self.path, "--port", port]
        super().__init__(command + ["--no-ray"] * (not on_ray), folder, port, env)
        try:
            self.wait_for("Press Ctrl-C")
        except BaseException:
            self.__exit__()
            raise

    @property
    def config(self):
        """A copy to change and `apply`."""
        return ConfigFollower(str(self.path)).config

    def apply(self, config, *, expect_refusal=False):
        """Save a config, wait until it has taken effect, and give what the server printed."""
        if config == self.config:
            return ""
        start = len(self.output)
        self.save(config)
        changed = "The config has changed."
        begun = start + self.wait_for(changed, start=start).index(changed)
        printed = self.wait_for("Ready at", "Not updated", start=begun)
        assert ("Not updated" in printed) == expect_refusal, printed
        return printed

    @contextmanager
    def serving(self, **policies):
        """More policies, each given as PolicyArgs or as a whole application, for one block."""
        before, config = self.config, self.config
        for name, policy in policies.items():
            whole = isinstance(policy, dict)
            config["applications"].append(policy if whole else policy_application(name, policy))
        try:
            self.apply(config)
            yield
        finally:
            self.apply(before)

    def metric(self, name, **labels):
        """The sum of the samples at /metrics that have these labels."""
        return total(self.http.get("/metrics").raise_for_status().text, name, **labels)

    def save(self, config):
        self.path.write_text(dump_config(config) + "...\n")  # marked as whole, so no wait


def application(config, name):
    return next(app for app in config["applications"] if app["name"] == name)


def total(exposition, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
