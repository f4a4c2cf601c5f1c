"""What each old-stack algorithm puts on top of its model, and how it picks an action."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from policyserve.checkpoints.pickles.inert import attributes
from policyserve.checkpoints.readers.old_stack.action_rules import default_rule, epsilon_greedy
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.defaults import POLICY_GRADIENT
from policyserve.checkpoints.readers.old_stack.graphs.layers import Layers, WeightsError
from policyserve.checkpoints.readers.old_stack.graphs.models import Catalog, Model
from policyserve.checkpoints.readers.old_stack.refusals import (
    RETRAIN,
    check_model,
    rewards_curiosity,
)
from policyserve.errors import IncurableError, UnsupportedError
from policyserve.policy.distributions import (
    Categorical,
    Deterministic,
    Distribution,
    Gaussian,
    TanhGaussian,
)
from policyserve.policy.graph.builder import Tensor

_POLICY_CLASS = re.compile(r"(\w+?)(?:Torch|TF|TF1|TF2)Policy(?:_eager)?(?:_traced)?")
_ALGORITHM_OF_CLASS = {"Impala": "IMPALA", "VTrace": "IMPALA", "AsyncPPO": "APPO"}
# Ray 1 names no algorithm. The first entry whose keys the config has tells it.
_ALGORITHM_OF_KEYS = {
    ("burn_in",): "R2D2",
    ("mixer",): "QMIX",
    ("bc_iters",): "CQL",
    ("inner_adaptation_steps",): "MAML",
    ("agent_id", "actor_hiddens"): "MADDPG",
    ("actor_hiddens", "twin_q"): "DDPG",
    ("target_entropy", "twin_q"): "SAC",
    ("dueling", "num_atoms"): "DQN",
    ("vtrace", "clip_param"): "APPO",
    ("vtrace",): "IMPALA",
    ("clip_param", "kl_coeff"): "PPO",
    ("beta", "vf_coeff"): "MARWIL",
    ("microbatch_size", "vf_loss_coeff"): "A2C",
    ("use_gae", "vf_loss_coeff"): "A3C",
}
# Torch saves the critics of the models inside a wrapper, which never calls them.
_INNER_CRITICS = (
    r"_value_branch|^(cnns|one_hot|flatten)\."  # the latter repeat `cnn_0.` and its kin
)
# A TensorFlow graph saves the target network too, under numbered copies of the model's names.
_TARGET_NETWORK = r"_\d+/(kernel|recurrent_kernel|bias)$|/log_std_\d+$"
_CURIOSITY = f"^_curiosity_|/(inverse|forward)_net_|{_TARGET_NETWORK}"


@dataclass(frozen=True)
class Actor:
    model: Model
    rule: Distribution
    unused: str
    """Matches the names of weights that only training reads; empty if there are none."""
    gives_q_values: bool = False


def algorithm_of(policy: SavedPolicy) -> str:
    told = policy.algorithm or told_algorithm(policy.policy_class, policy.config)
    return told or "an algorithm that its config does not tell"


def told_algorithm(policy_class: str | None, config: dict[str, Any]) -> str | None:
    if policy_class is None:
        name = next((n for keys, n in _ALGORITHM_OF_KEYS.items() if config.keys() >= {*keys}), None)
    elif named := _POLICY_CLASS.fullmatch(policy_class):
        name = _ALGORITHM_OF_CLASS.get(named[1], named[1])
    else:
        name = f"the policy class {policy_class}"
    if name == "DDPG" and config.get("twin_q") and config.get("policy_delay") != 1:
        return "TD3"
    return name


def build_actor(policy: SavedPolicy, catalog: Catalog, x: Tensor) -> Actor:
    name = algorithm_of(policy)
    check_model(policy.config["model"], recurrent=_BUILDERS.get(name) in (None, _policy_gradient))
    if name not in _BUILDERS:
        raise UnsupportedError(
            f"it was trained with {name}; of the old API stack we read {', '.join(ALGORITHMS)}. "
            + RETRAIN
        )
    actor = _BUILDERS[name](policy, catalog, x)
    if rewards_curiosity(policy.config):
        return replace(actor, unused="|".join(filter(None, [actor.unused, _CURIOSITY])))
    return actor


def _policy_gradient(policy: SavedPolicy, catalog: Catalog, x: Tensor) -> Actor:
    rule, width = default_rule(catalog.action_space, policy.release)
    model = catalog.build(x, policy.config["model"], width)
    untrained = algorithm_of(policy) in ("PG", POLICY_GRADIENT) or policy.config.get("beta") == 0
    if untrained or policy.config.get("use_critic") is False:
        model = replace(model, value=None)
    if algorithm_of(policy) == "APPO" and policy.config["framework"] == "tf":
        return Actor(model, rule, _TARGET_NETWORK)
    return Actor(model, rule, _INNER_CRITICS if policy.torch else "")


def _dqn(policy: SavedPolicy, catalog: Catalog, x: Tensor) -> Actor:
    config, net = policy.config, catalog.net
    assert isinstance(catalog.action_space, Discrete)
    if config["noisy"]:
        raise IncurableError(
            "it has noisy layers (noisy=True), which draw fresh noise even for a greedy action. "
            "Train it again with noisy=False."
        )
    actions, atoms, sizes = int(catalog.action_space.n), config["num_atoms"], config["hiddens"]
    if atoms > 1 and config["dueling"] and net.torch and policy.release < (1, 5):
        raise IncurableError(
            "it is a dueling distributional DQN, whose softmax this release's torch code took "
            "across the batch, so that an action depended on its neighbours. Train it again."
        )
    if sizes:
        width = [256, *config["model"]["fcnet_hiddens"]][-1]
        trunk = catalog.build(x, {**config["model"], "no_final_linear": True}, width)
    else:
        trunk = catalog.build(x, config["model"], actions)

    def head(module: str, letter: str, units: int, always: bool = False) -> Tensor:
        y = trunk.output
        for i, size in enumerate(sizes):
            y = net.dense(y, size, "relu", f"{module}.dueling_{letter}_{i}._model.0")
        if sizes or always:
            y = net.dense(y, units, None, f"{module}.{letter}._model.0")
        net.end_model(y)
        return y

    q = net.reshape(head("advantage_module", "A", actions * atoms), actions, atoms)
    if config["dueling"]:
        # Torch's last layer here has varied by release: absent without hiddens, or of one unit.
        last = attributes(policy.weights).get("value_module.V._model.0.bias")
        units = 1 if getattr(last, "shape", None) == (1,) else atoms
        state = head("value_module", "V", units, always=not net.torch or last is not None)
        state = net.reshape(state, state.shape[0] // units, units)
        q = net.op("Add", net.op("Sub", q, net.reduce("ReduceMean", q, 0)), state)
    if atoms > 1:
        support = np.linspace(config["v_min"], config["v_max"], atoms)
        net.recipe.append(support)
        q = net.op("Mul", net.op("Softmax", q, axis=-1), net.constant(support))
    net.recipe.append(bool(config["dueling"]))
    kind = trunk.kind + ", then " + ("dueling " if config["dueling"] else "") + "Q-values"
    model = Model(kind, net.reduce("ReduceSum", q, 1, keep=False))
    unused = _INNER_CRITICS if net.torch else _TARGET_NETWORK
    return Actor(model, epsilon_greedy(policy), unused, gives_q_values=True)


def _sac(policy: SavedPolicy, catalog: Catalog, x: Tensor) -> Actor:
    config, space = policy.config, catalog.action_space
    if config.get("_use_beta_distribution"):
        raise UnsupportedError(f"it acts through a Beta distribution. {RETRAIN}")
    own = config.get("policy_model_config") or config["policy_model"]
    inherited = config["model"] if policy.release >= (2, 4) else _SAC_MODEL_DEFAULTS
    check_model(model_config := {**inherited, **own}, recurrent=False)
    if catalog.needs_branches():
        raise UnsupportedError(f"it is a SAC on observations with 2-D or image parts. {RETRAIN}")
    rule, width = default_rule(space, policy.release)
    if isinstance(space, Box):
        squashed = TanhGaussian(-20.0 if policy.release < (1, 4) else -5.0)
        rule = squashed if config["normalize_actions"] else Gaussian()
    else:
        rule = Categorical()
    if policy.release >= (1, 3):
        model = catalog.under("action_model").build(x, model_config, width)
    elif config.get("use_state_preprocessor") is True or len(x.shape) != 1:
        raise WeightsError(f"it is an early SAC with a state preprocessor. {RETRAIN}")
    else:
        model = _early_sac_actor(catalog.net, x, own, width)
    critics = r"^(twin_)?q_net\.|^log_alpha$|^target_entropy$|_value_branch"
    return Actor(replace(model, value=None), rule, critics if policy.torch else ".")


def _early_sac_actor(net: Layers, x: Tensor, config: dict[str, Any], width: int) -> Model:
    """Before Ray 1.3 it was a stack of layers on top of an empty model."""
    if not net.torch:
        net.end_model(net.dense(x, 1, None, "", "value_out"))
    sizes, activation = config["fcnet_hiddens"], config["fcnet_activation"]
    for i, size in enumerate(sizes):
        x = net.dense(x, size, activation, f"action_model.action_{i}._model.0", f"action_{i + 1}")
    y = net.dense(x, width, None, "action_model.action_out._model.0", "action_out")
    net.end_model(y)
    return Model(f"actor {list(sizes)}", y)


_SAC_MODEL_DEFAULTS = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "post_fcnet_hiddens": [],
    "post_fcnet_activation": "relu",
    "conv_activation": "relu",
    "vf_share_layers": True,
}


def _ddpg(policy: SavedPolicy, catalog: Catalog, x: Tensor) -> Actor:
    config, net, space = policy.config, catalog.net, catalog.action_space
    assert isinstance(space, Box)
    sizes, activation = config["actor_hiddens"], config["actor_hidden_activation"]
    if not net.torch and (not sizes or activation not in ("relu", "tanh", "elu", "swish")):
        raise UnsupportedError(f"its actor has the layers {sizes} of {activation!r}. {RETRAIN}")
    if config["use_state_preprocessor"]:
        x = catalog.build(x, {**config["model"], "no_final_linear": True}, 256).output
    for i, size in enumerate(sizes):
        x = net.dense(x, size, activation, f"policy_model.action_{i}._model.0", f"actor_hidden_{i}")
    y = net.dense(x, space.shape[0], None, "policy_model.action_out._model.0", "actor_out")
    net.end_model(y)
    if (space.bounded_below & space.bounded_above).any():
        y = _squash(net, y, space)
    critics = r"^(twin_)?q_model\.|(low_action|action_range)$|_value_branch"
    return Actor(Model(f"actor {list(sizes)}", y), Deterministic(), critics if net.torch else ".")


def _squash(net: Layers, y: Tensor, space: Box) -> Tensor:
    unit = net.op("Sigmoid", net.op("Mul", y, net.constant(2)))
    stretched = net.op("Mul", unit, net.constant(space.high - space.low))
    return net.op("Add", stretched, net.constant(space.low))


_BUILDERS: dict[str, Callable[[SavedPolicy, Catalog, Any], Actor]] = {
    **dict.fromkeys(("PPO", "APPO", "IMPALA", "A2C", "A3C", "PG", "MARWIL"), _policy_gradient),
    "DQN": _dqn,
    "SAC": _sac,
    "DDPG": _ddpg,
    "TD3": _ddpg,
    POLICY_GRADIENT: _policy_gradient,
}
ALGORITHMS = tuple(name for name in _BUILDERS if name != POLICY_GRADIENT)
