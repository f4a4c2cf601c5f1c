"""What a server's worker does: load a job from its folder, then plan it or play its shards."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from policyserve.checkpoints.source_options import SourceOptions
from policyserve.envs.simulators.addresses import is_simulator
from policyserve.errors import CheckpointError, JobError
from policyserve.jobs.checking import job_check, needs_rllib
from policyserve.jobs.loaded import LoadedJob, LoadedPolicy
from policyserve.jobs.other_python import with_env_there
from policyserve.jobs.planning import plan
from policyserve.jobs.queue.job_queue import read_request
from policyserve.jobs.queue.schemas import PinnedRequest, ServedSource
from policyserve.jobs.run.shards import ShardPlayer, ShardReport
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.checks import Checks, write_checks
from policyserve.jobs.store.folder import JobFolder
from policyserve.policy.versions import known_versions
from policyserve.rollouts.players.baselines import Baseline
from policyserve.rollouts.players.lineup import Lineup
from policyserve.storage import Location
from policyserve.verification.interpreter import find_interpreter

_baseline = cache(Baseline.of)
"""So that a rule which changes its module's values keeps the version that other workers see."""


class JobWorker:
    """It does one thing at a time, and keeps the policies of the last job that it saw."""

    def __init__(
        self,
        root: Location,
        device: str = "cpu",
        with_secrets: Callable[[PinnedRequest], PinnedRequest] = lambda pinned: pinned,
    ) -> None:
        self._root, self._device, self._with_secrets = root, device, with_secrets
        self._busy = threading.Lock()
        self._loaded: tuple[str, PinnedRequest, LoadedJob] | None = None
        self._player: ShardPlayer | None = None

    def prepare(self, job_id: str, should_stop: Callable[[], bool]) -> JobSpec:
        with self._busy:
            job, folder = self._job(job_id), self._folder(job_id)
            spec = folder.claim(plan(job, should_stop))
            if not needs_rllib(job):  # so that the scheduler sends no task for it
                with job_check(job, spec) as check:
                    write_checks(folder, check.run(should_stop))
            return spec

    def check(self, job_id: str, should_stop: Callable[[], bool]) -> Checks:
        with self._busy:
            job, spec = self._job(job_id), self._folder(job_id).spec()
            assert spec is not None
            with job_check(job, spec) as check:
                return check.run(should_stop)

    def play(self, job_id: str, shard: int, should_stop: Callable[[], bool]) -> ShardReport:
        with self._busy:
            job, folder = self._job(job_id), self._folder(job_id)
            if self._player is None:
                spec = folder.spec()
                assert spec is not None
                self._player = ShardPlayer(job, spec, folder)
            return self._player.play(shard, should_stop=should_stop)

    def _folder(self, job_id: str) -> JobFolder:
        return JobFolder(self._root / job_id).patient()

    def _job(self, job_id: str) -> LoadedJob:
        pinned = read_request(self._folder(job_id))
        if pinned is None:
            raise JobError(
                f"A worker finds no job in {self._folder(job_id)}. Every node must reach the "
                "storage: use s3://, gs:// or a folder that all of them mount."
            )
        if self._loaded is None or self._loaded[:2] != (job_id, pinned):
            player, self._player, self._loaded = self._player, None, None
            if player is not None:
                player.close()
            self._loaded = job_id, pinned, _load(self._with_secrets(pinned), self._device)
        return self._loaded[2]


def _load(pinned: PinnedRequest, device: str) -> LoadedJob:
    request = pinned.request
    pairs = zip(request.policies, pinned.sources, strict=True)
    policies = [_policy(name, source, pinned, device) for name, source in pairs]
    opponents = {
        agent: _policy(request.opponents[agent], source, pinned, device)
        for agent, source in pinned.opponents.items()
    }
    simulator = pinned.env if is_simulator(pinned.env) else None
    return LoadedJob(policies, pinned.settings(), opponents, simulator)


def _policy(
    name: str, source: ServedSource | str, pinned: PinnedRequest, device: str
) -> LoadedPolicy:
    if isinstance(source, str):
        options = SourceOptions()
        policy = LoadedPolicy.without_env(name, source, _baseline(source), options)
    else:
        options = SourceOptions.of(source.options)
        policy = _served(name, source, options, device)
    policy = policy.playing(pinned.env)
    if pinned.python is None:
        return policy
    return with_env_there(policy, options, find_interpreter(pinned.python))


def _served(name: str, source: ServedSource, options: SourceOptions, device: str) -> LoadedPolicy:
    if Location.parse(source.location).entry() is None:
        raise CheckpointError(
            f"A worker finds no {source.location}, from which {name} is served. The nodes that "
            "run jobs must reach it too: use s3://, gs:// or a folder that all of them mount."
        )
    policy = LoadedPolicy.open(name, source.location, options, device=device)
    module, lineup = source.module_id, policy.lineup
    assert isinstance(lineup, Lineup)
    found = lineup.version if module is None else lineup.versions.get(module)
    held = lineup if module is None else lineup.actors.get(module)
    if held is None or source.version not in known_versions(held):
        raise JobError(
            f"{source.location} now holds version {found} of the policy, and the job is for "
            f"{source.version}, which was being served. Restore the files, or deploy the new ones."
        )
    return replace(policy, lineup=replace(lineup, solo=module))
