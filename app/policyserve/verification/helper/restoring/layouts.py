"""Recognise a checkpoint's layout. A reference that used our readers would share their mistakes."""

from __future__ import annotations

import re
from pathlib import Path

from ..envs.recorder import DEFAULT_MODULE
from ..failures import Refusal
from ..owners_code import Pickles
from .env_runner import PIPELINES, EnvRunnerRun
from .policy_files import read_folders, read_single_file
from .rollout_worker import RolloutWorkerRun
from .run import Run


def open_run(root: Path, training_config: str | None, pickles: Pickles) -> Run:
    if (root / "policies").is_dir():
        folders = {folder.name: folder for folder in sorted((root / "policies").iterdir())}
        return RolloutWorkerRun(read_folders(root, folders, pickles))
    if any(root.glob("policy_state.*")):
        return RolloutWorkerRun(read_folders(root, {DEFAULT_MODULE: root}, pickles))
    runners = (root / "env_runner", root, root / "eval_env_runner")
    connectors = next((folder for folder in runners if (folder / PIPELINES[0]).is_dir()), None)
    for path, early in (("learner_group/learner/rl_module", False), ("learner/module_state", True)):
        if (root / path).is_dir():
            return EnvRunnerRun(root, root / path, connectors, pickles, early=early)
    for file in sorted(root.iterdir()):
        if re.fullmatch(r"checkpoint-\d+", file.name):
            return RolloutWorkerRun(read_single_file(file, training_config, pickles))
    raise Refusal("it is not a whole checkpoint, and RLlib needs the config of one to play it")
