"""The generated C, and the examples in JavaScript and C++, each with its real tools."""

import os
import re
import select
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import policyserve
from documents import blocks
from exporting.linear_policies import drafted, linear_policy
from exporting.test_graph_forms import CASES
from policyserve import CheckpointError
from policyserve.exporting.c import drafting
from policyserve.exporting.onnx.drafting import draft_file
from policyserve.policy.distributions import Categorical
from policyserve.policy.transforms import Flatten, Normalize
from policyserve.storage import Location
from policyserve.verification.proofs import own_steps

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")


def run(*command, folder=None):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def shell(command, folder):
    return run("bash", "-euc", command, folder=folder)


def case(name):
    arguments = CASES[name]
    function = linear_policy(*arguments[:6], state=True)
    agent = function.agents[-1] if function.agents else None
    steps = own_steps({"m": function}).only(["m"], agent)
    return draft_file(function.guarded(*arguments[6:] or [{}]), steps, agent, 15)


def in_doubles():
    clock = Box(1.7e9, 1.7e9 + 2, (2,), np.float64)
    filter_ = Normalize(np.full(2, 1.7e9 + 1), np.ones(2), 3)
    return drafted(linear_policy(clock, Discrete(3), Categorical(), 3, [filter_]))


@pytest.fixture(scope="module")
def demo_c(tmp_path_factory):
    return Path(policyserve.export("demo", out=tmp_path_factory.mktemp("c") / "policy", format="c"))


def test_the_self_test_passes_with_no_warning_and_can_fail(demo_c, tmp_path):
    build = f"cc -std=c99 -O2 -Wall -Wextra -pedantic -Werror {demo_c}/*.c -lm"
    assert shell(f"{build} && ./a.out", tmp_path).stdout == "All 600 actions agree.\n"
    assert "without -ffast-math" in shell(f"{build} -ffast-math", tmp_path).stderr
    assert "another action" in shell(f"{build} -Dtanhf=cosf && ./a.out", tmp_path).stdout


def test_it_allocates_nothing_shows_one_name_and_needs_what_it_says(demo_c, tmp_path):
    assert not shell(f"cc -std=c99 -O2 -fstack-usage -c {demo_c}/policy.c", tmp_path).returncode
    names = [line.split()[-2:] for line in shell("nm -g policy.o", tmp_path).stdout.splitlines()]
    assert [name for kind, name in names if kind != "U"] == ["policy_step"]
    assert {name for kind, name in names if kind == "U"} <= {
        *("tanhf", "fmaxf", "fminf", "memcpy", "memset", "__stack_chk_fail")
    }
    header = " ".join((demo_c / "policy.h").read_text().replace(" * ", "").split())
    flash, stack = (
        int(number.replace(",", "")) * (1024 if unit == "KiB" else 1)
        for number, unit in re.findall(r"([\d,]+) (KiB|bytes)", header)
    )
    text, data, bss = map(int, shell("size policy.o", tmp_path).stdout.split()[6:9])
    used = sum(
        int(line.split("\t")[1]) for line in (tmp_path / "policy.su").read_text().splitlines()
    )
    assert (data, bss) == (0, 0)
    assert flash - 1024 < text < flash + 8192
    assert stack / 3 < used <= stack


def test_the_manuals_program_runs(demo_c, tmp_path):
    (tmp_path / "main.c").write_text(blocks("devices.md", "c")[0])
    done = shell(f"cc -std=c99 -I {demo_c} main.c {demo_c}/policy.c -lm && ./a.out", tmp_path)
    assert done.stdout == f"{policyserve.load('demo').act([0.0, 0.1, 0.02, -0.3]).action}\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, "doubles"])
def test_every_transform_compiles_and_passes_its_self_test(name):
    assert drafting.draft_c(in_doubles() if name == "doubles" else case(name)).notes == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm_images", "frames", "dqn_distributional", "script_module"])
