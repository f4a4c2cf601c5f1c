"""The commands and code of the README and the pages on acting, run as a reader would."""

import shlex
from pathlib import Path

import pytest

from documents import blocks

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.parametrize(
    "page", ["README.md", pytest.param("docs/policies.md", marks=pytest.mark.cluster)]
)
@pytest.mark.slow
def test_python_examples(run_python, clone, page):
    examples = blocks(ROOT / page, "python")
    assert examples
    done = run_python("-c", "\n".join(examples), cwd=clone)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/bundles.md"])
@pytest.mark.slow
def test_commands(run_python, clone, page):
    script = "".join(blocks(ROOT / page, "sh"))
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    # A command with --python names the reader's own environment, as in verification/owners.
    commands = [words for words in lines if words[0] == "policyserve" and "--python" not in words]
    assert commands
    for words in commands:
        finite = ["--print-config"] if words[1] == "serve" else []
        done = run_python("-m", *words, *finite, cwd=clone)
        assert done.returncode == 0 and done.stdout, (words, done.stderr)
