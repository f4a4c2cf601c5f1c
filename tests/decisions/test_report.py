"""`log report`, and what `log show` says of one step."""

import shutil
import sys
from datetime import datetime, timedelta
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from api import toy_policies
from decisions import fleets
from decisions.synthetic_logs import START, write_episodes
from decisions.toy_logs import command, replicas
from exporting.linear_policies import linear_policy
from policyserve import (
    InputError,
    Policy,
    log_compact,
    log_compare,
    log_replay,
    log_report,
    log_show,
)
from policyserve.decisions.fields import fields_of, filter_moments
from policyserve.decisions.reading import partition
from policyserve.policy.distributions import Categorical
from policyserve.policy.transforms import Flatten, Normalize

HOSTILE = '<script>"{{ 7 }}\x1b[2J'
SITES = np.array([f"s{site}" for site in range(7)] + [HOSTILE])
SPACE = Dict({"price": Box(-np.inf, np.inf, (1,)), "rest": Box(-np.inf, np.inf, (2,))})


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """`new` plays every other day from day 2. The last site's price is off from day 8."""
    folder, rng = tmp_path_factory.mktemp("fleet"), np.random.default_rng(0)
    seen = fleets.steady(rng, len(SITES), 12, 24)
    seen[-1, 8 * 24 :, 1] /= 1000
    seen = seen.reshape(-1, 24, seen.shape[-1])
    site, day = np.divmod(np.arange(len(seen)), 12)
    is_new = (day >= 2) & ((day + site) % 2 == 0)
    for policy, own in (("old", ~is_new), ("new", is_new)):
        shape = own.sum(), 24
        write_episodes(
            folder,
            policy,
            site[own, None] - (policy == "new") + rng.normal(0, 0.1, shape),
            starts=day[own] * 86_400 + site[own],
            step_s=3600,
            ids=[f"{SITES[s]}/{d}" for s, d in zip(site[own], day[own], strict=True)],
            tags={"site": SITES[site[own]], "half": np.where(site[own] < 4, "a", "b")},
            info={HOSTILE: np.ones(shape), "violations": np.full(shape, policy == "new")},
            observations={"price": seen[own][..., 1:2], "rest": seen[own][..., 2:4]},
            observation_space=SPACE,
            actions=np.zeros(shape, int),
            applied_actions=np.ones(shape, int),
            overridden=np.broadcast_to(site[own, None] == 1, shape) & (np.arange(24) < 12),
        )
    return folder


@pytest.mark.parametrize("by", ["site", None])
def test_drift_names_the_field_the_tag_and_the_time(fleet, by):
    [item] = log_report(fleet, by=by)["drift"]
    assert (item["field"], item["tags"]) == ("observation.price[0]", {"site": HOSTILE})
    assert abs(datetime.fromisoformat(item["since"]) - START - timedelta(8)) < timedelta(hours=1)
    assert log_report(fleet, by=by, where={"half": "a"})["drift"] == []


def test_the_figures_and_verdicts_are_those_of_compare(fleet):
    options = {"by": "site", "limits": ["violations<=0.1"]}
    report, compared = log_report(fleet, **options), log_compare(fleet, "old", **options)
    assert report["verdicts"] == compared["verdicts"]
    assert report["answer"][0].startswith("new fails. It breaks violations<=0.1")
    assert "50% of old's actions at site s1 were overridden." in report["attention"]
    for ours, theirs in zip(report["results"], compared["results"], strict=True):
        for name in ("policy", "episodes", "mean_return", "overridden_share"):
            assert ours[name] == pytest.approx(theirs[name])
    for rows in (report["over_time"], report["groups"]):
        assert sum(it["decisions"] for it in rows) == 8 * 12 * 24
    assert [it["share"] for it in report["over_time"][:4]] == [1, 1, 0.5, 0.5]
    worst = report["worst_episodes"][0]
    assert (worst["policy"], worst["tags"]["site"]) == ("new", "s0")
    assert log_show(fleet, worst["episode_id"])["return"] == pytest.approx(worst["return"])


