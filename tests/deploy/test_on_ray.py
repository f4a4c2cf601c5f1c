"""The manifests' Serve configs and job on real Ray, watched by a real Prometheus."""

import copy
import json
import math
import re
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

import policyserve
from deploy.manifests import groups_of, ray_object
from deploy.prometheus import alert_queries, dashboard_queries, pod_monitor_relabelings, prometheus
from deploy.ray_cluster import API_KEY, RayCluster
from policyserve.api import metrics
from policyserve.cli.main import main
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import policy_application
from serving.servers import ON_RAY, application, wait_until

pytestmark = [
    *ON_RAY,
    pytest.mark.skipif(sys.platform != "linux", reason="HAProxy mode needs Linux"),
]

OBSERVATION = [0, 0, 0.1, 0.5]


def serve_config(overlay):
    return yaml.safe_load(ray_object(overlay)["spec"]["serveConfigV2"])


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = serve_config("base")
    application(config, "_jobs")["args"]["storage"] = str(tmp_path_factory.mktemp("jobs"))
    return config


@pytest.fixture(scope="module")
def cluster(config):
    """With one rollout pod, as if the autoscaler had already added it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, RayCluster(Path(folder)) as cluster:
        for group in groups_of(ray_object("base")).values():
            for _ in range(group.get("replicas") or 1):
                cluster.start_pod(group)
        cluster.deploy(config)
        wait_until(lambda: get(cluster, "/readyz") == 200, 120, "/readyz")
        yield cluster


@pytest.fixture(scope="module")
def watchers(cluster, tmp_path_factory):
    """One Prometheus that scrapes the nodes as the PodMonitor says, and one on the gateway."""
    as_pod_monitor = {
        "authorization": {"credentials": cluster.token},
        "metric_relabel_configs": pod_monitor_relabelings(),
    }
    with_key = {"authorization": {"credentials": API_KEY}}
    with (
        prometheus(tmp_path_factory.mktemp("n"), cluster.metrics_ports, **as_pod_monitor) as nodes,
        prometheus(tmp_path_factory.mktemp("g"), [cluster.port], **with_key) as gateway,
    ):
        yield nodes, gateway


@pytest.fixture
def client(cluster):
    with policyserve.Client(cluster.url, api_key=API_KEY) as client:
        yield client


def get(cluster, path, port=None):
    with suppress(httpx.TransportError):
        url = f"http://127.0.0.1:{port or cluster.port}{path}"
        return httpx.get(url, timeout=60, trust_env=False).status_code


def alerts(server):
    """How quick a test machine is says nothing about the rules."""
    return {alert for alert in server.alerts() if alert[0] != "PolicySlow"}


def test_replicas_spread_over_the_serving_pods(cluster):
    for deployment in (("cartpole", "Policy"), ("_gateway", "Gateway")):
        assert [group for group, _ in set(cluster.placement(*deployment))] == ["serving"] * 2
    assert [group for group, _ in cluster.placement("_jobs", "RolloutDriver")] == ["serving"]
    assert cluster.placement("_jobs", "RolloutWorker") == []


def test_probes_need_no_key_and_all_else_does(cluster):
    for path in ("/-/healthz", "/healthz", "/readyz"):
        wait_until(lambda path=path: get(cluster, path) == 200, 30, path)  # gateways learn apart
    for path in ("/v1/policies", "/v1/policies/cartpole", "/v1/jobs", "/metrics"):
        assert get(cluster, path) == 401
    assert {get(cluster, "/metrics", port) for port in cluster.metrics_ports} == {401}


def test_a_job_plays_on_the_rollout_pod(cluster, client):
    job = client.jobs.wait(client.jobs.submit("cartpole", episodes=2, max_steps=50), timeout=300)
    assert job["results"][0]["returns"] == [50, 50]
    assert {group for group, _ in cluster.placement("_jobs", "RolloutWorker")} == {"rollouts"}


def test_prometheus_counts_every_replica_and_answers_every_query(watchers, client):
    ok = 'policyserve_requests_total{policy="cartpole", outcome="ok"}'
    nodes, _ = watchers
    of_the_log = {name for name in metrics.FAMILIES if name.startswith("policyserve_log_")}
    # Seen at zero first, so that there is a rate.
    wait_until(lambda: [it.values(ok) for it in watchers] == [[0, 0], [0]], 120, "first scrapes")
    policy = client.policy("production")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: policy.act(OBSERVATION).action, range(100))) == {1}
    for server in watchers:
        wait_until(lambda it=server: sum(it.values(ok)) == 100, 120, "all requests to count")
        assert server.values('sum(policyserve_policy_replicas{policy="cartpole"})') == [2]
        for query in dashboard_queries():
            wait_until(lambda it=server, query=query: finite(it.values(query)), 30, query)
        # A quiet alert proves little: one that reads a misspelt metric is quiet too.
        for query in alert_queries().values():
            for selector in re.findall(r"policyserve_\w+(?:\{.*?\})?", query):
                if selector in of_the_log:  # which this cluster does not keep
                    continue
                wait_until(lambda it=server, selector=selector: it.values(selector), 30, selector)
        wait_until(lambda it=server: not alerts(it), 60, "no alerts")
    assert all(nodes.values(ok)), "both replicas should have had requests"


def finite(values):
    return values and all(map(math.isfinite, values))


def test_a_broken_policy_raises_alerts_until_it_is_removed(cluster, config, watchers, tmp_path):
    changed = copy.deepcopy(config)
    changed["applications"].append(policy_application("broken", PolicyArgs(source=str(tmp_path))))
    cluster.submit(changed)
    expected = {("PolicyUpdateFailed", "broken"), ("PolicyNotReady", "broken")}
    wait_until(lambda: all(alerts(it) == expected for it in watchers), 180, expected)
    cluster.submit(config)
    wait_until(lambda: not any(alerts(it) for it in watchers), 90, "the alerts to end")


def test_a_rollback_reaches_a_cluster_that_is_given_no_config(
    cluster, config, tmp_path, monkeypatch, capsys
):
    """As during an upgrade, when KubeRay leaves the cluster that has the traffic alone."""
    live = copy.deepcopy(config)
    live["applications"].append(policy_application("next", PolicyArgs(source="demo")))
    cluster.deploy(live)
    replicas = cluster.replica_ids()
    for_new_image = copy.deepcopy(live)
    application(for_new_image, "cartpole")["args"]["deadline_s"] = 4
    for_new_image["applications"].append(policy_application("later", PolicyArgs(source="demo")))
    file = tmp_path / "serve.yaml"
    file.write_text(yaml.safe_dump(for_new_image))
    (tmp_path / "kustomization.yaml").touch()
    url = str(cluster.dashboard.base_url)
    monkeypatch.setenv("POLICYSERVE_API_KEY", API_KEY)

    def run(command, status):
        assert main([*command.split(), f"--config={file}", f"--wait={cluster.url}"]) == status
        return "".join(capsys.readouterr())

    before = file.read_text()
    assert "RAY_AUTH_TOKEN" in run(f"promote production next --dashboard {url}", 2)
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
    assert "no policy 'later'" in run(f"promote production later --dashboard {url}", 2)
    assert file.read_text() == before
    run(f"promote production next --share 30 --dashboard {url}", 0)
    run(f"promote production next --dashboard {url}", 0)

    printed = run("rollback production --timeout 3", 1)
    assert "Waiting: the server still sends production to next (100%)." in printed
    rolled_back = file.read_text()
    advised = printed.rpartition("run: policyserve ")[2].replace("http://127.0.0.1:8265", url)
    assert "cartpole (70%)" in run(advised, 0)
    assert file.read_text() == rolled_back
    assert "cartpole (100%)" in run(f"rollback production --dashboard {url}", 0)
    assert cluster.replica_ids() == replicas
    cluster.submit(config)


def test_the_batch_evaluations_entrypoint_runs_as_a_ray_job(cluster, tmp_path):
    words = shlex.split(ray_object("overlays/batch-evaluation")["spec"]["entrypoint"])
    words[2] = "demo"
    for flag, value in {"--out": tmp_path, "--episodes": 4, "--workers": 2}.items():
        words[words.index(flag) + 1] = str(value)
    answer = cluster.dashboard.post("/api/jobs/", json={"entrypoint": shlex.join(words)})
    path = f"/api/jobs/{answer.raise_for_status().json()['submission_id']}"
    wait_until(lambda: cluster.dashboard.get(path).json()["end_time"], 300, "the job to end")
    job = cluster.dashboard.get(path).json()
    assert job["status"] == "SUCCEEDED", job["message"]
    assert job["driver_info"], "it should have used this cluster"
    assert json.loads((tmp_path / "summary.json").read_text())["results"][0]["episodes"] == 4


def test_the_gpu_overlay_packs_its_replicas_on_the_gpu_pod(cluster, client):
    """Last, since it replaces the config. The GPU is logical, so the policy stays on the CPU."""
    cluster.start_pod(groups_of(ray_object("overlays/gpu"))["gpu"])
    config = serve_config("overlays/gpu")
    application(config, "cartpole")["args"]["device"] = "cpu"
    cluster.deploy(config)

    def groups():
        return [group for group, _ in cluster.placement("cartpole", "Policy")]

    wait_until(lambda: groups() == ["gpu", "gpu"], 300, "replicas on the GPU pod")
    assert client.policy("cartpole").act(OBSERVATION).action == 1
