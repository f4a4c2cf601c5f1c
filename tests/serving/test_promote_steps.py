"""`promote --steps` and `--source`, with a real server and callers."""

import itertools
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from decisions.test_verdicts import simulation
from policyserve import Client
from policyserve.cli.main import main
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config, policy_applications
from policyserve.serving.promotion.alias_file import AliasFile, shares
from serving.servers import ON_RAY, POLICYSERVE, Command, Server, application, wait_until
from serving.test_promote import STYLES, File

STILL = [0.0] * 4
EARNS = {"old": 100, "better": 200, "worse": 0, "reckless": 200, "fickle": 200, "added": 200}


def fleet_server(folder, on_ray):
    logged = PolicyArgs(source="demo", log=str(folder / "log"), log_flush_s=0.1)
    names = ["old", "worse"] if on_ray else EARNS.keys() - {"added"}
    config = build_config(dict.fromkeys(sorted(names), logged))
    application(config, "_gateway")["deployments"] = [
        {"name": "Gateway", "user_config": {"aliases": {"live": "old"}}}
    ]
    return Server(config, folder, on_ray=on_ray)


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with fleet_server(tmp_path_factory.mktemp("steps"), on_ray=False) as server:
        yield server


@pytest.fixture
def live(module_server):
    before = module_server.config
    yield module_server
    module_server.save(before)
    wait_until(lambda: routed(module_server) == {"old": 100})


def routed(server):
    return shares(server.http.get("/v1/policies").json()["aliases"]["live"])


@contextmanager
def callers(server):
    """Two sites that earn very differently. `fickle` is good only while its share is small."""
    stop = threading.Event()

    def play():
        with Client(server.url) as client:
            policy = client.policy("live")
            for number in itertools.takewhile(lambda _: not stop.wait(0.005), itertools.count()):
                episode = policy.episode(tags={"site": f"s{number % 2}"})
                episode.act(STILL)
                name = episode.policy_id
                earns = 0 if name == "fickle" and routed(server).get(name) == 60 else EARNS[name]
                info = {"violations": 43 * (name == "reckless")}
                reward = earns + 10_000 * (number % 2) + number % 7
                episode.reward(reward, True, False, STILL, info=info)

    with ThreadPoolExecutor(1) as threads:
        playing = threads.submit(play)
        try:
            yield
        finally:
            stop.set()
        playing.result()


def arguments(server, policy, *more):
    where = "--config", str(server.path), "--wait", server.url
    return ["promote", "live", policy, "--steps", "30,60,100", "--by", "site", *where, *more]


def promote(server, capsys, policy, *more, status):
    found = main(arguments(server, policy, "--timeout", "40", *more))
    printed = "".join(capsys.readouterr())
    assert found == status, printed
    return printed


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=ON_RAY)])
def test_a_worse_policy_goes_back_and_a_better_one_goes_up(tmp_path, capsys, on_ray):
    with fleet_server(tmp_path, on_ray) as server, callers(server):
        before = server.config
        assert "It earns less than old" in promote(server, capsys, "worse", status=1)
        assert (server.config, routed(server)) == (before, {"old": 100})

        more = "--source", "demo", "--limit", "violations<=0.5"
        printed = promote(server, capsys, "added", *more, status=0)
        assert re.findall(r"At (\d+)%: pass", printed) == ["30", "60"]
        assert routed(server) == {"added": 100}
        assert "Done" in promote(server, capsys, "added", *more, status=0)
        assert main(["rollback", "live", "--config", str(server.path), "--wait", server.url]) == 0
        assert routed(server) == {"old": 100}
        assert "For `policyserve" not in server.path.read_text()


def test_a_broken_limit_sends_it_back_whatever_it_earns(live, capsys):
    with callers(live):
        printed = promote(live, capsys, "reckless", "--limit", "violations<=0.1", status=1)
    assert "It breaks violations<=0.1" in printed
    assert routed(live) == {"old": 100}


def test_each_step_needs_its_own_evidence(live, capsys):
    with callers(live):
        printed = promote(live, capsys, "fickle", status=1)
    assert re.findall(r"At (\d+)%: (pass|fail)", printed) == [("30", "pass"), ("60", "fail")]
    assert routed(live) == {"old": 100}


def test_it_goes_back_at_the_time_limit(live, capsys):
    assert "The time limit has passed" in promote(live, capsys, "better", "--timeout=3", status=1)
    assert routed(live) == {"old": 100}


