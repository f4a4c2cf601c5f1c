"""One tiny training run for each kind of checkpoint. As a script, it trains those that need Ray."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.algorithms.tqc import TQCConfig
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

from parity import toys
from parity.training import algorithm_of

CONVOLUTIONS = {"conv_filters": [[4, 3, 2], [4, 3, 2]]}
LSTM = {"use_lstm": True, "lstm_cell_size": 6, "max_seq_len": 5}


def base(cls, observations="vector", actions="discrete", connectors=None, module=None, **model):
    config = (
        cls()
        .environment(toys.Noise, env_config={"observations": observations, "actions": actions})
        .env_runners(num_env_runners=0, episode_lookback_horizon=4)
        .learners(num_learners=0)
        .rl_module(model_config={"fcnet_hiddens": [8], **model})
        .training(train_batch_size_per_learner=48)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=48)
        .debugging(seed=1, log_level="ERROR", log_sys_usage=False)
    )
    if connectors:
        config.env_runners(env_to_module_connector=lambda env, spaces, device: connectors())
    if module:
        config.rl_module(rl_module_spec=RLModuleSpec(module_class=module))
    return config


def ppo(*args, **kwargs):
    return base(PPOConfig, *args, **kwargs).training(num_epochs=1, minibatch_size=24, lr=0.01)


def replaying(cls, *args, training=None, **kwargs):
    config = base(cls, *args, **kwargs).env_runners(rollout_fragment_length=24)
    return config.training(num_steps_sampled_before_learning_starts=0, **training or {})


def crew(connectors, mapping=None, in_turns=False, **model):
    return (
        ppo(connectors=connectors, **model)
        .environment(toys.Crew, env_config={"in_turns": in_turns})
        .multi_agent(
            policies={"rower", "cox"},
            policy_mapping_fn=mapping
            or (lambda agent, *_, **__: "cox" if agent == "cox" else "rower"),
        )
    )


def offline(cls, data, actions="discrete", **kwargs):
    """Reads a few random rows through Ray Data."""
    env = toys.Noise({"actions": actions})
    observation, _ = env.reset(seed=0)
    rows = []
    for _ in range(96):
        action = env.action_space.sample()
        following, reward, ended, _, _ = env.step(action)
        rows.append(
            {
                "obs": observation.tolist(),
                "new_obs": following.tolist(),
                "actions": np.asarray(action).tolist(),
                "rewards": reward,
                "terminateds": ended,
                "truncateds": False,
            }
        )
        observation = following
    pq.write_table(pa.Table.from_pylist(rows), data)
    return (
        base(cls, actions=actions, **kwargs)
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(input_=[str(data)], dataset_num_iters_per_learner=1)
    )


def frame_stack(connectors):
    return ppo("frame", "box", connectors, **CONVOLUTIONS).training(
        learner_connector=lambda *_: FrameStackingLearner(num_frames=3)
    )


def script_module():
    class Scripted(toys.Linear):  # a local class is pickled by value, as a script's is
        def features(self, observations):
            return observations.sin()

    return ppo(module=Scripted)


def with_previous(**options):
    return lambda: [
        PrevActionsPrevRewards(**options),
        FlattenObservations(multi_agent=options.get("multi_agent", False)),
    ]


# Checkpoints that hold only RLlib's own code, and so must run in ONNX Runtime and export.
STOCK = {
    "ppo": ppo,
    "ppo_msgpack": lambda: ppo(connectors=MeanStdFilter).experimental(
        _use_msgpack_checkpoints=True
    ),
    "filter": lambda: ppo("doubles", "box", MeanStdFilter),
    "filter_options": lambda: ppo(
        actions="box", connectors=lambda: MeanStdFilter(de_mean_to_zero=False, clip_by_value=1.5)
    ),
    "flatten_then_filter": lambda: ppo(
        "counts", "box", lambda: [FlattenObservations(), MeanStdFilter()]
    ),
    "one_hot": lambda: ppo("discrete", "multi", FlattenObservations),
    "nested": lambda: ppo("nested", "nested", FlattenObservations),
    "clipped": lambda: ppo(actions="narrow").environment(
        normalize_actions=False, clip_actions=True
    ),
    "unscaled": lambda: ppo(actions="narrow").environment(normalize_actions=False),
    "unbounded": lambda: ppo(
        actions="unbounded", fcnet_activation="swish", fcnet_use_layernorm=True
    ),
    "free_log_std": lambda: ppo(actions="box", free_log_std=True),
    "masked": lambda: ppo("masked", module=ActionMaskingTorchRLModule),
    "frames": lambda: frame_stack(lambda: FrameStackingEnvToModule(num_frames=3)),
    "filter_then_frames": lambda: frame_stack(
        lambda: [MeanStdFilter(), FrameStackingEnvToModule(num_frames=3)]
    ),
    "previous": lambda: ppo(connectors=with_previous(n_prev_actions=3, n_prev_rewards=2)),
    "lstm": lambda: ppo(connectors=with_previous(), **LSTM),
    "lstm_shared": lambda: ppo(actions="box", vf_share_layers=True, **LSTM),
    "lstm_images": lambda: ppo("frame", "multi", **LSTM, **CONVOLUTIONS),
    "appo": lambda: base(APPOConfig, actions="box").env_runners(rollout_fragment_length=24),
    "impala": lambda: base(IMPALAConfig).env_runners(rollout_fragment_length=24),
    "dqn": lambda: replaying(DQNConfig, training={"epsilon": [[0, 1.0], [96, 0.0]]}),
    "dqn_plain": lambda: replaying(DQNConfig, training={"dueling": False, "double_q": False}),
    "dqn_distributional": lambda: replaying(DQNConfig, training={"num_atoms": 5}),
    "sac": lambda: replaying(SACConfig, actions="box"),
    "sac_discrete": lambda: replaying(SACConfig),
    "tqc": lambda: replaying(TQCConfig, actions="box"),
    "crew": lambda: crew(lambda: MeanStdFilter(multi_agent=True)).rl_module(
        rl_module_spec=MultiRLModuleSpec(
            rl_module_specs={
                "rower": RLModuleSpec(action_space=toys.ACTIONS["box"]),
                "cox": RLModuleSpec(action_space=toys.ACTIONS["discrete"]),
            }
        )
    ),
    "crew_in_turns": lambda: crew(with_previous(multi_agent=True), in_turns=True, **LSTM),
    "self_play": lambda: crew(
        lambda: MeanStdFilter(multi_agent=True),
        lambda agent, episode, **_: ["rower", "cox"][(int(episode.id_[-4:], 16) + len(agent)) % 2],
        in_turns=True,
    ),
}
OFFLINE = {
    "bc": lambda data: offline(BCConfig, data),
    "bc_connector": lambda data: offline(BCConfig, data, "box", connectors=toys.Halves),
    "marwil": lambda data: offline(MARWILConfig, data, "box"),
    "cql": lambda data: offline(CQLConfig, data, "box").training(lr=None),
}
USER_CODE = {
    "pixels": lambda: ppo("pixels", connectors=toys.ToFloats, **CONVOLUTIONS),
    "history": lambda: ppo(
        actions="box", connectors=lambda: [toys.MixesInHistory(), MeanStdFilter()]
    ),
    "unsaved_argument": lambda: ppo(actions="box", connectors=lambda: toys.Shifts(by=3)),
    "looks_back_rarely": lambda: ppo(connectors=toys.LooksBackRarely),
    "action_connector": lambda: ppo(actions="box").env_runners(
        module_to_env_connector=lambda *_: toys.ReversesActions()
    ),
    "crew_by_agent": lambda: crew(toys.ScalesByAgent, in_turns=True),
    "crew_alike": lambda: crew(toys.Halves, in_turns=True),
    "script_module": script_module,
    "branches": lambda: ppo(module=toys.Branches),
    "centres_the_batch": lambda: ppo(module=toys.CentresTheBatch),
    "takes_notes": lambda: ppo(connectors=toys.Counts),
    "switches": lambda: ppo(actions="binary", module=toys.Switches),
}
RANDOM = {"jitters": lambda: ppo(actions="box", connectors=toys.Jitters)}
REFUSED = {
    "reads_infos": lambda: ppo(connectors=toys.ReadsInfos),
    "reads_the_start": lambda: ppo(connectors=toys.ReadsTheStart),
    "counts": lambda: ppo(connectors=toys.CountsAloud),
    "loses_a_layer": lambda: ppo(module=toys.LosesALayer),
    "two_filters": lambda: ppo(connectors=lambda: [MeanStdFilter(), MeanStdFilter()]),
}


NEEDS_RAY = (*OFFLINE, "appo", "impala")


def cases(names, quick=()):
    """For `parametrize`: all but `quick` are left to `make test-all`."""

    def marks(name):
        return [pytest.mark.slow] * (name not in quick) + [pytest.mark.cluster] * (
            name in NEEDS_RAY
        )

    return [pytest.param(name, marks=marks(name)) for name in names]


def train(name, folder):
    make = (STOCK | USER_CODE | RANDOM | REFUSED | OFFLINE)[name]
    config = make(folder / f"{name}.parquet") if name in OFFLINE else make()
    with algorithm_of(config) as algorithm:
        if name not in OFFLINE:  # Ray Data would take a minute, and only change the numbers
            algorithm.train()
        algorithm.save_checkpoint(str(folder / name))


if __name__ == "__main__":
    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False)
    for case in NEEDS_RAY:
        train(case, Path(sys.argv[1]).resolve())
