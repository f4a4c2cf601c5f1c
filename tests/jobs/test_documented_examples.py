"""The examples of the pages on jobs. Those that train are in test_on_ray."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import policyserve
from documents import DOCS, blocks
from jobs.thread_server import jobs_server, served_demo
from policyserve.checkpoints.source_options import OPTION_NAMES
from policyserve.cli.main import main
from policyserve.jobs.queue.schemas import JobRequest
from policyserve.jobs.report.results import Comparison, CrossPlay, Result, Verdict


@pytest.fixture
def shell(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(blocks("evaluation.md", "python", "class Windy")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(code):
        done = subprocess.run(["sh", "-ec", code], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    sys.modules.pop("mine", None)


def run_here(command, code):
    """In this process, which has imported everything already."""
    return command(*shlex.split(code.replace("\\\n", ""))[1:])


def test_evaluation_commands(shell, command):
    examples = blocks("evaluation.md", "sh", "policyserve evaluate")
    codes, (first, baselines, windy, gate, limited), _ = zip(
        *(run_here(command, code) for code in examples), strict=True
    )
    assert set(codes) == {0}
    assert "seeds 0 to 199" in first
    assert Path("scores/cartpole/report.html").exists()
    assert re.search("rule vs dice .* better", baselines)
    assert "offset:max" in windy
    assert "Pass: new" in gate
    assert "Pass: demo keeps" in limited


def test_evaluation_in_python():
    exec(*blocks("evaluation.md", "python", "policyserve.evaluate"), names := {})
    assert names["ship"]


def test_the_tutorial_reaches_its_verdicts(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DOCS.parent / "examples" / "inventory", tmp_path / "shop"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert blocks("shipping.md", "python")[0] in Path("inventory.py").read_text()
    runs = [run_here(command, code) for code in blocks("shipping.md", "sh")]
    del sys.modules["inventory"]
    assert [code for code, _, _ in runs] == [0, 0, 1, 1, 0]
    for (_, out, _), shown in zip(runs, blocks("shipping.md", "text"), strict=True):
        assert out.splitlines()[-1].startswith(shown.strip())
    assert "About 270 episodes" in runs[2][1]
    assert "has 24 of 24 shards" in runs[2][2]
    assert re.findall(r"rush +0\.(\d\d)", runs[1][1]) == ["37", "77"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_jobs_over_http(shell, tmp_path):
    served = dict.fromkeys(["current", "candidate"], served_demo())
    offered = {"baselines": {"rule": "mine:lean"}, "scenarios": {"gusty": {"bias": 0.2}}}
    with jobs_server(tmp_path / "jobs", {"windy": "mine:Windy"}, served, **offered) as url:
        curl, python = (
            blocks("jobs.md", language, ":8000")[0].replace("http://127.0.0.1:8000", url)
            for language in ("sh", "python")
        )
        submitted = json.loads(shell(curl))
        exec(python, names := {"policyserve": policyserve})
        assert names["jobs"].wait(submitted)["progress"]["episodes_done"] == 40
    assert "Evaluation on mine:Windy" in names["page"]


def test_the_operators_flags_become_the_jobs_args(command):
    code = blocks("jobs.md", "text", "serve")[0].replace("=A", "=demo").replace("=B", "=demo")
    config = yaml.safe_load(run_here(command, f"{code} --print-config")[1])
    args = config["applications"][-1]["args"]
    assert (args["baselines"], args["scenarios"]) == (
        {"rule": "mine:lean"},
        {"gusty": {"bias": 0.2}},
    )


def test_a_recording_opens_as_documented(shell):
    shell(*blocks("datasets.md", "sh", "data/cartpole"))
    exec(*blocks("datasets.md", "python", "duckdb"), names := {})
    assert names["steps"].eps_id.nunique() == 100
    assert len(names["flat"]) == len(names["steps"])


@pytest.mark.slow
def test_a_minari_dataset_opens_as_documented(shell):
    pytest.importorskip("minari")
    assert "MinariDataset" in shell(*blocks("datasets.md", "sh", "minari"))


def test_every_option_and_field_is_documented(capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", "--help"])
    options = set(re.findall(r"--[a-z-]{3,}", capsys.readouterr().out))
    fields = [
        name for it in (Result, Comparison, Verdict, CrossPlay) for name in it.__annotations__
    ]
    text = "".join((DOCS / f"{page}.md").read_text() for page in ("evaluation", "jobs", "formats"))
    of_sources = {f"--{name.replace('_', '-')}" for name in OPTION_NAMES}
    assert {option for option in options - of_sources if option not in text} == set()
    assert {name for name in (*fields, *JobRequest.model_fields) if f"`{name}" not in text} == set()
