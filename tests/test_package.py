import re
import subprocess
import sys
from pathlib import Path

import pytest

import policyserve

ROOT = Path(__file__).parents[1]
HEAVY = "print([name for name in ('ray', 'torch') if name in sys.modules])"


@pytest.mark.parametrize(
    "code",
    [
        "import policyserve; policyserve.Client",
        "from policyserve.cli.main import build_parser; build_parser().format_help()",
        "import policyserve; policyserve.inspect('examples/cartpole')",
        "import policyserve; policyserve.load('demo').act([0, 0, 0, 0])",
    ],
)
def test_neither_ray_nor_torch_is_imported(run_python, code):
    done = run_python("-c", f"import sys; {code}; {HEAVY}", cwd=ROOT)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.parametrize(
    ("library", "importers"),
    [("serve", {"serving"}), ("rllib", {"checkpoints", "verification"})],
)
def test_each_of_rays_libraries_has_its_own_layer(library, importers):
    """import-linter sees `ray` as one package."""
    statement = re.compile(rf"^\s*(from|import) ray(\.| import ){library}\b", re.MULTILINE)
    package = ROOT / "app" / "policyserve"
    found = [path for path in package.rglob("*.py") if statement.search(path.read_text())]
    assert found and {path.relative_to(package).parts[0] for path in found} <= importers


def test_every_public_name_exists():
    assert all(
        getattr(policyserve, name).__module__.startswith("policyserve.")
        for name in policyserve.__all__
    )


def test_error_codes_are_unique_and_stable():
    errors = [getattr(policyserve, name) for name in policyserve.__all__ if name.endswith("Error")]
    assert sorted(error.code for error in errors) == [
        "action_failed",
        "bad_checkpoint",
        "bad_env",
        "check_failed",
        "internal_error",
        "invalid_input",
        "job_failed",
        "not_found",
        "server_error",
        "state_version_mismatch",
        "storage_error",
        "too_large",
        "unauthorized",
        "unavailable",
        "unknown_policy",
        "unsupported",
    ]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_no_saved_policy_holds_a_path_of_the_machine_that_made_it():
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    saved = [
        name for name in listed if name.endswith((".pkl", ".pt", ".onnx", ".msgpck", ".parquet"))
    ]
    assert saved
    private = re.compile(rb"/(home|root|Users|work|tmp)/\w")
    assert [name for name in saved if private.search((ROOT / name).read_bytes())] == []


def test_a_checkpoint_without_torch_points_to_a_bundle(run_python):
    code = "import sys; sys.modules['torch'] = None; import policyserve as p; p.load(sys.argv[1])"
    done = run_python("-c", code, ROOT / "examples" / "cartpole")
    assert re.search(r"CheckpointError: .* needs torch.*export a bundle", done.stderr)


def test_a_reader_that_stops_early_gets_no_traceback():
    command = [sys.executable, "-m", "policyserve", "inspect", "demo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


def test_onnx_runtime_keeps_no_identifier(run_python, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = run_python("-c", "import policyserve; policyserve.load('demo').act([0, 0, 0, 0])")
    assert (done.returncode, list(tmp_path.iterdir())) == (0, [])


def test_an_export_refuses_a_slip_before_its_long_work(tmp_path, example_checkpoint):
    (tmp_path / "file").touch()
    with pytest.raises(policyserve.InputError, match="in the way"):
        policyserve.export("absent", out=tmp_path / "file")
    with pytest.raises(policyserve.InputError, match=r"there is no file modles\.py"):
        options = {"python": sys.executable, "imports": "modles.py"}
        policyserve.export(example_checkpoint, out=tmp_path / "out", **options)
