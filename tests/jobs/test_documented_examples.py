"""The examples of docs/evaluation.md and docs/datasets.md. Those that train are in test_on_ray."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import policyserve
from documents import DOCS, blocks
from jobs.thread_server import jobs_server, served_demo
from policyserve.cli.main import main
from policyserve.jobs.queue.schemas import JobRequest
from policyserve.jobs.report.results import Comparison, Result


@pytest.fixture
def shell(tmp_path, monkeypatch, example_checkpoint):
    shutil.copytree(example_checkpoint, tmp_path / "examples" / "cartpole")
    (tmp_path / "my_envs.py").write_text(blocks("evaluation.md", "python", "def windy")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(code):
        done = subprocess.run(["sh", "-ec", code], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    sys.modules.pop("my_envs", None)


def test_evaluation_commands(shell):
    first, gate_and_pair, windy = map(shell, blocks("evaluation.md", "sh", "policyserve evaluate"))
    assert "seeds 0 to 199" in first
    assert Path("scores/cartpole/report.html").exists()
    assert re.search("bundle vs checkpoint .* could be chance", gate_and_pair)
    assert windy.startswith("my_envs:windy")


def test_evaluation_in_python(shell):
    exec(*blocks("evaluation.md", "python", "policyserve.evaluate"), names := {})
    assert [result["policy"] for result in names["summary"]["results"]] == ["old", "new"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_jobs_over_http(shell, tmp_path):
    served = dict.fromkeys(["current", "candidate"], served_demo())
    with jobs_server(tmp_path / "jobs", {"windy": "my_envs:windy"}, served) as url:
        curl, python = (
            blocks("evaluation.md", language, ":8000")[0].replace("http://127.0.0.1:8000", url)
            for language in ("sh", "python")
        )
        submitted = json.loads(shell(curl))
        exec(python, names := {"policyserve": policyserve})
        assert names["jobs"].wait(submitted)["progress"]["episodes_done"] == 40
    assert "Evaluation on my_envs:windy" in names["page"]


def test_a_recording_opens_as_documented(shell):
    shell(*blocks("datasets.md", "sh", "data/cartpole"))
    exec(*blocks("datasets.md", "python", "duckdb"), names := {})
    assert names["steps"].eps_id.nunique() == 100
    assert len(names["flat"]) == len(names["steps"])


def test_a_minari_dataset_opens_as_documented(shell):
    pytest.importorskip("minari")
    assert "MinariDataset" in shell(*blocks("datasets.md", "sh", "minari"))


def test_every_option_and_field_is_documented(capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", "--help"])
    options = set(re.findall(r"--[a-z-]{3,}", capsys.readouterr().out))
    options -= {"--help", "--assume-default-connectors"}
    names = {*options, *Result.__annotations__, *Comparison.__annotations__}
    text = (DOCS / "evaluation.md").read_text()
    assert {name for name in (*names, *JobRequest.model_fields) if f"`{name}" not in text} == set()
