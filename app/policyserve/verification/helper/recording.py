"""Answer one request: find the run in a folder, let RLlib play it, and report in plain data."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .bytecode import checking_code
from .env_runner import EARLY_MODULES, MODULES, EnvRunnerRun
from .failures import EnvFailure, Refusal, explain
from .owners_code import Pickles, blank_env, gym_module, make_env
from .policy_files import read_folders, read_single_file
from .rollout_worker import RolloutWorkerRun
from .runs import Run
from .stage import Scene, Stage


@dataclass
class Request:
    folder: str
    """A checkpoint's root, or the folder of a policy that was saved alone."""
    seeds: list[int]
    max_steps: int
    module_id: str | None = None
    every_module: bool = False
    """Give drawn observations to each module that the env leaves idle."""
    env: str | None = None
    env_config: dict[str, Any] | None = None
    needs_env: bool = False
    """Fail if the env does, rather than draw observations."""
    training_config: str | None = None
    hand_over: bool = False


@checking_code()
def record(request: Request, env_by_name: Callable[[str, Any], Any] | None = None) -> Any:
    """Raises a Refusal, whatever went wrong."""
    pickles = Pickles()
    try:
        return _record(request, _open_run(request, pickles), env_by_name)
    except Exception as error:
        why = explain(error).rstrip(".")
        if pickles.missing and not isinstance(error, EnvFailure):
            why += f". It names {', '.join(sorted(set(pickles.missing))[:3])}, not found here"
        raise (type(error) if isinstance(error, Refusal) else Refusal)(why) from error


def _open_run(request: Request, pickles: Pickles) -> Run:
    root = Path(request.folder)
    if (root / "policies").is_dir() or any(root.glob("policy_state.*")):
        return RolloutWorkerRun(read_folders(root, pickles))
    if (root / MODULES).is_dir() or (root / EARLY_MODULES).is_dir():
        return EnvRunnerRun(root, pickles)
    for file in sorted(root.iterdir()):
        if re.fullmatch(r"checkpoint-\d+", file.name):
            return RolloutWorkerRun(read_single_file(file, request.training_config, pickles))
    raise Refusal("it is not a whole checkpoint, and RLlib needs the config of one to play it")


def _record(request: Request, run: Run, env_by_name: Any) -> dict[str, Any]:
    import ray

    env_name = run.env if request.env is None else request.env
    env_config = run.env_config if request.env_config is None else request.env_config
    agents: list[Any] = []
    try:
        env = make_env(env_name, env_config, env_by_name)
        run.meet(env)
        agents = list(getattr(env, "possible_agents", None) or getattr(env, "_agent_ids", ()))
        try:
            report = _play(request, run, env, blank=False)
        finally:
            with suppress(Exception):
                env.close()
    except EnvFailure as failure:
        if request.needs_env:
            raise
        run.meet(None)
        try:
            env = blank_env(run.saved_spaces(), run.multi_agent)
        except Refusal as refusal:
            raise EnvFailure(f"{failure}, and {refusal}") from failure
        report = {**_play(request, run, env, blank=True), "no_env": str(failure)}
    report.update(ray_version=ray.__version__, algorithm=run.algorithm, module_ids=run.module_ids)
    if request.hand_over:
        steps = [{**s, "drawn": e["drawn"]} for e in report["episodes"] for s in e["steps"]]
        real = [step["agent"] for step in steps if not step["drawn"]]
        acted = sorted({step["module_id"] for step in steps})
        report.update(
            format=run.format,
            multi_agent=run.multi_agent,
            env=_plain_env(env_name, env_config),
            agents=_fixed_agents(run, {*agents, *real, *run.agents_of(None)}),
            modules={name: _hand_over(run, name, steps) for name in acted},
        )
    return report


def _play(request: Request, run: Run, env: Any, *, blank: bool) -> dict[str, Any]:
    stage = Stage(
        multi_agent=run.multi_agent,
        old_gym=gym_module().__name__ == "gym",
        sums_rewards=run.sums_rewards,
        max_steps=request.max_steps,
    )
    wanted = run.module_ids if request.module_id is None else [request.module_id]
    idle = {}

    def scenes() -> Iterator[Scene]:
        everyone = run.agents_of(None) if blank else None
        if everyone or not blank:
            yield from (Scene(seed, everyone) for seed in request.seeds)
        acted = {step["module_id"] for episode in stage.episodes for step in episode["steps"]}
        if request.every_module or not acted.intersection(wanted):
            for name in sorted(set(wanted).intersection(run.module_ids) - acted):
                agents = run.agents_of(name)
                idle[name] = "no agent has its spaces"
                yield from (Scene(seed, agents, name) for seed in request.seeds if agents)

    run.restore(env, stage, blank=blank)
    stage.begin(scenes())
    while stage.scene is not None:
        scene = stage.scene
        try:
            run.sample()
            if stage.scene is scene:
                raise Refusal("its sampler returned without finishing an episode")
        except Exception as error:
            failed = stage.scene
            if stage.env_failure is not None:
                raise stage.env_failure from error
            if failed is not None and failed.module_id is None:
                raise
            if failed is not None and failed.module_id is not None:  # a critic cannot act
                idle[failed.module_id] = explain(error)
                stage.skip()
    for episode in stage.episodes:
        episode["steps"] = [step for step in episode["steps"] if step["module_id"] in wanted]
    acted = {step["module_id"] for episode in stage.episodes for step in episode["steps"]}
    return {"episodes": stage.episodes, "idle": {m: idle[m] for m in idle if m not in acted}}


def _hand_over(run: Run, module_id: str, steps: list[dict[str, Any]]) -> dict[str, Any]:
    """A failure is only reported: policyserve may be able to read this module itself."""
    try:
        return run.hand_over(module_id, [step for step in steps if step["module_id"] == module_id])
    except Exception as error:
        traceback.print_exc()
        return {"refusal": explain(error)}


def _plain_env(env: Any, config: Any) -> dict[str, Any] | None:
    if isinstance(env, type) and env.__module__ != "__main__":
        env = f"{env.__module__}:{env.__qualname__}"
    config = dict(config or {})
    with suppress(TypeError, ValueError):
        if isinstance(env, str) and json.loads(json.dumps(config)) == config:
            return {"name": env, "config": config}
    return None


def _fixed_agents(run: Run, agents: set[Any]) -> dict[str, str] | None:
    found = {str(agent): run.modules_of(agent) for agent in sorted(agents, key=str)}
    if not (run.multi_agent and found) or any(len(modules) != 1 for modules in found.values()):
        return None
    return {agent: modules.pop() for agent, modules in found.items()}
