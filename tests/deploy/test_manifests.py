"""What no schema checks: the KubeRay operator's own rules, and how the files fit together."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from deploy.manifests import (
    DEPLOY,
    OVERLAYS,
    ROOT,
    cluster_of,
    container_of,
    groups_of,
    of_kind,
    pods_of,
    ray_object,
    render,
)
from policyserve.decisions.rescue import RESCUE_VARIABLE
from policyserve.serving.launcher.config import check_config
from policyserve.serving.launcher.modes import FAST_MODES, HAPROXY_SCRIPT, RECOVERY

SERVICES = [overlay for overlay in OVERLAYS if overlay != "overlays/batch-evaluation"]


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_it_keeps_the_operators_rules(overlay):
    owner = ray_object(overlay)
    cluster, spec = cluster_of(owner), owner["spec"]
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", owner["metadata"]["name"])
    # Without these two no token is injected, and the head aborts.
    assert cluster["authOptions"]["mode"] == "token"
    assert cluster["rayVersion"] == version("ray")
    assert "enableK8sTokenAuth" not in cluster["authOptions"]
    assert "ttlSecondsAfterFinished" not in spec or spec["shutdownAfterJobFinishes"]
    assert cluster.get("gcsFaultToleranceOptions", {}).get("backend") != "rocksdb"  # alpha
    assert cluster["enableInTreeAutoscaling"]
    for group in cluster["workerGroupSpecs"]:
        least = group["minReplicas"]
        assert least <= group.get("replicas", least) <= group["maxReplicas"]
    for group in groups_of(owner).values():
        container = container_of(group)
        assert group["template"]["spec"].get("restartPolicy", "Never") == "Never"
        assert "num-cpus" in group["rayStartParams"] or "cpu" in container["resources"]["limits"]
        assert not {"labels", "redis-password"} & group["rayStartParams"].keys()
        names = {variable["name"] for variable in container.get("env", [])}
        assert not {"RAY_REDIS_ADDRESS", "REDIS_PASSWORD", "RAY_enable_autoscaler_v2"} & names


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_head_does_no_work_and_rollouts_start_from_zero(overlay):
    groups = groups_of(ray_object(overlay))
    assert groups["headgroup"]["rayStartParams"]["num-cpus"] == "0"
    assert groups["rollouts"]["minReplicas"] == 0


@pytest.mark.parametrize("overlay", SERVICES)
def test_every_pod_has_the_fast_modes_the_keys_and_the_metrics_port(overlay):
    flags = FAST_MODES | RECOVERY
    for group in groups_of(ray_object(overlay)).values():
        container = container_of(group)
        env = {variable["name"]: variable for variable in container["env"]}
        assert {name: env[name]["value"] for name in flags} == flags
        assert not env["POLICYSERVE_API_KEYS"]["valueFrom"]["secretKeyRef"].get("optional")
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        assert ports["metrics"] == 8080


@pytest.mark.parametrize("overlay", SERVICES)
def test_the_serve_config_is_valid(overlay):
    check_config(yaml.safe_load(ray_object(overlay)["spec"]["serveConfigV2"]))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_pod_is_behind_a_network_policy_and_every_budget_has_pods(overlay):
    objects = render(overlay)
    pods = pods_of(objects)
    policies = [it["spec"] for it in of_kind(objects, "NetworkPolicy")]
    for pod in pods:
        assert any(selects(policy["podSelector"], pod) for policy in policies)
    for rule in (rule for policy in policies for rule in policy["ingress"]):
        assert "from" in rule or rule["ports"] == [{"port": 8000}]
        for peer in rule.get("from", []):
            assert peer["podSelector"]["matchLabels"]
            if "namespaceSelector" in peer:  # the one label that a namespace's owner cannot set
                assert "kubernetes.io/metadata.name" in peer["namespaceSelector"]["matchLabels"]
    for budget in of_kind(objects, "PodDisruptionBudget"):
        assert sum(selects(budget["spec"]["selector"], pod) for pod in pods) == 1


@pytest.mark.parametrize("overlay", SERVICES)
def test_the_pod_monitor_finds_every_ray_pod_and_has_its_token(overlay):
    [monitor] = of_kind(render("monitoring"), "PodMonitor")
    service = ray_object(overlay)
    assert monitor["metadata"]["namespace"] == service["metadata"]["namespace"]
    assert all(selects(monitor["spec"]["selector"], pod) for pod in pods_of([service]))
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["port"] == "metrics"
    secret = {"name": cluster_of(service)["authOptions"]["secretName"], "key": "auth_token"}
    assert endpoint["authorization"]["credentials"] == secret


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_pods_run_this_release_as_the_images_user(overlay):
    user = re.search(r"^USER (\d+)", (ROOT / "Dockerfile").read_text(), re.M)[1]
    for pod in pods_of([ray_object(overlay)]):
        assert pod["spec"]["securityContext"]["runAsUser"] == int(user)
        for container in pod["spec"]["containers"]:
            assert container["image"].removesuffix("-cuda").endswith(f":{version('policyserve')}")


def hashed_by_kuberay(service):
    """KubeRay 1.7 leaves a cluster as it is while this part of its spec is the same."""
    for group in groups_of(service).values():
        for key in ("replicas", "minReplicas", "maxReplicas"):
            group.pop(key, None)
        for key in ("tolerations", "schedulingGates"):
            group["template"]["spec"].pop(key, None)
    return cluster_of(service)


@pytest.mark.parametrize(
    ("overlay", "file", "old", "new", "new_cluster"),
    [
        ("base", "base/rayservice.yaml", "maxReplicas: 4", "maxReplicas: 8", True),
        ("overlays/gpu", "base/rayservice.yaml", "minReplicas: 0", "minReplicas: 1", True),
        ("overlays/gpu", "overlays/gpu/gpu-group.yaml", "NoSchedule", "NoExecute", True),
        ("overlays/head-fault-tolerance", "base/rayservice.yaml", "cas: 4", "cas: 8", True),
        ("overlays/production", "overlays/production/sizes.yaml", "value: 16", "value: 32", True),
        ("overlays/production", "overlays/production/serve.yaml", "ers: 16", "ers: 8", False),
        ("base", "base/serve.yaml", "max_workers: 2", "max_workers: 8", False),
    ],
)
def test_kuberay_notices_each_edit_of_the_cluster(tmp_path, overlay, file, old, new, new_cluster):
    copy = shutil.copytree(DEPLOY, tmp_path / "deploy")
    (copy / file).write_text((copy / file).read_text().replace(old, new))
    before, after = ray_object(overlay), ray_object(copy / overlay)
    assert before != after
    assert (hashed_by_kuberay(before) != hashed_by_kuberay(after)) == new_cluster
    assert not of_kind(render(overlay), "ConfigMap")


@pytest.mark.parametrize("name", ["decision-log", "gpu", "head-fault-tolerance"])
def test_an_overlay_can_be_put_on_top_of_production(tmp_path, name):
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy") / "overlays" / name
    file = folder / "kustomization.yaml"
    file.write_text(file.read_text().replace("- ../../base", "- ../production"))
    service = ray_object(folder)
    assert groups_of(service)["serving"]["maxReplicas"] == 16
    assert ("max_replicas: 8" in service["spec"]["serveConfigV2"]) == (name != "gpu")


@pytest.mark.parametrize("overlay", SERVICES)
def test_a_new_cluster_takes_over_at_full_size(overlay):
    config = yaml.safe_load(ray_object(overlay)["spec"]["serveConfigV2"])
    deployments = [it for app in config["applications"] for it in app["deployments"]]
    [scaling] = [it["autoscaling_config"] for it in deployments if "autoscaling_config" in it]
    assert scaling["initial_replicas"] == scaling["max_replicas"]


@pytest.mark.parametrize("overlay", SERVICES)
def test_the_service_reaches_every_pod_but_the_rollout_pods(overlay):
    service = ray_object(overlay)
    [port] = service["spec"]["serveService"]["spec"]["ports"]
    assert port["name"] == "serve"  # KubeRay drops one that the head does not name
    target = {"name": port["targetPort"], "containerPort": 8000}
    for name, group in groups_of(service).items():
        assert (target in container_of(group)["ports"]) == (name != "rollouts")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_pod_may_finish_its_drain_and_has_the_gcs_key_if_there_is_one(overlay):
    for group in groups_of(ray_object(overlay)).values():
        pod, container = group["template"]["spec"], container_of(group)
        env = {variable["name"]: variable.get("value") for variable in container.get("env", [])}
        drain = float(env.get("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", 30))
        assert pod.get("terminationGracePeriodSeconds", 30) >= drain + 10
        mounts = {it["mountPath"]: it["name"] for it in container["volumeMounts"]}
        [volume] = [it for it in pod["volumes"] if it["name"] == mounts["/etc/gcs"]]
        assert volume["secret"] == {"secretName": "policyserve-gcs-key", "optional": True}


@pytest.mark.parametrize(
    ("device", "cuda", "index", "refusal"),
    [
        ("cuda", "13.0", "", None),
        ("cuda", "13.2", "file:///index", None),
        ("cuda", "12.8", "file:///index", "a CUDA 12 build"),
        ("cuda", "14.0", "", "a CUDA 14 build"),
        ("cuda", None, "", "a CPU build"),
        ("cpu", None, "file:///index", None),
        ("cpu", "12.8", "", None),
        ("cpu", "13.0", "file:///index", "DEVICE is cpu"),
    ],
)
def test_the_image_takes_only_a_torch_that_suits_its_device(tmp_path, device, cuda, index, refusal):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    check = re.search(r"^RUN pip install --no-deps .* torch +&& (.*)", text, re.M)[1]
    (folder := tmp_path / "lib/python3.11/site-packages/torch").mkdir(parents=True)
    (folder / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {cuda!r}\n")
    env = {"PATH": os.defpath, "DEVICE": device, "TORCH_INDEX": index}
    command = ["sh", "-c", check.replace("/opt/venv", str(tmp_path))]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == bool(refusal)
    assert (refusal or "") in done.stderr


def test_the_image_finds_a_driver_that_the_cluster_mounts():
    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    folders = re.search(r"^ENV LD_LIBRARY_PATH=(\S+)", last_stage, re.M)[1]
    assert "/usr/local/nvidia/lib64" in folders.split(":")


@pytest.mark.skipif(sys.platform != "linux", reason="HAProxy mode needs Linux")
def test_the_images_wrapper_finds_the_real_haproxy():
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    env["RAY_SERVE_HAPROXY_BINARY_PATH"] = str(HAPROXY_SCRIPT)
    assert b"HAProxy version" in subprocess.check_output(
        [HAPROXY_SCRIPT, "-v"], env=env, timeout=20
    )


def test_rescued_rows_outlive_every_pod():
    objects = render("overlays/decision-log")
    [claim] = of_kind(objects, "PersistentVolumeClaim")
    for group in groups_of(ray_object("overlays/decision-log")).values():
        container, pod = container_of(group), group["template"]["spec"]
        [place] = [it["value"] for it in container["env"] if it["name"] == RESCUE_VARIABLE]
        [name] = [it["name"] for it in container["volumeMounts"] if it["mountPath"] == place]
        [volume] = [it for it in pod["volumes"] if it["name"] == name]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
