"""deploy/, as Kustomize renders it."""

import functools
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
OVERLAYS = ["base", *sorted(f"overlays/{it.name}" for it in (DEPLOY / "overlays").iterdir())]
# KubeRay's own, from BuildAutoscalerContainer in common/pod.go.
_AUTOSCALER_RESOURCES = {key: {"cpu": "500m", "memory": "512Mi"} for key in ("requests", "limits")}


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH")


def render(folder):
    return list(yaml.safe_load_all(_kustomize(folder)))


@functools.cache
def _kustomize(folder):
    require("kubectl")
    return subprocess.check_output(["kubectl", "kustomize", DEPLOY / folder], text=True, timeout=60)


def of_kind(objects, *kinds):
    return [it for it in objects if it["kind"] in kinds]


def ray_object(folder):
    [found] = of_kind(render(folder), "RayService", "RayJob")
    return found


def cluster_of(ray_object):
    return ray_object["spec"].get("rayClusterConfig") or ray_object["spec"]["rayClusterSpec"]


def groups_of(ray_object):
    """By the names that KubeRay labels their pods with."""
    cluster = cluster_of(ray_object)
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"headgroup": cluster["headGroupSpec"], **workers}


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def pods_of(objects):
    """The pods that these objects lead to, with what their controllers would add."""
    pods = []
    for owner in of_kind(objects, "RayService", "RayJob"):
        for name, group in groups_of(owner).items():
            labels = {"ray.io/group": name, "ray.io/node-type": "worker"}
            spec = group["template"]["spec"]
            if name == "headgroup":
                labels["ray.io/node-type"] = "head"
                options = cluster_of(owner)["autoscalerOptions"]
                sidecar = {"name": "autoscaler", "image": container_of(group)["image"]}
                sidecar |= {key: options.get(key) for key in ("securityContext", "volumeMounts")}
                sidecar["resources"] = options.get("resources", _AUTOSCALER_RESOURCES)
                spec = spec | {"containers": [*spec["containers"], sidecar]}
            pods.append(_pod(name, group["template"] | {"spec": spec}, labels))
        if owner["kind"] == "RayJob":
            pods.append(_pod("submitter", owner["spec"]["submitterPodTemplate"], {}))
    for owner in of_kind(objects, "StatefulSet"):
        template = owner["spec"]["template"]
        claims = [claim["metadata"]["name"] for claim in owner["spec"]["volumeClaimTemplates"]]
        volumes = [{"name": it, "persistentVolumeClaim": {"claimName": it}} for it in claims]
        spec = template["spec"] | {"volumes": volumes}
        pods.append(_pod(owner["metadata"]["name"], template | {"spec": spec}, {}))
    return pods


def _pod(name, template, labels):
    metadata = {
        "name": name,
        "namespace": "policyserve",
        "labels": template["metadata"]["labels"] | labels,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
