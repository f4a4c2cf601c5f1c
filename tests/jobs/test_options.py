"""Every option reaches a job from every surface."""

import inspect
import json

import pytest

import policyserve
from jobs.thread_server import jobs_server, served_demo
from policyserve.cli.main import main
from policyserve.jobs import local
from policyserve.jobs.queue.job_queue import read_request
from policyserve.jobs.store.folder import JobFolder
from policyserve.storage import Location
from policyserve.wire.job_options import OPTIONS, SERVED_OPTIONS, SPEC_OPTIONS

EXAMPLES = {
    "episodes": (3, "--episodes 3"),
    "seed": (7, "--seed 7"),
    "max_steps": (5, "--max-steps 5"),
    "explore": (True, "--explore"),
    "scenarios": ({"calm": {}}, "--scenario calm={}"),
    "info": (["cost:max"], "--info cost:max"),
    "opponents": ({"o": "random"}, "--opponent o=random"),
    "cross_play": (True, "--cross-play"),
    "baseline": ("demo", "--baseline demo"),
    "max_regression": (1.5, "--max-regression 1.5"),
    "limits": (["cost<=2"], "--limit cost<=2"),
    "check": (False, "--no-check"),
    "agents": ({"x": "left"}, "--agent x=right --agent x=left"),
    "workers": (2, "--workers 2"),
    "device": ("cpu", "--device cpu"),
    "python": ("envs/old", "--python envs/old"),
    "envs_per_worker": (4, "--envs-per-worker 4"),
    "step_timeout": (0.5, "--step-timeout 0.5"),
    "video": (True, "--video"),
}
VALUES = {name: value for name, (value, _) in EXAMPLES.items()}


class Reached(Exception):
    pass


def test_each_option_has_an_example_that_is_not_its_default():
    assert [
        name for name, it in OPTIONS.items() if VALUES.get(name, it.default) == it.default
    ] == []


def test_each_flag_and_keyword_reaches_the_job(monkeypatch, tmp_path):
    def load(sources, top, settings, options):
        raise Reached({**settings, "opponents": options["opponents"]})

    monkeypatch.setattr(local, "_load", load)
    flags = [word for _, typed in EXAMPLES.values() for word in typed.split()]
    with pytest.raises(Reached) as by_flags:
        main(["evaluate", "demo", "--out", str(tmp_path), *flags])
    with pytest.raises(Reached) as by_keywords:
        policyserve.evaluate("demo", out=tmp_path, **VALUES)
    for reached in (by_flags, by_keywords):
        assert {name: reached.value.args[0][name] for name in OPTIONS} == VALUES


def test_each_served_option_reaches_the_stored_request(tmp_path):
    with jobs_server(tmp_path, {}, {"demo": served_demo()}) as url:
        jobs = policyserve.Client(url).jobs
        for left_out in ("opponents", "cross_play"):  # they exclude each other
            given = {name: VALUES[name] for name in SERVED_OPTIONS if name != left_out}
            job = jobs.cancel(jobs.submit(["demo", "random"], **given))
            stored = read_request(JobFolder(Location.parse(job["uri"])))
            settings = {**stored.settings(), "opponents": stored.request.opponents}
            assert given.items() <= job["request"].items()
            assert {name: settings[name] for name in given} == given


def test_help_shows_each_option():
    submit = policyserve.Client("http://127.0.0.1:1").jobs.submit
    shown = {policyserve.evaluate: OPTIONS, policyserve.rollout: OPTIONS, submit: SERVED_OPTIONS}
    for function, options in shown.items():
        parameters = inspect.signature(function).parameters
        for name, option in options.items():
            assert parameters[name].default == option.default
            assert f"{name}: {option.help}" in function.__doc__


@pytest.mark.parametrize("name", SPEC_OPTIONS)
def test_a_spec_holds_each_option_that_decides_its_data(tmp_path, name):
    job = {"sources": ["demo", "random"], "out": tmp_path, "episodes": 1, "max_steps": 2}
    policyserve.evaluate(**job)
    spec = json.loads((tmp_path / "spec.json").read_text())
    assert (spec["format_version"], spec[name]) == (3, job.get(name, OPTIONS[name].default))
    with pytest.raises(policyserve.InputError, match=f"different job, with {name} "):
        policyserve.evaluate(**job | {name: VALUES[name]})
