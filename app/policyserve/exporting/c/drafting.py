"""Make the C files, and run their self-test before anything is written."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import onnx

from policyserve.errors import CheckpointError, UnsupportedError, summarize
from policyserve.exporting.c.static_graph import memory_of, static_graph
from policyserve.exporting.onnx.drafting import FileDraft
from policyserve.exporting.onnx.whole_policy import NO_ACTION
from policyserve.verification.file_proofs import NEXT_STATE, STATE, FileProof, TensorForm

PROOF_BYTES = 64 << 10
"""Of observations. The self-test has to fit on the chip too."""

_FILES = ("policy.c", "selftest.c", "policy.h")
_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_FRAME_BYTES = 512  # for return addresses, registers and libm


@dataclass(frozen=True)
class CDraft:
    files: dict[str, bytes]
    needs: str
    """A sentence on flash and RAM."""
    notes: list[str]


@dataclass(frozen=True)
class _Field:
    tensor: str
    name: str
    type: str
    shape: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.type in ("float", "double")


def draft_c(file: FileDraft) -> CDraft:
    proof, graph = file.proof, file.model.graph
    fed = proof.feeds(proof.episodes[0].steps[0])
    if proof.state_size:
        fed[STATE] = np.zeros((1, proof.state_size), np.float32)
    static = static_graph(file.model, fed)
    flash, stack = memory_of(static)
    needs = (
        f"It needs {_size(flash)} of flash besides its code, and up to "
        f"{_size(stack + _FRAME_BYTES)} of RAM on the stack."
    ) + (f" An episode's state takes {_size(4 * proof.state_size)}." if proof.state_size else "")
    inputs, actions = _fields(proof.inputs), _fields(proof.actions)
    by_tensor = {field.tensor: f"input->{field.name}" for field in inputs}
    by_tensor |= {field.tensor: f"output->{field.name}" for field in actions}
    by_tensor |= {STATE: "state->numbers", NEXT_STATE: "next.numbers"}
    values = {
        "proof": proof,
        "facts": {each.key: each.value for each in file.model.metadata_props},
        "needs": needs,
        "inputs": inputs,
        "actions": actions,
        "arguments": [by_tensor[each.name] for each in (*graph.input, *graph.output)],
        "no_action": NO_ACTION,
        "graph": _generate(static),
        "steps": _steps(proof),
    }
    files = {name: _templates().get_template(f"{name}.jinja").render(values) for name in _FILES}
    tested = _run_self_test(files)
    notes = [] if tested else ["There is no `cc` here, so the self-test has not been run."]
    return CDraft({name: text.encode() for name, text in files.items()}, needs, notes)


def _generate(static: onnx.ModelProto) -> str:
    from emx_onnx_cgen.compiler import Compiler, CompilerOptions

    # With these two limits off, nothing comes from the heap or from a file.
    options = CompilerOptions(
        model_name="graph", large_temp_threshold_bytes=0, large_weight_threshold=0
    )
    try:
        source: str = Compiler(options).compile(static)
    except Exception as error:
        cause = summarize(error).partition(" (while lowering")[0]  # the rest lists its tensors
        raise UnsupportedError(
            f"emx-onnx-cgen cannot write this policy as C ({cause}). Use --format onnx."
        ) from error
    # Only `policy_step` is visible outside, so that two policies can be in one program.
    source = re.sub(r"^extern const .*;\n|^_Bool graph_load\(.*\n(.+\n)+", "", source, flags=re.M)
    return re.sub(r"^(?=const EMX_UNUSED |void graph\()", "static ", source, flags=re.M)


def _fields(forms: dict[str, TensorForm]) -> list[_Field]:
    fields: list[_Field] = []
    for tensor, form in forms.items():
        name = re.sub(r"\W", "_", tensor, flags=re.ASCII)
        while any(name == field.name for field in fields):
            name += "_"
        fields.append(_Field(tensor, name, _C_TYPES.get(form.type, f"{form.type}_t"), form.shape))
    return fields


def _steps(proof: FileProof) -> list[tuple[bool, dict[str, Any]]]:
    """Each with whether it starts an episode."""
    return [(not i, step) for episode in proof.episodes for i, step in enumerate(episode.steps)]


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"comment": _comment, "literals": _literals}
    return templates


def _comment(text: str) -> str:
    """Users' text on one line, where it can neither end a comment nor make a trigraph."""
    return re.sub(r"[*?\\]|[^ -~]", lambda found: f"<{ord(found[0]):x}>", text)


def _literals(numbers: list[Any], field: _Field) -> str:
    suffix = {"float": "f", "uint64_t": "u"}.get(field.type, "")
    texts = [json.dumps(float(it) if field.is_float else it) + suffix for it in numbers]
    return (
        "{" + ",\n      ".join(", ".join(texts[i : i + 8]) for i in range(0, len(texts), 8)) + "}"
    )


def _size(count: int) -> str:
    return f"{count:,} bytes" if count < 10_000 else f"{math.ceil(count / 1024):,} KiB"


def _run_self_test(files: dict[str, str]) -> bool:
    if (compiler := shutil.which("cc")) is None:
        return False
    with tempfile.TemporaryDirectory(prefix="policyserve-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        for command in (
            [compiler, "-std=c99", "-O2", "policy.c", "selftest.c", "-lm", "-o", "selftest"],
            [Path(folder, "selftest")],
        ):
            code, output = _run(command, folder)
            if code:
                said = output.strip()[:400] or "it may need a larger stack"
                raise CheckpointError(
                    f"The C failed its self-test ({said}). Nothing was written. Use --format onnx."
                )
    return True


def _run(command: list[Any], folder: str) -> tuple[int, str]:
    """A stop also ends the compiler's children, whose files go with `folder`."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"TMPDIR": folder},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate()
        except BaseException:
            with suppress(ProcessLookupError):
                if hasattr(os, "killpg"):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
            raise
    return process.returncode, output
