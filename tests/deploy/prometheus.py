"""A real Prometheus with the shipped alert rules, and the dashboard's queries to put to it."""

import json
import re
from contextlib import contextmanager, suppress

import httpx
import yaml

from deploy.daemons import daemon
from deploy.manifests import DEPLOY, require
from policyserve.serving.launcher.modes import free_port

MONITORING = DEPLOY / "monitoring"


def rule_file():
    return yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]


def alert_queries():
    return {it["alert"]: it["expr"] for group in rule_file()["groups"] for it in group["rules"]}


def dashboard_queries():
    """As Grafana sends them when every variable is at All."""
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    values = {"__rate_interval": "5m"}
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            values[variable["name"]] = variable["allValue"]
            queries.append(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])
    return [re.sub(r"\$(\w+)", lambda name: values[name[1]], query) for query in queries]


def pod_monitor_relabelings():
    """The operator only changes their keys to snake case."""
    monitor = yaml.safe_load((MONITORING / "pod-monitor.yaml").read_text())
    return [
        {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in step.items()}
        for step in monitor["spec"]["podMetricsEndpoints"][0]["metricRelabelings"]
    ]


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def is_ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self._url}/-/ready", trust_env=False).is_success

    def values(self, query):
        return [float(it["value"][1]) for it in self._get("query", query=query)["result"]]

    def alerts(self):
        """The summary of each pending or firing alert, by its name and policy."""
        return {
            (it["labels"]["alertname"], it["labels"].get("policy")): it["annotations"]["summary"]
            for it in self._get("alerts")["alerts"]
        }

    def _get(self, route, **parameters):
        url = f"{self._url}/api/v1/{route}"
        answer = httpx.get(url, params=parameters, timeout=60, trust_env=False).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]


@contextmanager
def prometheus(folder, ports, **scrape_options):
    """It scrapes these ports of this machine. Alerts show at once, whatever their `for`."""
    require("prometheus")
    (folder / "rules.yaml").write_text(yaml.safe_dump(rule_file()))
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "test", "static_configs": targets, **scrape_options}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    command = [
        "prometheus",
        f"--config.file={folder}/prometheus.yaml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{(port := free_port())}",
    ]
    server = Prometheus(port)
    with daemon(command, folder / "prometheus.log", server.is_ready):
        yield server
