"""A RayService played out on this machine: `ray start` for each pod, and KubeRay's REST calls."""

import os
import secrets
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx

from deploy.daemons import daemon
from deploy.manifests import container_of
from policyserve.serving.launcher.modes import HAPROXY_SCRIPT, free_port, local_flags
from serving.servers import wait_until

API_KEY = "test-key"
BIN = Path(sys.executable).parent
# The flag that keeps Ray on loopback also makes `ray start` refuse to add a worker.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


class RayCluster(ExitStack):
    def __init__(self, folder):
        """`folder` must have a short path, since sockets go in it."""
        super().__init__()
        self.token = secrets.token_hex()
        self._head_port, self._gcs_port, self._dashboard_port = (free_port() for _ in range(3))
        self._http_ports = {}
        self.metrics_ports = []
        self._folder = folder
        self.dashboard = self.enter_context(
            httpx.Client(
                base_url=f"http://127.0.0.1:{self._dashboard_port}",
                headers={"Authorization": f"Bearer {self.token}"},
                timeout=120,
                trust_env=False,
            )
        )

    @property
    def port(self):
        """Of a serving pod's proxy, which is where the Kubernetes Service sends callers."""
        return self._http_ports["serving"]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start_pod(self, group):
        """A node with the group's parameters, labels, GPUs and environment."""
        self.metrics_ports.append(free_port())
        scratch = self._folder / str(len(self.metrics_ports))
        scratch.mkdir()
        container = container_of(group)
        options = group["rayStartParams"] | {
            "num-gpus": container["resources"]["limits"].get("nvidia.com/gpu", 0),
            "metrics-export-port": self.metrics_ports[-1],
            "object-store-memory": 100 * 2**20,
            # Pods have an address each. Here any port that is fixed by default would collide.
            "dashboard-agent-listen-port": 0,
            "min-worker-port": 0,
            "max-worker-port": 0,
        }
        if name := group.get("groupName"):
            labels = group["labels"] | {"group": name}
            options["labels"] = ",".join(f"{key}={value}" for key, value in labels.items())
            role = [f"--address=127.0.0.1:{self._gcs_port}"]
        else:
            options |= {"port": self._gcs_port, "dashboard-port": self._dashboard_port}
            options |= {"ray-client-server-port": free_port(), "labels": "group=headgroup"}
            role = ["--head", "--no-monitor"]
        self._http_ports[name] = free_port()
        env = {k: v for k, v in os.environ.items() if not k.startswith(("POLICYSERVE_", "RAY_"))}
        env |= local_flags(scratch) | {
            "PATH": f"{BIN}{os.pathsep}{env['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": str(self._folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(self._http_ports[name]),
            "RAY_metrics_report_interval_ms": "2000",
        }
        env |= {variable["name"]: variable.get("value", API_KEY) for variable in container["env"]}
        env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # the whole cluster stops at once
        env["RAY_SERVE_HAPROXY_BINARY_PATH"] = str(HAPROXY_SCRIPT)  # as the image sets it
        command = [sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block", *role]
        command += [f"--{key}={value}" for key, value in options.items()]
        log = scratch / "log"
        self.enter_context(
            daemon(command, log, lambda: "runtime started" in log.read_text(), env, timeout=300)
        )

    def submit(self, config):
        local = config["http_options"] | {"host": "127.0.0.1", "port": self._head_port}
        answer = self.dashboard.put(
            "/api/serve/applications/", json=config | {"http_options": local}
        )
        assert answer.is_success, answer.text

    def deploy(self, config):
        """Submit a Serve config, and wait as KubeRay does until every application runs."""
        self.submit(config)

        def running():
            applications = self.applications()
            for application in applications.values():
                assert application["status"] != "DEPLOY_FAILED", application
            statuses = {name: it["status"] for name, it in applications.items()}
            return statuses == {app["name"]: "RUNNING" for app in config["applications"]}

        wait_until(running, 400, "every application to run")

    def applications(self):
        answer = self.dashboard.get("/api/serve/applications/").raise_for_status()
        return answer.json()["applications"]

    def replica_ids(self):
        """But for rollout workers, which come and go."""
        return {
            replica["replica_id"]
            for application in self.applications().values()
            for name, deployment in application["deployments"].items()
            for replica in deployment["replicas"]
            if name != "RolloutWorker"
        }

    def placement(self, application, deployment):
        """The group and the node of each running replica."""
        nodes = self.dashboard.get("/api/v0/nodes", params={"detail": "true"}).json()
        groups = {it["node_id"]: it["labels"]["group"] for it in nodes["data"]["result"]["result"]}
        replicas = self.applications()[application]["deployments"][deployment]["replicas"]
        return [
            (groups[it["node_id"]], it["node_id"]) for it in replicas if it["state"] == "RUNNING"
        ]
