"""Workers on Ray, and RLlib itself as the reader of what they record."""

import json
import shutil
import sys

import numpy as np
import pytest

import policyserve
from documents import blocks
from jobs import toy_envs, toy_rules
from jobs.toy_jobs import data_of, returns, run, walker
from policyserve.rollouts.datasets.columns import write_columns
from policyserve.rollouts.players.lineup import Lineup
from policyserve.rollouts.step_log import StepLog

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster():
    """The driver's node has no CPU, so every worker is on another."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "disabled")
        import ray
        from ray.cluster_utils import Cluster

        small = {"object_store_memory": 200 * 2**20}
        nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
        try:
            nodes.add_node(num_cpus=6, **small)
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture
def script(run_python):
    def call(*arguments, **options):
        done = run_python(*arguments, **options)
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    return call


def untrained(config):
    quiet = config.env_runners(num_env_runners=0).learners(num_learners=0)
    return quiet.debugging(seed=0, log_level="ERROR", log_sys_usage=False).build_algo()


def save(algorithm, folder):
    algorithm.save_checkpoint(str(folder))
    algorithm.stop()
    return folder


def test_a_script_starts_its_own_ray_and_sends_its_own_env(script, tmp_path):
    (tmp_path / "script.py").write_text(
        "import policyserve\n"
        "from jobs.toy_envs import Walk\n"
        "class Mine(Walk): pass\n"
        "for workers in (1, 2):\n"
        "    policyserve.rollout('demo', env=Mine, out=str(workers), workers=workers, explore=True)"
    )
    script("script.py", cwd=tmp_path)
    assert data_of(tmp_path / "1") == data_of(tmp_path / "2")


def test_what_a_script_registered_outlasts_the_ray_of_its_job(script, tmp_path):
    (tmp_path / "script.py").write_text(
        "import policyserve, ray.tune\n"
        "from jobs.toy_envs import Walk\n"
        "ray.tune.register_env('mine', Walk)\n"
        "for workers in (2, 1):\n"
        "    policyserve.rollout('demo', env='mine', out=str(workers), workers=workers)"
    )
    script("script.py", cwd=tmp_path)
    assert data_of(tmp_path / "1") == data_of(tmp_path / "2")


def test_code_reaches_the_nodes_of_an_existing_cluster(cluster, script, tmp_path, monkeypatch):
    package = tmp_path / "code" / "my_envs"  # Ray itself gives workers the current folder
    package.mkdir(parents=True)
    shutil.copy(toy_envs.__file__, package / "toys.py")
    (package / "length.txt").write_text("4")
    (package / "__init__.py").write_text(
        "from pathlib import Path\n"
        "from .toys import Walk\n"
        "def make():\n"
        "    print('made from', __file__)\n"
        "    return Walk({'length': int(Path(__file__).with_name('length.txt').read_text())})"
    )
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    arguments = ["evaluate", "demo", "--env", "my_envs:make", "--workers", 2, "--json"]
    done = script("-m", "policyserve", *arguments, cwd=tmp_path, pythonpath=package.parent)
    here = policyserve.evaluate("demo", env=toy_envs.Walk, env_config={"length": 4})
    assert json.loads(done.stdout)["results"] == here["results"]
    assert "py_modules_files" in done.stderr


def test_a_worker_that_is_killed_loses_nothing(cluster, fault, tmp_path):
    config, switch = fault("kill", once=True)
    run(tmp_path / "killed", "Faulty", config, workers=2, record="columns", explore=True)
    assert not switch.exists()
    run(tmp_path / "undisturbed", record="columns", explore=True)
    assert data_of(tmp_path / "killed") == data_of(tmp_path / "undisturbed")


@pytest.mark.parametrize(
    ("kind", "message"), [("raise", "seed 13, at step 2.*reactor"), ("kill", "seeds 12 to 14")]
)
def test_a_lasting_fault_on_a_worker_fails_the_job(cluster, fault, tmp_path, kind, message):
    with pytest.raises(policyserve.JobError, match=message):
        run(tmp_path / "out", "Faulty", fault(kind)[0], workers=2)


def test_an_agent_mapping_reaches_the_workers(cluster, tmp_path):
    lineup = Lineup({"a": walker(1), "b": walker(2)}, lambda _, id_: "ab"[hash(id_) % 2])
    one, two = (run(tmp_path / str(n), "Table", policies=[lineup], workers=n) for n in (1, 2))
    assert returns(one) == returns(two)


def test_rules_scenarios_and_measures_reach_the_workers(cluster):
    sources = {"class": toy_rules.Alternate, "lambda": lambda _: 1, "dice": "random"}
    options = {"env": toy_rules.Shop, "scenarios": {"a": {}, "b": {"length": 2}}, "info": "cost"}
    here, there = (
        policyserve.evaluate(sources, episodes=9, baseline="dice", workers=count, **options)
        for count in (1, 2)
    )
    assert there == here


@pytest.mark.parametrize("kind", ["columns", "episodes"])
def test_behaviour_cloning_learns_cartpole_from_a_recording(cluster, tmp_path, kind):
    recording = policyserve.rollout(
        "demo", out=tmp_path / "data", format=kind, episodes=16, explore=True
    )
    (example,) = blocks("datasets.md", "python", "would wait for ever")
    example = example.replace("/abs/path/data/cartpole/steps", recording["dataset"])
    exec(example.removesuffix("config.build_algo().train()\n"), names := {})
    config = names["config"].offline_data(map_batches_kwargs={"concurrency": 1})
    if kind == "episodes":
        config.offline_data(input_read_episodes=True, input_read_batch_size=2)
    algorithm = untrained(config)
    algorithm.save_checkpoint(str(tmp_path / "before"))
    algorithm.train()
    sources = [tmp_path / "before", save(algorithm, tmp_path / "after")]
    summary = policyserve.evaluate(sources, env="CartPole-v1", episodes=20, seed=1000)
    before, after = (result["mean_return"] for result in summary["results"])
    print(f"BC on {kind}: {before} -> {after}")
    assert before < 200
    assert after > 400


def test_ray_data_reads_images_in_their_shape(cluster, tmp_path):
    import ray

    log, frames = StepLog(), np.arange(36, dtype=np.uint8).reshape(2, 3, 2, 3)
    log.append({"eps_id": np.zeros(2, int), "obs": frames})
    write_columns(log, tmp_path / "steps.parquet")
    batch = ray.data.read_parquet(str(tmp_path)).take_batch(2)
    np.testing.assert_array_equal(batch["obs"], frames, strict=True)


def test_a_mujoco_env_is_played_as_rllib_plays_it(cluster, tmp_path):
    pytest.importorskip("mujoco")
    from ray.rllib.algorithms.ppo import PPOConfig

    algorithm = untrained(PPOConfig().environment("Hopper-v5"))
    (episode,) = algorithm.env_runner.sample(num_episodes=1, explore=False)  # from its seed, 0
    summary = policyserve.rollout(
        save(algorithm, tmp_path / "hopper"), out=tmp_path / "out", episodes=16
    )
    assert returns(summary)[0] == pytest.approx(episode.get_return(), rel=1e-3)
    assert summary["repeatable"]


def test_the_worked_example_builds_its_table(cluster, tmp_path, monkeypatch):
    env_code, training, table_code = blocks("datasets.md", "python", "import")[-3:]
    (tmp_path / "shop.py").write_text(env_code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    exec(training, {})
    exec(table_code, names := {})
    del sys.modules["shop"]
    table = names["table"]
    assert table.groupby("episode").size().tolist() == [11] * 20
    final = table[table.step == 10]
    assert final.action.isna().all()
    assert (final.days_left == 0).all()
    acted, shares = table[table.step < 10], [f"p_{i}" for i in range(3)]
    np.testing.assert_allclose(acted[shares].sum(axis=1), 1, rtol=1e-5)
    assert (acted[shares].to_numpy().argmax(axis=1) == acted.action).all()
