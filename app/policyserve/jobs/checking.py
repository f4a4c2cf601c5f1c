"""Check a job's checkpoints against RLlib's sampler, once, before the job gives a score."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from policyserve.envs import redaction
from policyserve.errors import CheckError, PolicyServeError
from policyserve.jobs.loaded import LoadedJob, LoadedPolicy
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.checks import Checked, Checks
from policyserve.rollouts.players.lineup import Lineup
from policyserve.verification.check import NAMED_ENV, NOT_REPEATABLE, Check
from policyserve.verification.check_process import CheckProcess, Found, Task
from policyserve.verification.findings import explain_failure
from policyserve.verification.owners_envs import OwnersEnvs
from policyserve.verification.references import RecordingOptions, reference_for

MOST_EPISODES = 10
MOST_ACTIONS = 2000
"""For each checkpoint and scenario."""

_OUT_OF_REACH = "The env is in another process, so observations were drawn from the space."

_Key = tuple[str | None, int]
"""A scenario, and a place among the policies and then the opponents."""


def needs_rllib(job: LoadedJob) -> bool:
    """Otherwise the check only says why there is none, and takes no time."""
    sources = (*job.policies, *job.opponents.values())
    return job.settings["check"] and any(policy.origin for policy in sources)


class JobCheck:
    def __init__(self, job: LoadedJob, spec: JobSpec, files: ExitStack) -> None:
        self._job, self._spec = job, spec
        self._sources = [*job.policies, *job.opponents.values()]
        self._keys: list[_Key] = []
        tasks = []
        for number, policy in enumerate(self._sources):
            if policy.origin is not None and job.settings["check"]:
                tasks += self._tasks(policy, files)
                self._keys += [(scenario, number) for scenario in spec.scenario_names]
        self._process = CheckProcess(tasks) if tasks else None

    def run(self, should_stop: Callable[[], bool]) -> Checks:
        """Raises a CheckError at the first difference. Any thread may call it."""
        try:
            found = self._process.run(should_stop) if self._process else []
        except PolicyServeError as error:
            found = [error] * len(self._keys)
        outcomes = {
            key: self._judge(*key, each) for key, each in zip(self._keys, found, strict=True)
        }
        return Checks(
            env_code=self._job.env_code,
            final=self._job.settings["check"]
            and not any(isinstance(it, Exception) for it in found),
            results=[
                [
                    outcomes.get((scenario, number))
                    or Checked(checked=None, reason=policy.why_unchecked or "--no-check was given.")
                    for number, policy in enumerate(self._job.policies)
                ]
                for scenario in self._spec.scenario_names
            ],
        )

    def _tasks(self, policy: LoadedPolicy, files: ExitStack) -> list[Task]:
        spec, origin, lineup = self._spec, policy.origin, policy.lineup
        assert origin is not None and isinstance(lineup, Lineup)
        lineup = origin.lineup_to_check(lineup)
        seeds = list(range(spec.seed, spec.seed + min(spec.episodes, MOST_EPISODES)))
        wanted = RecordingOptions(
            seeds=seeds, max_steps=spec.max_steps or MOST_ACTIONS, module_id=None
        )
        reference = files.enter_context(
            reference_for(origin.location, origin.options, wanted, origin.python)
        )
        named = origin.options.env is not None or policy.trained_env.name != spec.env.name
        tasks = []
        for scenario in spec.scenario_names:
            maker = self._job.maker(scenario)
            request: dict[str, Any] = {
                "env": maker.spec.name if named else None,
                "most_actions": MOST_ACTIONS,
                "assigned": dict(lineup.assigned),
                "sole_module": lineup.module_for_all,
                "module_id": None,
            }
            actions_only = NAMED_ENV if named else None if spec.repeatable else NOT_REPEATABLE
            if isinstance(maker.factory, OwnersEnvs) and origin.python and not named:
                there = replace(maker.factory, checkpoint=origin.location).request(
                    maker.spec.config
                )
                request |= {"env_config": there["config"], "env_overrides": there["overrides"]}
            elif self._job.simulator or (self._job.simulators and not origin.python):
                request["without_env"] = actions_only = _OUT_OF_REACH
            elif scenario is not None or named:
                request["env_config"] = dict(maker.spec.config)
            check = Check(
                reference=replace(reference, request=reference.request | request),
                maker=None if actions_only == _OUT_OF_REACH else maker,
                max_steps=spec.step_cap_in(scenario),
                actions_only=actions_only,
                with_callbacks=origin.has_callbacks and not (named or self._job.simulators),
                has_changed=origin.has_changed,
            )
            tasks.append((policy.imported, check, lineup))
        return tasks

    def _judge(self, scenario: str | None, number: int, found: Found) -> Checked:
        config = self._job.confidential(scenario)
        with redaction.hiding(config):
            outcome = self._outcome(scenario, number, found)
        reason = outcome.reason and redaction.without_secrets(outcome.reason, config)
        return Checked(checked=outcome.checked, reason=reason)

    def _outcome(self, scenario: str | None, number: int, found: Found) -> Checked:
        policy = self._sources[number]
        assert policy.origin is not None
        where = "" if scenario is None else f" in the scenario {scenario}"
        if isinstance(found, CheckError):
            raise CheckError(f"{policy.name} gets no score{where}. {found}")
        if isinstance(found, PolicyServeError):
            return Checked(checked=None, reason=getattr(found, "reason", str(found)))
        if found.task_set_by and (scenario or policy.origin.options.env_config is not None):
            why = f"In training, {found.task_set_by} set the env's task."
            return Checked(checked="actions", reason=why)
        if (
            found
            and found.checked == "episodes"
            and policy.origin.python
            and policy.origin.has_callbacks
        ):
            found = found.without_callbacks("they are run only in policyserve's own Python")
        if found:
            return Checked(checked=found.checked, reason=found.checked_reason)
        raise CheckError(f"{policy.name} gets no score{where}. {explain_failure(found)}")


@contextmanager
def job_check(job: LoadedJob, spec: JobSpec) -> Iterator[JobCheck]:
    """A checkpoint in a bucket is downloaded for as long as this lasts."""
    with ExitStack() as files:
        yield JobCheck(job, spec, files)
