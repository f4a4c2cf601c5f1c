"""Usage: train.py FOLDER CASE... Trains each for one iteration, in any Ray from 1.3 on.

Beside each checkpoint goes what the live policy then does in one episode, by RLlib's other way
of acting (`compute_single_action`), where that way is the same as its sampler's.
"""

import importlib
import json
import os
import pickle
import sys
import traceback

import numpy as np
import own_envs
import ray
from ray.tune import logger

RELEASE = tuple(map(int, ray.__version__.split(".")[:2]))
FILTER = {"observation_filter": "MeanStdFilter"}
SCALING = {"normalize_actions": True}
LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
ATTENTION = {
    **dict.fromkeys(("attention_dim", "attention_head_dim", "attention_position_wise_mlp_dim"), 8),
    **dict.fromkeys(("attention_memory_inference", "attention_memory_training"), 4),
    **dict.fromkeys(("attention_use_n_prev_actions", "attention_use_n_prev_rewards"), 2),
    "use_attention": True,
}
# The env, the framework, the model's config and the rest of the config.
OLD_STACK = {
    "torch_stock": ("scaled", "torch", {}, {**FILTER, **SCALING}),
    "torch_scaled": ("scaled", "torch", {"custom_model": "torch_Plain"}, {**FILTER, **SCALING}),
    "torch_nested": ("nested", "torch", {"custom_model": "torch_Flat"}, FILTER),
    "torch_masked": ("masked", "torch", {"custom_model": "torch_Masked"}, {}),
    "torch_lstm": ("scaled", "torch", {"custom_model": "torch_Plain", **LSTM}, {}),
    "torch_attention": ("plain", "torch", ATTENTION, {}),
    "torch_looking": ("plain", "torch", {"custom_model": "torch_Looking"}, {}),
    "torch_branching": ("plain", "torch", {"custom_model": "torch_Branching"}, {}),
    "torch_rooted": ("plain", "torch", {"custom_model": "torch_Rooted"}, {}),
    "torch_contrary": ("plain", "torch", {"custom_action_dist": "contrary"}, {}),
    "torch_turns": ("turns", "torch", {"custom_model": "torch_Plain"}, {}),
    "torch_sharing": ("turns", "torch", {"custom_model": "torch_Plain"}, FILTER),
    "torch_dqn": ("plain", "torch", {"custom_model": "torch_Plain"}, {}),
    "torch_numpy": ("plain", "torch", {"custom_model": "torch_ThroughNumpy"}, {}),
    "torch_counting": ("plain", "torch", {"custom_model": "torch_Counting"}, {}),
    "keras_scaled": ("scaled", "tf", {"custom_model": "keras_Plain"}, {**FILTER, **SCALING}),
    "keras_eager": ("scaled", "tf2", {"custom_model": "keras_Plain"}, FILTER),
    "keras_picture": ("picture", "tf", {"custom_model": "keras_Picture"}, {}),
    "keras_masked": ("masked", "tf2", {"custom_model": "keras_Masked"}, {}),
    "keras_gru": ("plain", "tf", {"custom_model": "keras_Gru"}, {}),
    "keras_lstm": ("scaled", "tf2", {"custom_model": "keras_Plain", **LSTM}, {}),
    "keras_attention": ("plain", "tf", ATTENTION, {}),
    "keras_dqn": ("plain", "tf", {"custom_model": "keras_Plain"}, {}),
}
NEW_STACK = {
    "module_scaled": ("scaled", "Plain", 4),
    "module_nested": ("masked", "Plain", 3),
    "module_gru": ("turns", "Gru", 3),
    "module_choosing": ("plain", "Choosing", 3),
}


def by_name(agent, *_, **__):
    return agent


def env_settings(kind):
    return {"env": "turns" if kind == "turns" else "solo", "env_config": {"kind": kind}}


