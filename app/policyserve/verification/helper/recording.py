"""Answer one request: find the run in a folder, let RLlib play it, and report in plain data."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .bytecode import checking_code
from .envs.callbacks import Callbacks
from .envs.insides import merged_config
from .envs.making import make_env, spaces_only_env
from .envs.recorder import EnvRecorder, EpisodePlan
from .failures import EnvFailure, Refusal, explain
from .owners_code import Pickles
from .restoring.env_runner import EnvRunnerRun
from .restoring.layouts import open_run
from .restoring.rollout_worker import RolloutWorkerRun
from .restoring.run import Run
from .tracing.model_v2 import trace_policy
from .tracing.rl_module import trace_module

_MOST_SUB_ENVS = 4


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
    env_overrides: dict[str, Any] = field(default_factory=dict)
    without_env: str | None = None
    """Why the env is to be left alone, and observations drawn."""
    needs_env: bool = False
    """Fail if the env does, rather than draw observations."""
    training_config: str | None = None
    trace: bool = False
    """Also report the network of each module that acted, as a graph."""
    whole_episodes: bool = False
    """Play in training's sub-envs, and report each transition and RLlib's own returns."""
    most_actions: float = float("inf")
    callbacks: bool = False
    assigned: dict[str, str] = field(default_factory=dict)
    """Modules by agent, in place of the checkpoint's mapping."""
    sole_module: str | None = None
    """Plays every agent that is not assigned."""


@dataclass
class EnvAccess:
    """For a caller in the same process."""

    by_name: Callable[[str, Any], Any] | None = None
    call: Callable[[Callable[[], Any]], Any] = lambda work: work()
    """Every call into an env goes through it."""


@checking_code()
def record(request: Request, access: EnvAccess | None = None) -> Any:
    """Raises a Refusal, whatever went wrong."""
    pickles = Pickles()
    try:
        run = open_run(Path(request.folder), request.training_config, pickles)
        return _record(request, run, access or EnvAccess())
    except Exception as error:
        why = explain(error).rstrip(".")
        if pickles.missing and not isinstance(error, EnvFailure):
            why += f". It names {', '.join(sorted(set(pickles.missing))[:3])}, not found here"
        raise (type(error) if isinstance(error, Refusal) else Refusal)(why) from error


def _record(request: Request, run: Run, access: EnvAccess) -> dict[str, Any]:
    import ray

    env_name = run.env if request.env is None else request.env
    env_config = run.env_config if request.env_config is None else request.env_config
    if request.env_overrides:
        env_config = merged_config(env_config or {}, request.env_overrides)
    agents: list[Any] = []
    run.env_was_named = request.env is not None
    if request.callbacks:
        run.callbacks = Callbacks(run.settings)
    try:
        if request.without_env:
            raise EnvFailure(request.without_env)
        report: dict[str, Any] = {"episodes": []}
        shares = _seeds_by_sub_env(request, run)
        for number, (sub_env, seeds) in enumerate(shares):
            left = request.most_actions - sum(len(e["steps"]) for e in report["episodes"])
            if left <= 0 or report.get("full"):
                break
            env = access.call(partial(make_env, env_name, env_config, access.by_name, sub_env))
            run.learn_from(env)
            agents = list(getattr(env, "possible_agents", None) or getattr(env, "_agent_ids", ()))
            try:
                share = replace(request, seeds=seeds, most_actions=left)
                played = _play(share, run, env, access, enough=left / (len(shares) - number))
            finally:
                with suppress(Exception):
                    access.call(env.close)
            episodes = sorted(report["episodes"] + played["episodes"], key=_in_order_of_play)
            report = {**played, "episodes": episodes}
    except EnvFailure as failure:
        if request.needs_env:
            raise
        run.learn_from(None)
        try:
            env = spaces_only_env(run.saved_spaces(), run.multi_agent)
        except Refusal as refusal:
            raise EnvFailure(f"{failure}, and {refusal}") from failure
        report = {**_play(request, run, env, access, spaces_only=True), "no_env": str(failure)}
    if run.callbacks is not None:
        report["callbacks"] = run.callbacks.report()
    report.update(ray_version=ray.__version__, algorithm=run.algorithm, module_ids=run.module_ids)
    if request.trace:
        steps = [{**s, "drawn": e["drawn"]} for e in report["episodes"] for s in e["steps"]]
        real = [step["agent"] for step in steps if not step["drawn"]]
        acted = sorted({step["module_id"] for step in steps})
        report.update(
            format=run.format,
            multi_agent=run.multi_agent,
            sampling=_plain_sampling(run.settings),
            env=_plain_env(env_name, env_config),
            agents=_fixed_agents(run, {*agents, *real, *run.agents_of(None)}),
            modules={name: _trace(run, name, steps) for name in acted},
        )
    return report


