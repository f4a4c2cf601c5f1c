"""Each private name of Ray's that serving/ uses. A failure here names what moved.

Those that only exist in a running replica are checked by test_replica_lane.py and
test_lifecycle.py.
"""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

from policyserve.serving import ray_private
from policyserve.serving.apps.replica_lane import ReplicaLane

SERVE = "ray.serve._private"
NAMES = {
    f"{SERVE}.client:ServeControllerClient": "deploy_apps wait_for_proxies_serving http_config",
    f"{SERVE}.controller:ServeController": (
        "get_routing_config_version get_serve_instance_details _all_running_replicas"
    ),
    f"{SERVE}.replica": "start_asgi_http_server add_port_to_grpc_server",
    f"{SERVE}.default_impl": "add_grpc_address",
    "ray._private.authentication.http_token_authentication": "start_metrics_wsgi_server",
    "ray._private.ray_constants": "ENABLE_RAY_CLUSTER",
    "ray._private.utils": "set_sigterm_handler",
    f"{SERVE}.replica:Replica": "max_ongoing_requests max_queued_requests get_num_ongoing_requests",
    f"{SERVE}.common": "RUNNING_REQUESTS_KEY",
    f"{SERVE}.constants": (
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH RAY_SERVE_ENABLE_DIRECT_INGRESS "
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"
    ),
    f"{SERVE}.tracing_utils": "is_tracing_enabled",
    "ray._private.worker": "_worker_logs_enabled _global_node global_worker",
    "ray._private.node:Node": "get_logs_dir_path kill_log_monitor",
    "ray.experimental.internal_kv": (
        "_internal_kv_put _internal_kv_get _internal_kv_del _internal_kv_list"
    ),
}


@pytest.mark.parametrize("owner", NAMES)
def test_ray_still_has(owner):
    found = pkgutil.resolve_name(owner)
    assert [name for name in NAMES[owner].split() if not hasattr(found, name)] == []


def test_no_other_file_of_the_layer_reaches_into_ray():
    for path in Path(ray_private.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Attribute) and "_private" not in path.name:
                text = ast.unparse(node).removeprefix("from ")
                assert not (text.startswith("ray.") and ("._" in text or " _" in text)), path


def test_serve_still_starts_its_http_server_through_the_function_that_we_wrap():
    replica = pkgutil.resolve_name(f"{SERVE}.replica")
    assert "await start_asgi_http_server(" in inspect.getsource(replica)


def test_if_ray_moves_that_function_nothing_is_wrapped(monkeypatch):
    monkeypatch.delattr(f"{SERVE}.replica.start_asgi_http_server")
    assert not ray_private.on_http_server(print)


def test_if_ray_moves_a_replicas_insides_the_lane_closes_and_says_so_once(monkeypatch, caplog):
    worker = pkgutil.resolve_name("ray._private.worker:global_worker")
    monkeypatch.setattr(worker, "actors", {"id": object()}, raising=False)
    lane = ReplicaLane(lambda head: True, deadline_s=5)
    for _ in range(3):
        lane.follow_settings(object())
    assert (lane.find("a"), lane.load()) == (None, {})
    assert caplog.text.count("this Ray has moved") == 1


def test_ray_still_names_a_package_as_jobs_expect(tmp_path):
    from policyserve.jobs.run import core_private

    (tmp_path / "mine.py").write_text("")
    assert core_private.package_uri(str(tmp_path)).startswith("gcs://")
    assert (
        "include_gitignore" in inspect.signature(core_private.upload_package_if_needed).parameters
    )