def test_a_log_that_is_read_in_parts_gives_the_same_report(fleet, monkeypatch):
    whole = log_report(fleet, by="site")
    monkeypatch.setattr(partition, "PART_BYTES", 2**18)
    cut = log_report(fleet, by="site")
    for name in ("answer", "attention", "worst_episodes"):
        assert cut[name] == whole[name]


def test_the_page_stands_alone_and_tags_stay_text(fleet, tmp_path, capsys):
    out = tmp_path / "new" / "report.html"
    text, _ = command(capsys, "report", fleet, "--by", "site", "--out", out)
    assert "\x1b" not in text
    tags, links, words = [], [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            words.append(data)

    Reader().feed(out.read_text())
    assert "script" not in tags
    assert links == ["data:,"]
    assert HOSTILE in words
    order = ["new fails", "Needs a look", "Over time", "By site", "Worst episodes", "<h2>Drift"]
    assert sorted(order, key=out.read_text().index) == order


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": "place"}, "no episode has that tag"),
        ({"limits": "trips<=1"}, "trips never appears"),
        ({"baseline": "older"}, "expected an ID that has decisions"),
        ({"out": "."}, "is a folder"),
        ({"since": "2099-01-01T00:00Z"}, "no decisions since that time"),
    ],
)
def test_bad_input_is_named(fleet, options, cause):
    with pytest.raises(InputError, match=cause):
        log_report(fleet, **options)


def test_a_few_overrides_at_a_quiet_site_need_no_look(tmp_path):
    sites, overridden = (
        np.repeat(["busy", "quiet", "often"], [100, 1, 2]),
        np.zeros((103, 10), bool),
    )
    overridden[100, :2] = overridden[101:, :5] = True
    write_episodes(
        tmp_path,
        "a",
        np.ones((103, 10)),
        tags={"site": sites},
        actions=np.zeros((103, 10), int),
        applied_actions=np.ones((103, 10), int),
        overridden=overridden,
    )
    looks = log_report(tmp_path, by="site")["attention"]
    assert looks == ["50% of a's actions at site often were overridden."]


def test_a_note_on_drift_names_its_policies_where_spaces_differ(fleet, tmp_path):
    for log in (fleet, Path(__file__).parent / "stored_log_v1"):
        shutil.copytree(log, tmp_path, dirs_exist_ok=True)
    [note] = [it for it in log_report(tmp_path, baseline="old")["notes"] if "too few" in it]
    assert note.startswith("Of a and b: ")


def test_a_rule_gets_its_imports_and_its_guards_are_not_ignored(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "kept_elsewhere.py").write_text("def idle(observation):\n    return 0\n")
    assert log_replay(fleet, "kept_elsewhere:idle", imports=file)["agreement"] == 1
    with pytest.raises(InputError, match="a rule plays without guards"):
        log_show(fleet, "s0/0", step=0, source="kept_elsewhere:idle", guards={"high": 0})


def test_the_baseline_is_the_policy_that_the_newest_met(tmp_path):
    for policy, first, last in (("v1", 0, 40), ("v2", 30, 100), ("v3", 70, 100)):
        write_episodes(tmp_path, policy, np.ones((last - first, 2)), starts=range(first, last))
    assert log_report(tmp_path)["baseline"] == "v2"


@pytest.mark.parametrize("head_start", [0, 30])
@pytest.mark.parametrize("seed", range(3))
def test_a_canary_that_was_promoted_early_is_not_the_baseline(head_start, seed, tmp_path):
    """A log that starts amid a canary, as `--since` makes one, has no head start."""
    shares = np.repeat([0, 0.25, 1], [head_start, 60, 1000])
    is_new = np.random.default_rng(seed).random(len(shares)) < shares
    is_new[head_start] = True
    for policy, own, steps in (("old", ~is_new, 2), ("new", is_new, 8)):
        write_episodes(tmp_path, policy, np.ones((own.sum(), steps)), starts=np.flatnonzero(own))
    assert log_report(tmp_path)["baseline"] == "old"


@pytest.mark.parametrize("stored", ["stored_log_v1", "stored_images_v1", "stored_images_v2"])
def test_logs_of_earlier_formats_get_a_page(stored, tmp_path):
    assert log_report(Path(__file__).parent / stored, tmp_path / "a.html")["results"][0][
        "decisions"
    ]


