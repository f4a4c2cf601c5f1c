"""An option for opening a source is declared once, and reaches every way of opening one."""

import inspect
import pickle
import sys

import pytest

import policyserve
from policyserve import InputError
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.source_options import OPTION_NAMES, SourceKeywords, SourceOptions
from policyserve.cli.main import build_parser, main
from policyserve.jobs.local import Keywords
from policyserve.serving.arguments import PolicyArgs


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a file of the owner's, and forgets it after the test."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(text, name="owners_code.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    yield write
    for name in [name for name in sys.modules if name.startswith("owners_")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["load", "inspect", "export", "verify"])
def test_a_function_shows_each_option(name):
    function = getattr(policyserve, name)
    assert inspect.signature(function).parameters.keys() >= OPTION_NAMES
    assert all(option in function.__doc__ for option in OPTION_NAMES)


def test_jobs_the_serve_config_and_the_commands_take_each_option():
    assert SourceKeywords.__optional_keys__ == OPTION_NAMES <= Keywords.__optional_keys__
    assert PolicyArgs.model_fields.keys() >= OPTION_NAMES
    for command in ("inspect", "verify", "evaluate", "export --out x", "rollout --out x"):
        assert vars(build_parser().parse_args([*command.split(), "demo"])).keys() >= OPTION_NAMES


def test_paths_become_absolute_and_defaults_are_not_stored(module, tmp_path, monkeypatch):
    file = module("")
    monkeypatch.chdir(tmp_path)
    options = PolicyArgs(source="demo", imports=[file.name, "json"]).source_options()
    assert options.given() == {"imports": (str(file), "json")}
    assert SourceOptions.of({"imports": "json", "metric": None}).given() == {"imports": ("json",)}


def test_a_misspelt_option_is_an_error():
    with pytest.raises(TypeError, match="'metrics'"):
        policyserve.load("demo", metrics=None)


def test_a_file_is_imported_under_the_name_that_it_has_in_its_package(module, capsys):
    module("", "owners_package/__init__.py")
    file = module("print('hello')", "owners_package/envs.py")
    assert main(["inspect", "demo", "--json", "--import", str(file)]) == 0
    assert "owners_package.envs" in sys.modules
    printed = capsys.readouterr()
    assert printed.out.startswith("{") and "hello" in printed.err


def test_a_worker_imports_the_modules_as_it_unpickles(module):
    parcel = pickle.dumps(import_modules([str(module(""))]))
    del sys.modules["owners_code"]
    pickle.loads(parcel)
    assert "owners_code" in sys.modules


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("import absent_library", "owners_code.py", "No module named 'absent_library'.*--python"),
        ("raise SystemExit(2)", "owners_code.py", "exits when it is imported.*__main__"),
        ("", "json.py", "has the name of another module"),
    ],
)
def test_a_module_that_cannot_be_imported_is_explained(module, text, name, message):
    with pytest.raises(InputError, match=message):
        policyserve.load("demo", imports=module(text, name))


@pytest.mark.parametrize("name", ["absent", "absent.py", "./absent.py", "json.absent"])
def test_a_module_that_is_not_there_is_explained(name):
    with pytest.raises(InputError, match="there is no module or file"):
        policyserve.load("demo", imports=[name])
