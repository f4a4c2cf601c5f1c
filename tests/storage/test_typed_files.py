"""Numbers and keys as people type them, in guards, training configs, Serve configs and flags."""

import argparse

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import policyserve
from policyserve import InputError
from policyserve.api.aliases import check_aliases
from policyserve.checkpoints.training.config_file import read_training_config
from policyserve.cli.options import json_object
from policyserve.storage.yaml_file import as_number, parse_settings, parse_yaml

NUMBERS = r"[-+]?((0|[1-9][0-9]{0,3})(\.[0-9]{0,3})?|\.[0-9]{1,3})([eE][-+]?[0-9]{1,2})?"


@given(st.from_regex(NUMBERS, fullmatch=True))
def test_a_number_is_the_one_that_python_reads(text):
    content = f"low: {text}".encode()
    assert parse_settings(content, "a.yaml") == {"low": float(text)}
    as_ray_reads = parse_yaml(content, "a.yaml").value
    assert as_ray_reads == yaml.safe_load(content)
    assert as_number(as_ray_reads["low"]) == float(text)


def test_every_way_to_give_a_guard_takes_a_bare_fraction(tmp_path):
    (file := tmp_path / "guards.yaml").write_text("low: -.5\nhigh: +.5")
    ways = [
        file,
        "{low: -.5, high: 5e-1}",
        yaml.safe_load(file.read_text()),
        {"low": -0.5, "high": 0.5},
    ]
    assert len({policyserve.load("demo", guards=it).version for it in ways}) == 1


def test_a_training_config_and_an_alias_take_such_numbers_too(tmp_path):
    (file := tmp_path / "config.yaml").write_text("v_min: -.5\nv_max: 1e2")
    assert read_training_config(str(file)) == {"v_min": -0.5, "v_max": 100}
    assert check_aliases(yaml.safe_load("live: {a: 1e-2}")) == {"live": {"a": 0.01}}
    with pytest.raises(InputError, match="above 0"):
        check_aliases(yaml.safe_load("live: {a: 0e0}"))


@pytest.mark.parametrize("parse", [parse_settings, parse_yaml])
@pytest.mark.parametrize(("text", "read"), [("010", 8), ("-0100", -64), ("1:30", 90)])
def test_a_number_that_would_be_read_as_another_is_refused(parse, text, read):
    with pytest.raises(InputError, match=f"line 2.*{text} would be read as {read}"):
        parse(f"low: 007\nhigh: {text}".encode(), "a.yaml")


def test_a_manifest_may_have_kubernetes_octal_modes():
    assert parse_yaml(b"defaultMode: 0440", "a.yaml", many=True).value == [{"defaultMode": 0o440}]


def test_an_env_gets_no_text_where_a_config_seems_to_give_a_number():
    with pytest.raises(InputError, match=r"line 2.*1e-5 as text. Write 1\.0e-05"):
        parse_yaml(b"args:\n  scenarios: {calm: {wind: [1e-5]}}", "a.yaml")
    kept = parse_yaml(b"name: 3e-4\nenv_config: {tag: '1e-5', dt: .5}", "a.yaml").value
    assert kept == {"name": "3e-4", "env_config": {"tag": "1e-5", "dt": 0.5}}


def test_a_repeated_json_key_is_refused_at_any_depth():
    text = '{"high": {"a": 0, "\\u0061": 1}}'
    for name in ("guards.json", "guards.yaml"):
        with pytest.raises(InputError, match="the key 'a' is repeated"):
            parse_settings(text.encode(), name)
    with pytest.raises(argparse.ArgumentTypeError, match="the key 'a' is repeated"):
        json_object(text)
