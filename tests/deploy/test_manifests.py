"""What no schema checks: the KubeRay operator's own rules, and how the files fit together."""

import re
from importlib.metadata import version

import pytest
import yaml

from deploy.manifests import (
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
from policyserve.serving.launcher.config import check_config
from policyserve.serving.launcher.modes import FAST_MODES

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
def test_every_pod_has_the_fast_modes_the_keys_and_the_named_ports(overlay):
    for group in groups_of(ray_object(overlay)).values():
        container = container_of(group)
        env = {variable["name"]: variable for variable in container["env"]}
        assert {name: env[name]["value"] for name in FAST_MODES} == FAST_MODES
        assert not env["POLICYSERVE_API_KEYS"]["valueFrom"]["secretKeyRef"].get("optional")
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        assert ports.items() >= {"serve": 8000, "metrics": 8080}.items()


@pytest.mark.parametrize("overlay", SERVICES)
def test_the_serve_config_is_valid_and_an_update_fits_at_full_size(overlay):
    service = ray_object(overlay)
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    check_config(config)
    pools = {group["labels"]["pool"]: group for group in cluster_of(service)["workerGroupSpecs"]}
    for deployment in (it for app in config["applications"] for it in app["deployments"]):
        asked = deployment["ray_actor_options"]
        group = pools[asked["label_selector"]["pool"]]
        gpus = container_of(group)["resources"]["limits"].get("nvidia.com/gpu", 0)
        offered = {"num_cpus": group["rayStartParams"]["num-cpus"], "num_gpus": gpus}
        per_pod = min(
            deployment.get("max_replicas_per_node", 100),
            *(float(offered[name]) // asked[name] for name in offered.keys() & asked.keys()),
        )
        most = deployment.get("autoscaling_config", {}).get("max_replicas")
        assert per_pod * group["maxReplicas"] >= 2 * (most or deployment.get("num_replicas", 1))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_pod_is_behind_a_network_policy_and_every_budget_has_pods(overlay):
    objects = render(overlay)
    pods = pods_of(objects)
    policies = [it["spec"] for it in of_kind(objects, "NetworkPolicy")]
    for pod in pods:
        assert any(selects(policy["podSelector"], pod) for policy in policies)
    for rule in (rule for policy in policies for rule in policy["ingress"]):
        assert "from" in rule or rule["ports"] == [{"port": 8000}]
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