def test_real_networks_pass_their_self_test(zoo, tmp_path, name):
    policyserve.export(zoo / name, out=tmp_path / "c", format="c")
    assert not shell("cc -std=c99 -O2 c/*.c -lm && ./a.out", tmp_path).returncode


def test_a_spaces_keys_stay_text():
    keys = ["a b", "a-b", "*/ #error\n/*", "é??/", "int"]
    space = Dict({key: Box(-1, 1, (1,)) for key in keys})
    files = drafting.draft_c(
        drafted(linear_policy(space, Discrete(2), Categorical(), 2, [Flatten(space)]))
    ).files
    fields = re.findall(rb"float (observation\w+)\[", files["policy.h"])
    assert len(set(fields)) == len(keys)
    assert all(text.isascii() for text in files.values())


def test_c_that_fails_its_self_test_is_not_written(monkeypatch, tmp_path):
    generate = drafting._generate
    monkeypatch.setattr(drafting, "_generate", lambda it: generate(it).replace("tanhf", "cosf"))
    with pytest.raises(CheckpointError, match="failed its self-test"):
        policyserve.export("demo", out=tmp_path / "c", format="c")
    assert not list(tmp_path.iterdir())


def test_a_stop_leaves_no_compiler_and_none_of_its_files(monkeypatch, tmp_path):
    alive = tmp_path / "alive"
    os.mkfifo(alive)
    reader = os.open(alive, os.O_RDONLY | os.O_NONBLOCK)
    (tmp_path / "cc").write_text(
        f"#!/bin/sh\nexec 3>{alive}\nmktemp >&3\nsleep 60 &\nsleep 0.2\nkill -INT $PPID\nwait\n"
    )
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(KeyboardInterrupt):
        drafting._run_self_test({})
    assert not Path(os.read(reader, 4096).decode().strip()).exists()
    assert select.select([reader], [], [], 20)[0], "a child still holds the pipe"
    os.close(reader)


def test_an_export_that_was_killed_in_a_write_may_be_repeated(demo_c, tmp_path, monkeypatch):
    with monkeypatch.context() as killed:  # a kill neither renames its draft nor removes it
        killed.setattr(os, "replace", lambda *_: None)
        Location.parse(tmp_path / "policy.c").write_bytes(b"half")
    assert list(tmp_path.iterdir())
    policyserve.export("demo", out=tmp_path, format="c")
    assert (tmp_path / "policy.c").read_bytes() == (demo_c / "policy.c").read_bytes()


@pytest.fixture(scope="module", params=["javascript", "cpp"])
def example(request, tmp_path_factory):
    """The command that replays a file's proof."""
    if request.param == "javascript":
        if not (EXAMPLES / "javascript/node_modules").is_dir():
            pytest.skip("needs `npm install` in examples/javascript")
        return "node", EXAMPLES / "javascript/replay.js"
    if not (prefix := os.environ.get("POLICYSERVE_TEST_ONNXRUNTIME")):
        pytest.skip("needs POLICYSERVE_TEST_ONNXRUNTIME")
    folder = shutil.copytree(EXAMPLES / "cpp", tmp_path_factory.mktemp("example") / "cpp")
    done = run("make", "--always-make", f"PREFIX={prefix}", folder=folder)
    assert not done.returncode, done.stderr
    return (folder / "replay",)


def replayed(example, file, folder):
    (folder / "policy.onnx").write_bytes(file.to_bytes())
    (folder / "policy.proof.json").write_text(file.proof.model_dump_json())
    return run(*example, folder / "policy.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["unflattened", "filter that wraps bytes", "views", "change from a start", "doubles"]
)
def test_an_example_replays_a_proof_and_notices_a_wrong_step(example, tmp_path, name):
    file = in_doubles() if name == "doubles" else case(name)
    done = replayed(example, file, tmp_path)
    assert done.stdout == f"All {file.result.actions} actions agree with policyserve.\n", (
        done.stderr
    )
    file.proof.episodes[-1].steps[-1][[*file.proof.actions][-1]][-1] += 1
    assert replayed(example, file, tmp_path).returncode == 1
