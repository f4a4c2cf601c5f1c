"""Scenarios from a file, and what is said of a whole grid of them."""

import json

import numpy as np
import pytest
import scipy

import policyserve
from jobs import toy_rules
from policyserve.jobs.scenario_file import read_scenarios

RULES = "jobs.toy_rules"
CLEAN = "name,size,grid.tariff,solar\nnorth,13.5,peak,true\nsouth,1250,,false\n"
MEANT = {
    "north": {"size": 13.5, "grid": {"tariff": "peak"}, "solar": True},
    "south": {"size": 1250, "solar": False},
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN.encode()),
        ("a.CSV", CLEAN.replace("\n", ",\r\n,,,,\r\n").replace("true", "TRUE").encode("utf-8-sig")),
        ("a.csv", ("Sites, 2030\n\n" + CLEAN.replace(",", ";").replace("13.5", "13,5")).encode()),
        ("a.tsv", CLEAN.replace(",", "\t").replace("name", "Scenario").encode("utf-16")),
        ("a.json", json.dumps(MEANT).encode()),
        ("a.yaml", json.dumps([{"name": name} | it for name, it in MEANT.items()]).encode()),
    ],
)
def test_each_form_of_a_file_gives_the_same_scenarios(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert json.dumps(read_scenarios(tmp_path / name)) == json.dumps(MEANT)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1250", '"1,250"', "line 3, column size: '1,250' may have a decimal mark"),
        ("1250", "12%", "expected a plain number"),
        ("1250", "n/a", "'n/a' in line 3 is text, but '13.5' in line 2 is not"),
        ("1250", "1,250", "line 3.* in a column that has no heading|column solar|column grid"),
        ("south", "north", "line 3: the name 'north' is repeated"),
        ("south", "Total", "looks like a sum"),
        ("south", "", "line 3: the scenario's name is empty"),
        ("solar", "grid", "more than one column sets 'grid.tariff'"),
        ("name", "site", "a column called name"),
        (",,false", "", "line 3: expected 4 cells, received 2"),
        ("south", "s\xfcd", "not in UTF-8"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_the_cause(tmp_path, old, new, cause):
    (tmp_path / "a.csv").write_bytes(CLEAN.replace(old, new).encode("latin-1"))
    with pytest.raises(policyserve.InputError, match=cause):
        read_scenarios(tmp_path / "a.csv")


@pytest.fixture
def sites(tmp_path):
    rows = "".join(f"<s{site}>,{site - 4},0\n" for site in range(20))
    (tmp_path / "sites.csv").write_text("name,prices.press,prices.fee\n" + rows)
    return tmp_path / "sites.csv"


def test_a_grid_is_short_and_names_its_winner(command, sites, tmp_path):
    sources = [f"{name.lower()}={RULES}:{name}" for name in ("idle", "press", "Alternate")]
    play = ["evaluate", *sources, "--env", f"{RULES}:Shop", "--episodes", 4, "--scenarios", sites]
    code, out, _ = command(*play, "--info", "cost", "--out", tmp_path / "out")
    assert code == 0
    assert len(out.splitlines()) < 50
    assert all(f"<s{site}> " in out for site in range(20))
    assert out.splitlines()[-1].startswith("press has the highest mean return overall")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<s1>" not in page
    assert page.partition("<details>")[0].count("<circle") == 3 * 21
    out = command(*play, "--info", "cost", "--limit", "cost<=-1", "--out", tmp_path / "out")[1]
    assert ["cost<=-1", "press", "0", "20", "0"] in [line.split() for line in out.splitlines()]
    assert "unsettled</span> everywhere" in (tmp_path / "out" / "report.html").read_text()
    assert "has that name too" in command(*play, "--scenario", "<s1>={}")[2]


def test_the_overall_interval_takes_a_seed_as_one_sample(sites):
    summary = policyserve.evaluate(
        [toy_rules.idle, toy_rules.press], env=toy_rules.Shop, episodes=6, scenarios=sites
    )
    best, other = summary["overall"]
    returns = [it["returns"] for it in summary["results"] if it["policy"] == best["policy"]]
    by_seed = np.mean(returns, axis=0)
    expected = scipy.stats.t.interval(0.95, 5, by_seed.mean(), scipy.stats.sem(by_seed))
    assert best["confidence_interval"] == pytest.approx(expected)
    assert best["behind"] is None
    assert other["behind"]["difference"] == pytest.approx(by_seed.mean() - other["mean_return"])
    assert other["best_in"] == [f"<s{site}>" for site in range(5)]


def test_a_key_in_another_case_than_the_configs_is_pointed_out():
    prices = {"press": 1, "fee": 0}
    options = {"env_config": {"prices": prices}, "scenarios": {"a": {"Prices": prices}}}
    summary = policyserve.evaluate(toy_rules.idle, env=toy_rules.Shop, episodes=2, **options)
    assert any("'Prices', but the env's config has 'prices'" in it for it in summary["notes"])