def test_decisions_without_episodes_and_in_other_spaces_get_a_page(tmp_path):
    functions = {"a": toy_policies.linear(), "b": toy_policies.echo(Discrete(3))}
    with replicas(tmp_path / "log", **functions) as (a, b):
        a.act(None, None)
        b.act(None, None, 1)
        b.refuse("lost", 0)
    report = log_report(tmp_path / "log", tmp_path / "a.html")
    assert report["answer"][0] == "a has made 1 decision, and has no whole episode."


def _filtered():
    space = Dict({"mode": Discrete(2), "price": Box(-np.inf, np.inf, (2,))})
    means, deviations = np.array([0.5, 0.5, 80, 5]), np.array([0.5, 0.5, 20, 2])
    steps = [Flatten(space), Normalize(means, deviations, None)]
    return linear_policy(space, Discrete(2), Categorical(), 2, steps)


def test_the_filter_is_the_reference_from_the_first_decision_and_after_a_merge(tmp_path):
    assert filter_moments(_filtered()) == {
        "observation.price[0]": (80, 20),
        "observation.price[1]": (5, 2),
    }
    rng = np.random.default_rng(0)
    for episode in "ab":
        with replicas(tmp_path, a=_filtered()) as (a,):
            for step in range(20):
                a.act(episode, step, {"mode": step % 2, "price": rng.normal([0.08, 5], [0.02, 2])})
    log_compact(tmp_path)
    [item] = log_report(tmp_path)["drift"]
    assert item["field"] == "observation.price[0]"
    assert (item["kind"], item["reference"], item["tags"]) == ("shrank", "filter", {})


def test_an_image_is_one_field():
    space = Dict({"camera": Box(0, 255, (64, 64, 3), np.uint8), "grid": Box(0, 1, (1, 2))})
    names = ["observation.camera", "observation.grid[0][0]", "observation.grid[0][1]"]
    assert [it.name for it in fields_of(space)] == names


def test_show_has_times_and_hides_no_field(fleet, capsys):
    text, _ = command(capsys, "show", fleet, "--episode", "s1/3")
    last = log_show(fleet, "s1/3")["steps"][-1]["observation"]["rest"][-1]
    assert text.splitlines()[-1].split()[:2] == ["23", "23:00:01.000"]
    assert text.endswith(f"{last:.4g}]}}\n")
    assert all(it in text for it in ("site: s1", "violations: 1", "applied_action"))
    assert (
        "from 0 to 23"
        in command(capsys, "show", fleet, "--episode", "s1/3", "--step", 24, status=2)[1]
    )


def thrifty(observation):
    return int(observation["price"][0] < 1)


def test_a_rules_decision_is_traced_to_the_field_that_it_reads(fleet, capsys):
    asked = "show", fleet, "--episode", f"{HOSTILE}/10", "--source", f"{__name__}:thrifty"
    [found] = command(capsys, *asked, "--step", 5, "--json")[0]["influences"]
    moved = [(it["field"], it["action"]) for it in found["fields"] if it["difference"]]
    assert (found["action"], found["agrees"], moved) == (1, False, [("observation.price[0]", 0)])
    assert "moved it most" in command(capsys, *asked, "--step", 5)[0]
    assert "--source needs --step" in command(capsys, *asked, status=2)[1]


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_fields_influence_is_what_acting_with_its_usual_value_changes(tmp_path, recurrent):
    function = toy_policies.linear(recurrent=recurrent)
    with replicas(tmp_path, a=function) as (a,):
        state = a.play("e", [1.0] * 7)[2].state
    shown = log_show(tmp_path, "e", step=3, source=(policy := Policy(function)))
    every = np.array([it["observation"] for it in log_show(tmp_path, "e")["steps"]])

    def chances(observation):
        return policy.act(observation, state=state, include=["probabilities"]).probabilities

    [found] = shown["influences"]
    assert found["agrees"]
    for item in found["fields"]:
        usual = np.where(np.arange(4) == int(item["field"][-2]), np.median(every, 0), every[3])
        expected = np.abs(np.subtract(chances(usual), chances(every[3]))).max()
        assert item["difference"] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match="expected a policy with the spaces of a"):
        log_show(tmp_path, "e", step=3, source=Policy(_filtered()))
