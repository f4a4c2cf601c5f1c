"""The pods that KubeRay 1.7 makes of a RayService's groups, after its common/pod.go."""

import copy
from decimal import Decimal

BASH = ["/bin/bash", "-c", "--"]
HEAD = "headgroup"
_WGET = "wget --tries 1 -T {} -q -O- http://localhost:{} | grep success"
_UNITS = {"Mi": 2**20, "Gi": 2**30}


def head_service(cluster):
    name, namespace = (cluster["metadata"][key] for key in ("name", "namespace"))
    return f"{name}-head-svc.{namespace}.svc.cluster.local"


def bytes_of(quantity):
    return int(Decimal(quantity[:-2]) * _UNITS[quantity[-2:]])


def pod_of(cluster, group, name):
    """`cluster` is a RayCluster, and `group` its head's or one of its workers'."""
    spec, metadata = cluster["spec"], cluster["metadata"]
    pod = copy.deepcopy(group["template"])
    group_name = group.get("groupName", HEAD)
    is_head, ray = group_name == HEAD, pod["spec"]["containers"][0]
    address = f"{'127.0.0.1' if is_head else head_service(cluster)}:6379"
    pod["metadata"]["name"] = name
    pod["metadata"]["labels"] |= {
        "ray.io/cluster": metadata["name"],
        "ray.io/group": group_name,
        "ray.io/node-type": "head" if is_head else "worker",
    }
    options = {"metrics-export-port": 8080, "dashboard-agent-listen-port": 52365}
    options["memory"] = bytes_of(ray["resources"]["limits"]["memory"])
    # Ray would work this out from the container's limit, which nothing sets here.
    options["object-store-memory"] = int(0.3 * options["memory"])
    if labels := group.get("labels"):
        options["labels"] = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    common = {
        "RAY_AUTH_MODE": spec["authOptions"]["mode"],
        "RAY_AUTH_TOKEN": _secret(spec["authOptions"]["secretName"], "auth_token"),
        "RAY_CLUSTER_NAME": metadata["name"],
        "RAY_CLUSTER_NAMESPACE": metadata["namespace"],
    }
    env = common | {
        "RAY_ADDRESS": address,
        "RAY_PORT": "6379",
        "RAY_CLOUD_INSTANCE_ID": name,
        "RAY_NODE_TYPE_NAME": group_name,
        "RAY_timeout_ms_task_wait_for_death_info": "0",
        "RAY_gcs_server_request_timeout_seconds": "5",
        "RAY_SERVE_KV_TIMEOUT_S": "5",
        "RAY_USAGE_STATS_KUBERAY_IN_USE": "1",
        "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE": "1",
    }
    tolerance = spec.get("gcsFaultToleranceOptions")
    if is_head:
        options |= {"head": "true", "dashboard-host": "0.0.0.0", "no-monitor": "true"}
        env["RAY_enable_autoscaler_v2"] = str(spec["autoscalerOptions"]["version"] == "v2").lower()
        if tolerance:
            options["redis-password"] = "$REDIS_PASSWORD"
            env["REDIS_PASSWORD"] = tolerance["redisPassword"]
            env["RAY_REDIS_ADDRESS"] = tolerance["redisAddress"]
            env["RAY_external_storage_namespace"] = metadata["uid"]
        _add_autoscaler(pod, spec["autoscalerOptions"], common)
    else:
        options["address"] = address
        env["FQ_RAY_IP"] = head_service(cluster)
        if tolerance:
            env["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600"
        wait = f"until ray health-check --address {address} >/dev/null 2>&1; do sleep 5; done"
        waiting = copy.deepcopy(ray) | {"name": "wait-gcs-ready", "command": BASH, "args": [wait]}
        pod["spec"].setdefault("initContainers", []).append(_with_env(waiting, common))
        checks = [_WGET.format(2, "52365/api/local_raylet_healthz")]
        checks.append(_WGET.format(10, "8000/-/healthz"))
        probe = {"exec": {"command": ["bash", "-c", " && ".join(checks)]}}
        probe |= {"initialDelaySeconds": 10, "periodSeconds": 5, "failureThreshold": 1}
        ray.setdefault("readinessProbe", probe)
    options |= group["rayStartParams"] | {"block": "true"}
    flags = (f"--{key}" if it == "true" else f"--{key}={it}" for key, it in sorted(options.items()))
    assert not {"command", "args"} & ray.keys(), "KubeRay would put that before `ray start`."
    ray |= {"command": BASH, "args": [f"ulimit -n 65536; ray start {' '.join(flags)}"]}
    _with_env(ray, env)
    return pod


def _add_autoscaler(pod, options, common):
    logs = {"name": "ray-logs", "mountPath": "/tmp/ray"}
    ray = pod["spec"]["containers"][0]
    ray["volumeMounts"] = [*ray["volumeMounts"], logs]
    pod["spec"]["volumes"] = [*pod["spec"]["volumes"], {"name": "ray-logs", "emptyDir": {}}]
    start = "ray kuberay-autoscaler --cluster-name $RAY_CLUSTER_NAME"
    sidecar = {
        "name": "autoscaler",
        "command": BASH,
        "args": [f"{start} --cluster-namespace $RAY_CLUSTER_NAMESPACE"],
        "env": list(options.get("env", [])),
        "resources": options.get("resources", {"limits": {"memory": "512Mi"}}),
        "securityContext": options["securityContext"],
        "volumeMounts": [*options["volumeMounts"], logs],
    }
    own = {"RAY_HEAD_POD_NAME": pod["metadata"]["name"], "KUBERAY_CRD_VER": "v1"}
    pod["spec"]["containers"].append(_with_env(sidecar, common | own))


def _secret(name, key):
    return {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


def _with_env(container, defaults):
    """The manifest's own variables come last, and so win."""
    added = [
        {"name": name} | (value if isinstance(value, dict) else {"value": value})
        for name, value in defaults.items()
    ]
    container["env"] = added + container["env"]
    return container