def old_stack(case):
    kind, framework, model, rest = OLD_STACK[case]
    importlib.import_module("own_torch" if framework == "torch" else "own_keras")
    name = "DQN" if case.endswith("dqn") else "PPO"
    package, suffix = ("agents", "Trainer") if RELEASE < (2, 0) else ("algorithms", "")
    cls = getattr(importlib.import_module(f"ray.rllib.{package}.{name.lower()}"), name + suffix)
    config = {**env_settings(kind), **rest, "framework": framework, "seed": 1}
    config["model"] = {"fcnet_hiddens": [8], "max_seq_len": 4, "lstm_cell_size": 8, **model}
    small = {
        **dict.fromkeys(("num_workers", "num_env_runners", "min_time_s_per_iteration"), 0),
        **dict.fromkeys(("train_batch_size", "rollout_fragment_length"), 40),
        **dict.fromkeys(("timesteps_per_iteration", "min_sample_timesteps_per_iteration"), 40),
        **dict.fromkeys(("sgd_minibatch_size", "minibatch_size"), 20),
        **dict.fromkeys(("num_sgd_iter", "num_epochs"), 1),
        **dict.fromkeys(("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2"), 0),
        "disable_env_checking": True,
        "hiddens": [8],
    }
    defaults = cls.get_default_config() if RELEASE >= (1, 9) else cls._default_config
    known = defaults if isinstance(defaults, dict) else defaults.to_dict()
    config.update({key: value for key, value in small.items() if key in known})
    if not known["exploration_config"]:  # the new stack's default
        config["exploration_config"] = {"type": "StochasticSampling"}
    if case.endswith("turns"):
        policies = dict.fromkeys(("cat", "dog"), (None, *own_envs.SPACES["plain"], {}))
        config["multiagent"] = {"policies": policies, "policy_mapping_fn": by_name}
    given = config if isinstance(defaults, dict) else defaults.update_from_dict(config)
    if hasattr(logger, "NoopLogger"):
        return cls(config=given, logger_creator=lambda c: logger.NoopLogger(c, ".")), config
    return cls(config=given), config


def new_stack(case):
    import own_modules
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.connectors import env_to_module as pieces
    from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec

    kind, name, outputs = NEW_STACK[case]
    several = kind == "turns"

    def connectors(*_, **__):
        past = pieces.PrevActionsPrevRewards(
            n_prev_actions=1, n_prev_rewards=1, multi_agent=several
        )
        flat = pieces.FlattenObservations(multi_agent=several)
        return [past, flat] if several else [flat, pieces.MeanStdFilter()]

    spec = RLModuleSpec(
        getattr(own_modules, name), model_config={"outputs": outputs, "max_seq_len": 4}
    )
    config = PPOConfig().environment(**env_settings(kind), disable_env_checking=True)
    config.env_runners(num_env_runners=0, env_to_module_connector=connectors).debugging(seed=1)
    if several:
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        spec = MultiRLModuleSpec(rl_module_specs={"shared": spec})
    config.rl_module(rl_module_spec=spec)
    config.training(train_batch_size_per_learner=40, minibatch_size=20, num_epochs=1)
    return config.algo_class(config=config), None


def live_steps(algorithm, kind):
    act = getattr(algorithm, "compute_single_action", None) or algorithm.compute_action
    observations = [own_envs.observe(own_envs.SPACES[kind][0]) for _ in range(30)]
    return [(observation, act(observation, explore=False)) for observation in observations]


def train(folder, case):
    if RELEASE < (2, 0):  # it would need a cluster, to send its filters to no workers
        ray.get = ray.put = lambda value, **_: value
    algorithm, config = (old_stack if case in OLD_STACK else new_stack)(case)
    algorithm.train()
    os.makedirs(folder)
    saved = algorithm.save(folder)
    found = {"checkpoint": saved if isinstance(saved, str) else saved.checkpoint.path}
    if RELEASE < (2, 1):
        with open(os.path.join(folder, "params.pkl"), "wb") as file:
            ray.cloudpickle.dump(config, file, pickle.DEFAULT_PROTOCOL)
    if case.endswith(("masked", "picture", "branching", "contrary", "dqn")):
        found["steps"] = live_steps(algorithm, OLD_STACK[case][0])
    with open(f"{folder}.json", "w") as file:
        json.dump(found, file, default=lambda value: np.asarray(value).tolist())


if __name__ == "__main__":
    for case in sys.argv[2:]:
        try:
            train(os.path.join(sys.argv[1], case), case)
        except Exception:
            traceback.print_exc()