def test_it_carries_on_after_a_kill_and_still_knows_where_it_began(live, capsys, tmp_path):
    with Command([*POLICYSERVE, *arguments(live, "fickle")], tmp_path, 0) as first:
        with callers(live):
            first.wait_for("At 30%: pass", timeout=60)
        first.wait_for("At 60%: comparing")
        first.stop(signal.SIGKILL)
    assert routed(live) == {"old": 40, "fickle": 60}
    assert "part way through a promotion of fickle" in promote(live, capsys, "better", status=2)
    with callers(live):
        assert "At 30%" not in promote(live, capsys, "fickle", status=1)
    assert routed(live) == {"old": 100}


def test_it_gives_way_to_a_move_by_hand(live, tmp_path):
    with Command([*POLICYSERVE, *arguments(live, "better")], tmp_path, 0) as stepping:
        stepping.wait_for("At 30%: comparing")
        assert main(["promote", "live", "worse", "--config", str(live.path)]) == 0
        assert stepping.process.wait(30) == 1
        assert "Something else has moved live" in stepping.output
    assert AliasFile(str(live.path), "live").weights() == {"worse": 100}


def test_a_misspelt_measure_is_named_and_leaves_the_alias_where_it_was(live, capsys, tmp_path):
    limit = "--limit", "violatons<=1"
    with callers(live):
        # With nothing to tell by at first, it finds out during the step.
        (log := tmp_path / "late").symlink_to(tmp_path / "nowhere")

        def link_once_it_has_begun():
            wait_until(lambda: "better" in routed(live))
            log.unlink()
            log.symlink_to(live.folder / "log")

        threading.Thread(target=link_once_it_has_begun).start()
        printed = promote(live, capsys, "better", *limit, "--log", str(log), status=2)
    assert "violatons never appears" in printed
    assert routed(live) == {"old": 100}
    printed = promote(live, capsys, "better", *limit, status=2)
    assert "violatons never appears" in printed
    assert "sends live" not in printed


def test_a_policy_that_the_server_never_takes_is_removed_again(live, capsys, tmp_path):
    (unfollowed := tmp_path / "other.yaml").write_text(before := live.path.read_text())
    more = "--source", "demo", "--config", str(unfollowed), "--timeout=1"
    assert "it has no policy added" in promote(live, capsys, "added", *more, status=1)
    assert unfollowed.read_text() == before


@pytest.mark.parametrize("style", STYLES)
def test_a_source_and_the_steps_are_kept_in_every_style_of_file(tmp_path, capsys, style):
    file = File(tmp_path / "serve.yaml", capsys)
    file.path.write_text(STYLES[style])
    first = file.config()
    for share in (10, 50):
        edit = AliasFile(str(file.path), "production")
        assert edit.add_policy("no", "demo") == (share == 10)
        edit.take_step("no", share)
        assert edit.save()
        assert AliasFile(str(file.path), "production").step()[:2] == ("no", share)
    model, *_, added = policy_applications(file.config())
    assert added == model | {"name": "no", "route_prefix": "/v1/policies/no"}
    file.run("rollback", "production")
    edit = AliasFile(str(file.path), "production")
    edit.remove_policy("no")
    assert edit.save()
    assert (edit.step(), file.config()) == (None, first)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("next --steps 10,100", "--steps needs --wait"),
        ("next --by site", "--by needs --steps"),
        ("next --steps 10,100 --wait URL", "does not give both the same `log`"),
        ("next --steps 10,100 --wait URL --limit cost", "MEASURE<=NUMBER"),
        ("next --source elsewhere", "already has a policy next"),
        ("new --source nowhere", "--source: "),
        ("a/b --source demo", "expected a policy ID"),
    ],
)
def test_mistakes_change_nothing(tmp_path, capsys, more, message):
    file = File(tmp_path / "serve.yaml", capsys)
    words = more.replace("URL", "http://127.0.0.1:1").split()
    assert message in file.run("promote", "production", *words, status=2)


@pytest.mark.parametrize("steps", ["100", "50,10", "0,100", "10,10", "10,,100", "10,101"])
def test_steps_must_rise_and_judge_something(capsys, steps):
    with pytest.raises(SystemExit):
        main(["promote", "live", "new", "--config", "none", "--steps", steps])
    assert "--steps: expected" in capsys.readouterr().err


def test_a_whole_run_seldom_promotes_or_fails_an_equal_policy():
    ends = [simulation.stepped([10, 50, 100], seed, looks=4) for seed in range(40)]
    assert ends.count("inconclusive") >= 38
    assert simulation.stepped([10, 50, 100], 0, gain=10) == "pass"
