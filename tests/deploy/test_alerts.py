"""Each alert goes off for its own fault and no other, in a real Prometheus, from staged numbers."""

import asyncio
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from deploy.manifests import ROOT
from deploy.prometheus import alert_queries, prometheus
from policyserve.api import metrics
from serving.servers import wait_until

FAULTS = {
    "PolicyNotReady": lambda it: it.set(metrics.READY, 0),
    "PolicyErrors": lambda it: it.count(metrics.REQUESTS, 2, outcome="action_failed"),
    "PolicyOverloaded": lambda it: it.count(metrics.REQUESTS, 2, outcome="unavailable"),
    "PolicySlow": lambda it: it.histogram(metrics.LATENCY).observe(0.3),
    "PolicyUpdateFailed": lambda it: it.set(metrics.UPDATE_FAILED, 1),
    "PolicyUpdateStuck": lambda it: it.set(metrics.REPLICAS, 1, version="new"),
    "EpisodesCutShort": lambda it: it.count(metrics.REQUESTS, outcome="state_version_mismatch"),
    "ObservationsDrifting": lambda it: it.count(metrics.OUT_OF_RANGE, 50),
    "DecisionLogDropping": lambda it: it.count(metrics.LOG_DROPPED, kind="rewards"),
    "DecisionLogWaiting": lambda it: it.set(metrics.LOG_QUEUE, 600),
}


class Stage:
    """A healthy policy, an idle one, and one for each fault, named after its alert."""

    def __init__(self):
        self.policies = {name: metrics.Meter(policy=name) for name in ("healthy", "idle", *FAULTS)}
        self.others = metrics.Meter()

    def scrape(self):
        samples = self.others.samples()
        for name, meter in self.policies.items():
            busy = name != "idle"
            meter.set(metrics.READY, 1)
            meter.set(metrics.UPDATE_FAILED, 0)
            meter.set(metrics.REPLICAS, 2, version="old")
            for outcome in metrics.WATCHED_OUTCOMES:
                count = {"ok": 100, "unavailable": 0.5, "action_failed": 0.5}.get(outcome, 0)
                meter.count(metrics.REQUESTS, busy * count, outcome=outcome)
            meter.count(metrics.REQUESTS, busy * 10, outcome="invalid_input")
            meter.count(metrics.OBSERVATIONS, busy * 100)
            meter.count(metrics.OUT_OF_RANGE, busy * 1)
            meter.count(metrics.LOG_WRITTEN, busy * 100, kind="rewards")
            meter.count(metrics.LOG_DROPPED, 0, kind="rewards")
            meter.set(metrics.LOG_QUEUE, busy * 100)
            meter.set(metrics.LOG_LIMIT, 1000)
            latency = meter.histogram(metrics.LATENCY)
            for _ in range(busy * 10):
                latency.observe(0.01)
            if name in FAULTS:
                FAULTS[name](meter)
            samples |= meter.samples()
        return asyncio.run(metrics.render(samples.items())).encode()


@contextmanager
def exporter(scrape):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(scrape())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.slow
def test_each_alert_goes_off_for_its_own_fault(tmp_path):
    stage = Stage()
    stage.others.set(metrics.JOB_BACKLOG, 7)
    stage.others.count(metrics.JOB_STEPS, 0)
    of_policies = {(name, name) for name in FAULTS}
    expected = of_policies | {("PolicyserveDown", "_gateway"), ("JobsStalled", None)}
    assert {name for name, _ in expected} == alert_queries().keys()
    with exporter(stage.scrape) as port, prometheus(tmp_path, [port]) as server:
        alerts = wait_until(lambda: (now := server.alerts()).keys() >= expected and now)
        assert alerts.keys() == expected
        assert alerts["PolicyUpdateStuck", "PolicyUpdateStuck"].startswith("2 versions of Policy")
        assert not [text for text in alerts.values() if "error expanding" in text or "<no" in text]

        stage.others.set(metrics.LOG_QUEUE, 1, policy="stuck")
        stage.others.count(metrics.LOG_WRITTEN, 0, policy="stuck")
        wait_until(lambda: ("DecisionLogWaiting", "stuck") in server.alerts())
        stage.others.set(metrics.LOG_QUEUE, 0, policy="stuck")

        stage.others.set(metrics.UPDATE_FAILED, 0, policy="_gateway")
        stage.others.count(metrics.JOB_STEPS, 500)
        wait_until(lambda: server.alerts().keys() == of_policies)


def test_the_operations_page_explains_every_alert():
    page = (ROOT / "docs" / "operations.md").read_text()
    assert [name for name in alert_queries() if f"`{name}`" not in page] == []
