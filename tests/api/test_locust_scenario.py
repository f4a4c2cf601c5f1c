import re
from pathlib import Path

import pytest

from api.toy_policies import Site, linear

SCENARIO = Path(__file__).parents[2] / "loadtests" / "locustfile.py"


@pytest.fixture(scope="module")
def site():
    policies = {"memory": linear(recurrent=True)}
    return Site(policies, aliases={"production": {"memory": 1}}, keys=["key"])


@pytest.mark.slow
def test_it_plays_whole_episodes_through_an_alias(run_python, monkeypatch, site, url):
    monkeypatch.setenv("POLICYSERVE_API_KEY", "key")
    load = ["--headless", "--users", 2, "--spawn-rate", 2, "--run-time", "3s"]
    done = run_python("-m", "locust", "-f", SCENARIO, "-H", url, "--policy", "production", *load)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\d+ whole episodes, mean return \d", done.stdout)
    assert set(site.observed) == {("memory", "ok")}
