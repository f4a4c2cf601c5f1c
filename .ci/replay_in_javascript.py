"""Export each CASE as ONNX files, and have the JavaScript example give its recorded actions.

A CASE is a folder with `checkpoint/` and `expected.json`. One that cannot be a bundle is named.
"""

import json
import logging
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import policyserve
from policyserve import nests, spaces

EXAMPLE = Path(__file__).parents[1] / "examples/javascript/replay.js"


def flat(structure, value, name):
    if isinstance(structure, dict | tuple):
        keys = structure if isinstance(structure, dict) else range(len(structure))
        return {k: v for i in keys for k, v in flat(structure[i], value[i], f"{name}.{i}").items()}
    return {name: np.ravel(value).tolist()}


def replay(case, folder):
    recorded, options = json.loads((case / "expected.json").read_text()), {}
    if recorded.get("ray_version", "").startswith("1."):  # it stored no spaces
        options = {"env": recorded["env"], "env_config": recorded["env_config"]}
    if (case / "user_code.py").exists():
        options["imports"] = "user_code"
    bundle = policyserve.export(case / "checkpoint", out=folder / "bundle", **options)
    held = json.loads(Path(bundle, "manifest.json").read_text())["modules"]
    episodes = defaultdict(lambda: defaultdict(list))
    for number, episode in enumerate(recorded.get("episodes", ())):
        for step in episode.get("steps", ()):
            module = step.get("policy_id") or step.get("module") or "default_policy"
            episodes[module, step.get("agent_id", step.get("agent"))][number].append(step)
    if not episodes:  # images were not recorded, so the steps are those of the file's own proof
        file = policyserve.export(bundle, out=folder / "policy.onnx", format="onnx")
        subprocess.run(["node", EXAMPLE, file], check=True, stdout=subprocess.DEVNULL)
        return policyserve.verify(file).actions
    for module in sorted({module for module, _ in episodes} - held.keys()):
        print(f"      {module} is not in the bundle, since no graph holds it.")
    count = 0
    for index, ((module, agent), played) in enumerate(episodes.items()):
        if module not in held:
            continue
        file = folder / f"{index}.onnx"
        policyserve.export(bundle, out=file, format="onnx", module_id=module, agent_id=agent)
        observed, acted = (
            spaces.structure(spaces.from_json(held[module][f"{side}_space"]))
            for side in ("observation", "action")
        )
        proof = json.loads(file.with_suffix(".proof.json").read_text())
        assert proof["actions"].keys() == nests.named_leaves(acted, "action").keys()
        proof["episodes"] = [
            {
                "seed": number,
                "steps": [
                    flat(observed, step["obs"], "observation")
                    | flat(acted, step["action"], "action")
                    | {"prev_reward": [step["prev_reward"]]}
                    for step in steps
                ],
            }
            for number, steps in played.items()
        ]
        file.with_suffix(".proof.json").write_text(json.dumps(proof))
        subprocess.run(["node", EXAMPLE, file], check=True, stdout=subprocess.DEVNULL)
        count += sum(map(len, played.values()))
    assert count
    return count


def main():
    logging.getLogger("policyserve").setLevel(logging.ERROR)
    for case in (Path(name).resolve() for name in sys.argv[1:]):
        if not (case / "expected.json").exists():
            continue
        sys.modules.pop("user_code", None)
        sys.path[:0] = str(case), str(case.parent)
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"ok    {case.name}: {replay(case, Path(folder))} actions", flush=True)
            except policyserve.UnsupportedError as error:
                if Path(folder, "bundle").exists():
                    raise
                print(f"none  {case.name}: {error.reason}", flush=True)
        del sys.path[:2]


if __name__ == "__main__":
    main()
