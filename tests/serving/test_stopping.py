import pytest
from ray.serve._private import constants

from policyserve.decisions.outbox import longest_stop_s
from policyserve.serving.apps import policy_app
from policyserve.serving.arguments import PolicyArgs


@pytest.mark.parametrize(("drain_s", "deadline_s"), [(30, 5), (90, 5), (30, 40)])
def test_a_replica_outlives_its_drain_its_last_request_and_its_log(
    monkeypatch, tmp_path, drain_s, deadline_s
):
    monkeypatch.setattr(constants, "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S", drain_s)
    app = policy_app.build(PolicyArgs(source="demo", log=str(tmp_path), deadline_s=deadline_s))
    allowed = app._bound_deployment._deployment_config.graceful_shutdown_timeout_s
    assert allowed > drain_s + deadline_s + longest_stop_s()
