"""Time one step of `export --format c` beside ONNX Runtime's C++ API, on CartPole networks."""

import argparse
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from harness.report import table
from untrained import untrained_policy

import policyserve

TIMER = Path(__file__).parent / "peers" / "c_step.cpp"
_NAMES = ("C", "ONNX Runtime, the whole file", "ONNX Runtime, the network alone")


def measure(width: int, prefix: Path, flags: list[str], folder: Path) -> list[list[float]]:
    """For each round, the microseconds of each of _NAMES."""
    source = untrained_policy(folder / "module", 0, fcnet_hiddens=[width, width]).source
    bundle = policyserve.export(source, out=folder / "bundle", assume_default_connectors=True)
    policyserve.export(bundle, out=folder / "policy.onnx", format="onnx")
    policyserve.export(bundle, out=folder / "c", format="c")
    headers, libraries = prefix / "include/onnxruntime/core/session", prefix / "lib"
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"]
    for command in (
        ["cc", "-std=c99", *flags, "-c", "c/policy.c"],
        ["c++", "-std=c++17", "-O2", "-Ic", f"-I{headers}", TIMER, "policy.o", *linking],
    ):
        subprocess.run(command, cwd=folder, check=True)
    timing = ["./a.out", "policy.onnx", "bundle/default_policy.act.onnx"]
    lines = subprocess.check_output(timing, cwd=folder, text=True).splitlines()
    return [[float(word) for word in line.split()] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where conda-forge's onnxruntime-cpp is")
    parser.add_argument("--flags", default="-O2", help="for the C (default: -O2)")
    args, rows = parser.parse_args(), []
    for width in (64, 256):
        with tempfile.TemporaryDirectory() as folder:
            rounds = measure(width, args.prefix.resolve(), args.flags.split(), Path(folder))
        for index, name in enumerate(_NAMES):
            time, ratio = (
                median(r[index] / (r[0] if own else 1) for r in rounds) for own in (0, 1)
            )
            rows.append((f"{width}x{width}", name, f"{time:.1f}", f"{ratio:.2f}"))
    print(table(("Network", "Run by", "Microseconds a step", "Times the C's time"), rows))


if __name__ == "__main__":
    main()
