"""A stand-in for KubeRay's operator: it keeps a RayCluster's pods, and submits the Serve config."""

import copy
import itertools
import threading
import time
import uuid
from contextlib import suppress

import httpx
import yaml

from cluster import kuberay
from cluster.pods import Pod


class RayCluster:
    def __init__(self, site, ray_service, name):
        metadata = ray_service["metadata"] | {"name": name, "uid": uuid.uuid4().hex}
        spec = copy.deepcopy(ray_service["spec"]["rayClusterConfig"])
        self.resource = {"metadata": metadata, "spec": spec}
        """Ray's autoscaler edits it, through the API server."""
        self.name, self.pods = name, []
        self.config = yaml.safe_load(ray_service["spec"]["serveConfigV2"])
        self._site, self._numbers, self._deleted = site, itertools.count(1), False
        token = site.secrets[spec["authOptions"]["secretName"]]["auth_token"]
        self._http = httpx.Client(headers={"Authorization": f"Bearer {token}"}, trust_env=False)
        self.lock = threading.Lock()
        self.applications = {}
        """As Serve last reported them. Empty while it does not answer."""

    def start(self):
        self._keep_pods()
        for step, period_s in ((self._keep_pods, 0.5), (self._keep_applications, 2)):
            threading.Thread(target=self._repeat, args=(step, period_s), daemon=True).start()

    def delete(self):
        """Kubernetes then stops all of its pods at once."""
        with self.lock:
            self._deleted = True
            for pod in self.pods:
                pod.delete()

    def living(self, group=None):
        return [pod for pod in self.pods if not pod.ended and group in (None, pod.group)]

    def endpoints(self):
        return [endpoint for pod in self.pods if (endpoint := pod.endpoint)]

    def replicas(self, application, deployment):
        """The address of each that is running, by its ID."""
        found = self.applications.get(application, {}).get("deployments", {}).get(deployment, {})
        running = (it for it in found.get("replicas", []) if it["state"] == "RUNNING")
        return {it["replica_id"]: it["node_ip"] for it in running}

    def pods_running(self, application, deployment):
        pods = {pod.host.address: pod for pod in self.living() if not pod.deleted}
        return [pods[at] for at in self.replicas(application, deployment).values() if at in pods]

    def is_running(self):
        """KubeRay's condition for sending it traffic."""
        statuses = {name: it["status"] for name, it in self.applications.items()}
        assert "DEPLOY_FAILED" not in statuses.values(), self.applications
        return statuses == {it["name"]: "RUNNING" for it in self.config["applications"]}

    def _repeat(self, step, period_s):
        while not self._deleted:
            step()
            time.sleep(period_s)

    def _keep_pods(self):
        """A pod that is stopping still counts, as it does for KubeRay."""
        with self.lock:
            spec = self.resource["spec"]
            for group in (
                () if self._deleted else (spec["headGroupSpec"], *spec["workerGroupSpecs"])
            ):
                name = group.get("groupName", kuberay.HEAD)
                for pod in self.living(name):
                    if pod.name in group.get("scaleStrategy", {}).get("workersToDelete", []):
                        pod.delete()
                for _ in range(group.get("replicas", 1) - len(self.living(name))):
                    pod_name = f"{self.name}-{name}-{next(self._numbers)}"
                    pod = Pod(self._site, kuberay.pod_of(self.resource, group, pod_name))
                    if name == kuberay.HEAD:
                        self._head = pod.host.address
                        self._site.network.name(kuberay.head_service(self.resource), self._head)
                    self.pods.append(pod)

    def _keep_applications(self):
        url, applications = f"http://{self._head}:8265/api/serve/applications/", {}
        with suppress(httpx.HTTPError):
            applications = self._http.get(url, timeout=10).raise_for_status().json()["applications"]
            if not applications:
                self._http.put(url, json=self.config, timeout=120)
        self.applications = applications