def _seeds_by_sub_env(request: Request, run: Run) -> list[tuple[dict[str, int], list[int]]]:
    """Each sub-env that plays, with its seeds. They take turns."""
    sub_envs = run.sub_envs() if request.whole_episodes else [{}]
    seeds: dict[int, list[int]] = {}
    for seed in request.seeds:
        seeds.setdefault(seed % len(sub_envs), []).append(seed)
    shares = [(sub_envs[number], own) for number, own in seeds.items()]
    return shares[:_MOST_SUB_ENVS] if request.most_actions < float("inf") else shares


def _in_order_of_play(episode: dict[str, Any]) -> int:
    return sys.maxsize if episode["drawn"] else int(episode["seed"])


def _play(
    request: Request,
    run: Run,
    env: Any,
    access: EnvAccess,
    *,
    spaces_only: bool = False,
    enough: float = float("inf"),
) -> dict[str, Any]:
    """No episode begins once there are `enough` actions."""
    recorder = EnvRecorder(
        multi_agent=run.multi_agent,
        sums_rewards=run.sums_rewards,
        max_steps=request.max_steps,
        most_actions=request.most_actions,
        module_for=lambda agent: request.assigned.get(str(agent), request.sole_module),
        call_env=access.call,
    )
    wanted = run.module_ids if request.module_id is None else [request.module_id]
    idle = {}

    def plans() -> Iterator[EpisodePlan]:
        everyone = run.agents_of(None) if spaces_only else None
        if everyone or not spaces_only:
            for seed in request.seeds:
                if recorder.actions < enough and not recorder.is_full:
                    yield EpisodePlan(seed, everyone)
        acted = recorder.acted
        if request.every_module or not acted.intersection(wanted):
            for name in sorted(set(wanted).intersection(run.module_ids) - acted):
                agents = run.agents_of(name)
                idle[name] = "no agent has its spaces"
                yield from (EpisodePlan(seed, agents, name) for seed in request.seeds if agents)

    if run.callbacks is not None:
        run.callbacks.env = env
    run.restore(env, recorder, spaces_only=spaces_only)
    recorder.begin(plans())
    while recorder.plan is not None:
        plan, before = recorder.plan, len(recorder.episodes)
        try:
            run.sample()
            if recorder.plan is plan:  # all its agents are done, though the env did not say so
                recorder.finish()
            if recorder.plan is plan:
                raise Refusal("its sampler returned without finishing an episode")
            returns = run.returns() if request.whole_episodes else []
            if len(returns) == len(recorder.episodes) - before == 1:
                recorder.episodes[-1]["reported_return"] = float(returns[0])
        except Exception as error:
            failed = recorder.plan
            if recorder.env_failure is not None:
                raise recorder.env_failure from error
            if failed is not None:
                if failed.module_id is None:  # only a forced one may fail, such as a critic
                    raise
                # A sampler that has failed gives only StopIteration from then on.
                if not isinstance(error, StopIteration) or plan.seed == request.seeds[0]:
                    idle[failed.module_id] = explain(error)
                recorder.skip()
    for episode in recorder.episodes:
        episode["steps"] = [step for step in episode["steps"] if step["module_id"] in wanted]
        if episode["drawn"] or not request.whole_episodes:
            del episode["transitions"]
    idle = {module: why for module, why in idle.items() if module not in recorder.acted}
    return {"episodes": recorder.episodes, "idle": idle, "full": recorder.is_full}


def _trace(run: Run, module_id: str, steps: list[dict[str, Any]]) -> dict[str, Any]:
    """A failure is only reported: policyserve may be able to read this module itself."""
    steps = [step for step in steps if step["module_id"] == module_id]
    try:
        if isinstance(run, EnvRunnerRun):
            return trace_module(run, module_id, steps)
        assert isinstance(run, RolloutWorkerRun)
        return trace_policy(run, module_id, steps)
    except Exception as error:
        traceback.print_exc()
        return {"refusal": explain(error)}


def _plain_sampling(settings: dict[str, Any]) -> dict[str, Any]:
    """Its numbers and switches, among which are the rules of its sampler."""
    plain = {k: v for k, v in settings.items() if isinstance(v, (bool, int, float))}
    return {**plain, "env_task_fn": "set" * callable(settings.get("env_task_fn"))}


def _plain_env(env: Any, config: Any) -> dict[str, Any] | None:
    if isinstance(env, type) and env.__module__ != "__main__":
        env = f"{env.__module__}:{env.__qualname__}"
    config = dict(config or {})
    return {"name": env, "config": config} if isinstance(env, str) and _is_plain(config) else None


def _is_plain(value: Any) -> bool:
    """Whether it comes back from the helper as it is."""
    if isinstance(value, (dict, list)) or type(value) is tuple:
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, (int, float, str))


def _fixed_agents(run: Run, agents: set[Any]) -> dict[str, str] | None:
    found = {str(agent): run.modules_of(agent) for agent in sorted(agents, key=str)}
    if not (run.multi_agent and found) or any(len(modules) != 1 for modules in found.values()):
        return None
    return {agent: modules.pop() for agent, modules in found.items()}
