"""Complete a config of Ray 1 or 2.0 that holds only what its owner set."""

import re
from typing import Any

from policyserve.checkpoints.training.releases import Release
from policyserve.envs import merged_config

POLICY_GRADIENT = "policy gradient"
"""PPO, A2C, IMPALA and their kin act alike, and their weights do not tell them apart."""

_SAME_POLICY = {"APEX": "DQN", "APEX_DDPG": "DDPG", "DDPPO": "PPO", "BC": "MARWIL"}
_ALGORITHM_OF_WEIGHTS = {
    r"action_model\.|log_alpha": "SAC",
    r"policy_model\.action_|actor_hidden_|actor_out": "DDPG",
    r"advantage_module\.|action_value|state_value|hidden_\d|dueling_": "DQN",
}
# Only what bears on acting.
_MODEL = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "conv_filters": None,
    "conv_activation": "relu",
    "post_fcnet_hiddens": [],
    "post_fcnet_activation": "relu",
    "lstm_cell_size": 256,
    "lstm_use_prev_action": False,
    "lstm_use_prev_reward": False,
}
_ACTOR = {
    "actor_hiddens": [400, 300],
    "actor_hidden_activation": "relu",
    "use_state_preprocessor": False,
}
_OF_ALGORITHM: dict[str, dict[str, Any]] = {
    "DQN": {
        "hiddens": [256],
        "dueling": True,
        "noisy": False,
        "num_atoms": 1,
        "v_min": -10.0,
        "v_max": 10.0,
        "exploration_config": {
            "type": "EpsilonGreedy",
            "final_epsilon": 0.02,
            "epsilon_timesteps": 10_000,
        },
    },
    "APEX": {"exploration_config": {"type": "PerWorkerEpsilonGreedy"}},
    "BC": {"beta": 0.0},
    "DDPG": _ACTOR | {"exploration_config": {"type": "OrnsteinUhlenbeckNoise"}},
    "TD3": _ACTOR | {"exploration_config": {"type": "GaussianNoise"}},
    "SAC": {"normalize_actions": True},
}
_SAC_ACTOR = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "relu",
    "post_fcnet_activation": None,
    "conv_activation": "relu",
}


def named_algorithm(name: str) -> str:
    """From what Tune calls it, such as `PPOTrainer` or `APEX`, to the policy that it trains."""
    name = name.upper().removesuffix("TRAINER")
    return _SAME_POLICY.get(name, name)


def algorithm_of_weights(weights: Any) -> str:
    found = (
        name for pattern, name in _ALGORITHM_OF_WEIGHTS.items() if has_weight(weights, pattern)
    )
    return next(found, POLICY_GRADIENT)


def completed(config: dict[str, Any], algorithm: str, release: Release, weights: Any) -> Any:
    if isinstance(weights, list):
        framework, separate_critic = "tfe", algorithm == "PPO"  # tf2 would claim TensorFlow 2
    else:
        framework = "torch" if has_weight(weights, r"\.weight$") else "tf"
        separate_critic = has_weight(weights, "_value_branch_separate|_value_[0-9]")
    defaults = {
        "framework": framework,
        "model": _MODEL | {"vf_share_layers": not separate_critic},
        "observation_filter": "NoFilter",
        "exploration_config": {"type": "StochasticSampling"},
        "normalize_actions": release >= (1, 5),
        "clip_actions": release < (1, 5),
    }
    for name in (algorithm, str(config.get("run")).upper()):
        defaults = merged_config(defaults, _OF_ALGORITHM.get(name, {}))
    if algorithm == "SAC":
        defaults["policy_model" + "_config" * ("policy_model_config" in config)] = _SAC_ACTOR
    whole = merged_config(defaults, config)
    if isinstance(config.get("vf_share_layers"), bool):  # PPO's own key, which wins
        whole["model"] = whole["model"] | {"vf_share_layers": config["vf_share_layers"]}
    elif release < (1, 2) and separate_critic:  # then its default won too
        whole["model"] = whole["model"] | {"vf_share_layers": False}
    return whole


def has_weight(weights: Any, pattern: str) -> bool:
    return isinstance(weights, dict) and any(re.search(pattern, str(name)) for name in weights)
