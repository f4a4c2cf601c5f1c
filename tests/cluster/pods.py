"""What a kubelet does for one pod: its volumes, containers, readiness probe and grace period."""

import math
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from cluster.containers import Container, Image, Sandbox, empty_folder
from cluster.kuberay import bytes_of
from cluster.network import Network

NODE_MONITOR_GRACE_S = 50
"""For how long Kubernetes still takes the pods of a silent node to be ready."""
_UNDERSTOOD = {"name", "image", "command", "args", "env", "envFrom", "ports", "resources"}
_UNDERSTOOD |= {"securityContext", "volumeMounts", "readinessProbe"}


@dataclass
class Site:
    """What all pods share."""

    folder: Path
    network: Network
    image: Image
    secrets: dict
    env: dict
    mounts: dict

    def variables(self, container):
        env = dict(self.env)
        for source in container.get("envFrom", []):
            env |= self.secrets.get(source["secretRef"]["name"], {})
        for variable in container["env"]:
            if "value" in variable:
                env[variable["name"]] = variable["value"]
                continue
            wanted = variable["valueFrom"]["secretKeyRef"]
            secret = self.secrets.get(wanted["name"], {})
            if wanted["key"] in secret or not wanted.get("optional"):
                env[variable["name"]] = secret[wanted["key"]]
        return env


class Pod:
    def __init__(self, site, manifest):
        self.metadata, self._spec, self._site = manifest["metadata"], manifest["spec"], site
        self.name, self.group = self.metadata["name"], self.metadata["labels"]["ray.io/group"]
        self.host = site.network.add_host(self.name)
        self.folder = empty_folder(site.folder / self.name)
        self.containers = []
        self.ended = self.outlived_its_grace = self._passes_probe = False
        self._kill_at = self._cut_at = math.inf
        ports = self._spec["containers"][0]["ports"]
        self._port = next((it["containerPort"] for it in ports if it["name"] == "serve"), None)
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def deleted(self):
        return self._kill_at < math.inf

    @property
    def endpoint(self):
        """Where the Service sends new connections, if it sends this pod any."""
        forgotten = time.monotonic() > self._cut_at + NODE_MONITOR_GRACE_S
        ready = self._passes_probe and not (self.deleted or self.ended or forgotten)
        return (self.host.address, self._port) if ready and self._port else None

    def delete(self):
        if not self.deleted:
            self._kill_at = time.monotonic() + self._spec["terminationGracePeriodSeconds"]
            self._signal(signal.SIGTERM)

    def kill(self):
        self._signal(signal.SIGKILL)

    def cut_off(self):
        self._cut_at = time.monotonic()
        self.host.cut_off()

    def reconnect(self):
        self._cut_at = math.inf
        if not self.ended:
            self.host.reconnect()

    def memory(self):
        """By container, the bytes that it holds and its limit."""
        specs = zip(self._spec["containers"], self.containers, strict=False)
        return {spec["name"]: (it.memory_bytes(), _limit(spec)) for spec, it in specs}

    def _signal(self, number):
        if self._cut_at == math.inf:  # or its kubelet would not hear of it
            for container in self.containers:
                container.signal(number)

    def _run(self):
        for spec in self._spec.get("initContainers", []):
            self._wait_for([self._start(spec)])
        if not self.deleted:
            self.containers = [self._start(spec) for spec in self._spec["containers"]]
            if self._port and "readinessProbe" in self._spec["containers"][0]:
                threading.Thread(target=self._probe, daemon=True).start()
            self._wait_for(self.containers)
        self.ended = True
        self.host.remove()

    def _wait_for(self, containers):
        """With `restartPolicy: Never`, KubeRay deletes a pod whose Ray container has ended."""
        while containers[0].exit_code is None and time.monotonic() < self._kill_at:
            time.sleep(0.2)
        self.outlived_its_grace = containers[0].exit_code is None
        for container in containers:
            container.signal(signal.SIGKILL)

    def _probe(self):
        spec = self._spec["containers"][0]
        probe, sandbox, failures = spec["readinessProbe"], self._sandbox(spec), math.inf
        time.sleep(probe["initialDelaySeconds"])
        while not self.ended:
            if self._cut_at == math.inf:
                failures = 0 if sandbox.succeeds(probe["exec"]["command"]) else failures + 1
                self._passes_probe = failures < probe["failureThreshold"]
            time.sleep(probe["periodSeconds"])

    def _start(self, spec):
        assert spec.keys() <= _UNDERSTOOD, f"The test does not run {spec.keys() - _UNDERSTOOD}."
        log = self.folder / f"{spec['name']}.log"
        return Container(self._sandbox(spec), spec["command"] + spec["args"], log)

    def _sandbox(self, spec):
        site, security = self._site, self._spec["securityContext"] | spec["securityContext"]
        mounts = {
            it["mountPath"]: (self._volume(it["name"]), it.get("readOnly", False))
            for it in spec["volumeMounts"]
        }
        return Sandbox(
            site.image,
            self.host,
            site.network.hosts_file,
            user=f"{security['runAsUser']}:{security['runAsGroup']}",
            env=site.variables(spec),
            read_only=security["readOnlyRootFilesystem"],
            mounts=site.mounts | mounts,
            shared_memory_bytes=_limit(spec),
        )

    def _volume(self, name):
        [volume] = (it for it in self._spec["volumes"] if it["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            return empty_folder(self._site.folder / claim["claimName"])
        assert "emptyDir" in volume or volume["secret"]["optional"], volume
        return empty_folder(self.folder / name)


def _limit(container):
    return bytes_of(container["resources"]["limits"]["memory"])
