"""The deployed service with all that is around it, and the load that each fault happens under."""

import secrets
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.traffic import Players
from pyarrow.fs import copy_files
from untrained import untrained_policy

import policyserve
from cluster import paced_env, service
from cluster.checks import StoredLog, recorded_steps
from cluster.containers import Image, empty_folder
from cluster.deployment import CHECKPOINT, RECURRENT, STATELESS, render_for_test
from cluster.kubernetes_api import KubernetesApi
from cluster.pods import Site
from cluster.ray_clusters import RayCluster
from policyserve.storage import Location
from serving.servers import wait_until

PATIENCE_S = 420
JOB = {"episodes": 64 * 45, "max_steps": 3, "check": False}
"""Each of its 45 shards takes ten seconds while the env is slow."""


class Rig:
    def __init__(self, folder, network, s3, monkeypatch, report):
        self.network, self._s3, self._report = network, s3, report
        self._ray_service, redis = render_for_test(folder)
        self._api, self.service = KubernetesApi(folder), service.Service(monkeypatch)
        self._app = empty_folder(folder / "app")
        shutil.copy(paced_env.__file__, self._app)
        monkeypatch.setenv("POLICYSERVE_API_KEY", key := secrets.token_hex())
        given = {
            "policyserve-api-keys": {"keys": key},
            "policyserve-ray-token": {"auth_token": secrets.token_hex()},
            "policyserve-redis": {"password": secrets.token_hex()},
            "policyserve-storage": s3.environment,
        }
        mounts = self._api.mounts | {"/app": (self._app, True)}
        # No cgroup gives a pod its share of the CPU, so other programs would starve its replicas.
        env = self._api.env | {"RAY_worker_niceness": "0"}
        self._site = Site(folder, network, Image("full"), given, env, mounts)
        self._start_redis(redis)
        source = untrained_policy(folder / "lstm", 0, use_lstm=True, lstm_cell_size=32).source
        copy_files(source, CHECKPOINT.removeprefix("s3://"), destination_filesystem=s3.filesystem)
        self.service.cluster = self.start_cluster()
        policies = (
            policyserve.load("demo"),
            policyserve.load(source, assume_default_connectors=True),
        )
        self._references = {it.version: it for it in policies}
        policyserve.rollout("demo", out=folder / "undisturbed", env="CartPole-v1", **JOB)
        self._undisturbed = recorded_steps(folder / "undisturbed")
        self._log, self._jobs = StoredLog(s3.filesystem), policyserve.Client(service.URL).jobs

    @property
    def cluster(self):
        return self.service.cluster

    def start_cluster(self):
        cluster = RayCluster(self._site, self._ray_service, f"ray{len(self._api.clusters) + 1}")
        self._api.clusters[cluster.name] = cluster
        cluster.start()
        return cluster

    def pod_running(self, deployment):
        return wait(lambda: self.cluster.pods_running("_jobs", deployment), deployment)[0]

    def settle(self):
        """Wait until everything that the config asks for runs, and no pod is stopping."""
        pairs = [("_gateway", "Gateway"), (STATELESS, "Policy"), (RECURRENT, "Policy")]

        def is_whole():
            cluster = self.cluster
            placed = [cluster.pods_running(*pair) for pair in pairs]
            return (
                cluster.is_running()
                and all(len(pods) == 2 and all(it.endpoint for it in pods) for pods in placed)
                and cluster.pods_running("_jobs", "RolloutDriver")
                and not any(pod.deleted for pod in cluster.living())
            )

        wait(is_whole, "the cluster to be whole")

    def wait_for_a_shard(self):
        """One that is stored from now on."""
        episodes = Location.parse(self._job["uri"]) / "episodes"
        before = len(episodes.listing())
        wait(lambda: len(episodes.listing()) > before, "the job to store a shard")

    @contextmanager
    def under_load(self, name, clean=True):
        """The block is the fault. Unless it is `clean`, rows that waited in a pod may be lost."""
        self.settle()
        players, start = Players(service.URL, self._references), time.monotonic()
        with players.playing([STATELESS, "production", RECURRENT, RECURRENT]):
            yield
            self.settle()
            answers = len(players.tally.seconds)
            wait(lambda: len(players.tally.seconds) > answers + 100, "more answers")
        tally = players.tally
        with suppress(AssertionError):
            wait(lambda: not self._log.lacks(tally.log_rows), "the log", 45 if clean else 12)
        lost = self._log.lacks(tally.log_rows)
        self._report(
            f"{name}: {time.monotonic() - start:.0f} s, {len(tally.seconds):,} calls, "
            f"{len(tally.failures)} failed, {len(tally.wrong)} wrong, "
            f"p99 {1000 * statistics.quantiles(tally.seconds, n=100)[-1]:.0f} ms, "
            f"slowest {max(tally.seconds):.1f} s, "
            f"{len(lost):,} of {len(tally.log_rows):,} rows lost"
        )
        assert tally.wrong == []
        assert tally.failures == []
        assert not (clean and len(lost))

    @contextmanager
    def running_a_job(self):
        """The job is under way when the block begins, and must end as an undisturbed one does."""
        slow = Path(self._app, paced_env.SLOW)
        slow.touch()
        self._job = self._jobs.submit(STATELESS, env="paced", record="columns", **JOB)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(self._jobs.wait, self._job, timeout=3 * PATIENCE_S)
            try:
                self.wait_for_a_shard()
                yield
                self.wait_for_a_shard()
                slow.unlink()
                [result] = waiting.result()["results"]
            except BaseException:
                with suppress(policyserve.PolicyServeError):  # or it would hold up the next one
                    self._jobs.cancel(self._job)
                raise
        assert len(result["returns"]) == JOB["episodes"]
        stored = recorded_steps(self._job["uri"].removeprefix("s3://"), self._s3.filesystem)
        assert stored.equals(self._undisturbed)

    def _start_redis(self, stateful_set):
        """The machine's own Redis, with the manifest's arguments. It ends with run.sh."""
        [container] = stateful_set["spec"]["template"]["spec"]["containers"]
        host = self.network.add_host(stateful_set["spec"]["serviceName"])
        password = self._site.variables(container)["PASSWORD"]
        command = [it.replace("$(PASSWORD)", password) for it in container["args"]]
        data = empty_folder(self._site.folder / host.name)
        with (data / "redis.log").open("w") as log:
            self._redis = subprocess.Popen([*host.enter, *command], cwd=data, stdout=log)


def wait(condition, what, timeout=PATIENCE_S):
    """Slowly, since the cluster needs the CPU."""
    return wait_until(lambda: condition() or time.sleep(0.9), timeout, what)
