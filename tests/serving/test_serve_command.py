"""What `policyserve serve` does before Ray starts."""

import os
import shutil
import socket
from unittest import mock

import pytest
import yaml

from policyserve.cli.main import main
from policyserve.serving.launcher import on_ray
from policyserve.serving.launcher.modes import free_port


class RayWouldStart(Exception):
    pass


@pytest.fixture
def serve(monkeypatch, capsys):
    def start_ray(*arguments):
        raise RayWouldStart

    monkeypatch.setattr(on_ray, "_start_ray", start_ray)
    monkeypatch.setattr(on_ray, "stop_ray", lambda spared: None)

    def run(*arguments):
        status = main(["serve", "--port", str(free_port()), *map(str, arguments)])
        return status, *capsys.readouterr()

    with mock.patch.dict(os.environ, POLICYSERVE_API_KEYS=" , "):
        yield run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give either"),
        (["demo", "--config", "x.yaml"], "Give either"),
        (["--config", "absent.yaml"], "Cannot read absent.yaml"),
        (["--config", "x.yaml", "--storage", "out"], "--storage does not go with --config"),
        (["a=absent"], "absent does not exist"),
        (["demo", "demo"], "Two sources have the ID 'default'"),
        (["demo", "--module-id", "other"], "received 'other'"),
        (["demo", "--env", "a=CartPole-v1"], "need --storage"),
        (["demo", "--storage", "out", "--env", "CartPole-v1"], "expected NAME=ENV"),
        (["demo", "--storage", "out", "--env", "a=CartPol-v1"], "CartPol-v1"),
        (["demo", "--no-ray", "--storage", "out"], "jobs, which need Ray"),
        (["demo", "--no-ray", "--host", "0.0.0.0"], "--allow-no-auth"),
        (["demo", "--port", "70000"], "from 1 to 65535"),
        (["demo", "--host", "::1"], "expected an IPv4 address"),
        (["demo", "--host", "0.0.0.0"], "--allow-no-auth"),
    ],
)
def test_bad_arguments_get_one_line(serve, arguments, message):
    status, out, err = serve(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_port_in_use_is_refused_even_if_its_owner_would_share_it(serve):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        status, _, err = serve("demo", "--port", owner.getsockname()[1])
    assert status == 2
    assert "address already in use" in err


def test_a_flag_or_a_key_allows_every_interface(serve):
    for keys, flag in (("secret", []), ("", ["--allow-no-auth"])):
        os.environ["POLICYSERVE_API_KEYS"] = keys
        with pytest.raises(RayWouldStart):
            serve("demo", "--host", "0.0.0.0", *flag)


@pytest.mark.slow
def test_cut_weights_are_named_before_anything_is_served(serve, example_checkpoint, tmp_path):
    broken = shutil.copytree(example_checkpoint, tmp_path / "broken")
    for weights in broken.rglob("module_state.*"):
        weights.write_bytes(weights.read_bytes()[:500])
    status, _, err = serve("--no-ray", "good=demo", f"bad={broken}")
    assert status == 2
    assert "error: policy bad:" in err
    assert "module_state" in err


def test_the_printed_config_holds_the_arguments_and_reads_back(
    serve, example_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.chdir(example_checkpoint.parent)
    jobs = ["--storage", tmp_path / "out", "--env", "pole=CartPole-v1"]
    status, printed, _ = serve(example_checkpoint.name, "jobs=demo", *jobs, "--print-config")
    assert status == 0
    applications = {app["route_prefix"]: app for app in yaml.safe_load(printed)["applications"]}
    assert {prefix: app.get("args") for prefix, app in applications.items()} == {
        "/": None,
        "/v1/policies/default": {"source": str(example_checkpoint)},
        "/v1/policies/jobs": {"source": "demo"},
        "/v1/jobs": {"storage": str(tmp_path / "out"), "envs": {"pole": "CartPole-v1"}},
    }
    (tmp_path / "config.yaml").write_text(printed)
    again = serve("--config", tmp_path / "config.yaml", "--print-config")[1]
    assert yaml.safe_load(again)["applications"] == list(applications.values())
