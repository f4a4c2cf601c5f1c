"""RLlib's built-in ModelV2 classes, as torch and Keras each lay them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gymnasium.spaces import Box, Discrete, MultiDiscrete

from policyserve import nests, spaces
from policyserve.checkpoints.readers.old_stack.graphs.layers import Layers
from policyserve.checkpoints.training.releases import Release
from policyserve.errors import IncurableError, UnsupportedError
from policyserve.policy.graph.builder import Tensor
from policyserve.policy.networks.network import STATE_IN
from policyserve.policy.old_stack_transforms import PREVIOUS_ACTION, PREVIOUS_REWARD
from policyserve.policy.transforms import Flatten
from policyserve.spaces import Space

Config = Mapping[str, Any]

# RLlib writes its choice into the config, but not into every copy that gets saved.
_DEFAULT_FILTERS: dict[tuple[int, int], list[Any]] = {
    (10, 10): [[16, 5, 2], [32, 5, 2]],
    (42, 42): [[16, 4, 2], [32, 4, 2], [256, 11, 1]],
    (84, 84): [[16, 8, 4], [32, 4, 2], [256, 11, 1]],
    (96, 96): [[16, 8, 4], [32, 4, 2], [256, 11, 2]],
    (240, 320): [[16, [12, 16], [7, 9]], [32, 6, 4], [256, 9, 1]],
    (480, 640): [[16, [24, 32], [14, 18]], [32, 6, 4], [256, 9, 1]],
}


@dataclass(frozen=True)
class Model:
    kind: str
    output: Tensor
    value: Tensor | None = None
    state: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Catalog:
    """Picks and builds a model as RLlib's ModelCatalog does. `outputs=None` asks for features."""

    net: Layers
    release: Release
    observation_space: Space
    action_space: Space
    preprocessed: bool
    prefix: str = ""

    def build(self, x: Tensor, config: Config, outputs: int | None) -> Model:
        if config.get("use_lstm"):
            assert outputs is not None
            return self._lstm(self.build(x, {**config, "use_lstm": False}, None), config, outputs)
        if len(x.shape) == 3:
            return self._vision(x, config, outputs)
        if self.needs_branches():
            return self._branches(x, config, outputs)
        return self._fully_connected(x, config, outputs)

    def needs_branches(self) -> bool:
        """Whether each part of the observation gets a model of its own."""
        space = self.observation_space
        if self.release < (1, 10) or (isinstance(space, Box) and len(space.shape) in (1, 3)):
            return False
        if not self.preprocessed or not isinstance(spaces.structure(space), dict | tuple):
            return not (self.preprocessed and isinstance(space, Discrete | MultiDiscrete))
        return any(isinstance(part, Box) and len(part.shape) > 1 for part in _parts(space))

    def under(self, name: str) -> "Catalog":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def _name(self, layer: str, padded: bool = False) -> str:
        return f"{self.prefix}{layer}._model.{int(padded)}"  # padding is a torch layer too

    def _stack(
        self, x: Tensor, sizes: Sequence[int], activation: Any, torch: str, keras: str
    ) -> Tensor:
        for i, size in enumerate(sizes):
            x = self.net.dense(x, size, activation, self._name(f"{torch}.{i}"), f"{keras}_{i + 1}")
        return x

    def _fully_connected(self, x: Tensor, config: Config, outputs: int | None) -> Model:
        net, x = self.net, self.net.flatten(x)
        sizes = [*config["fcnet_hiddens"], *config.get("post_fcnet_hiddens", ())]
        if config["fcnet_hiddens"]:
            activation = config["fcnet_activation"]
        else:
            activation = config.get("post_fcnet_activation")
        log_std = None
        if config.get("free_log_std") and outputs:
            outputs //= 2
            log_std = net.vector(outputs, f"{self.prefix}_append_free_log_std.log_std", "log_std")
        if outputs and config.get("no_final_linear"):
            hidden = self._stack(x, sizes[:-1], activation, "_hidden_layers", "fc")
            last = self._name(f"_hidden_layers.{len(sizes[:-1])}")
            y = net.dense(hidden, outputs, activation, last, "fc_out")
            features = y if net.torch else hidden
        else:
            y = features = self._stack(x, sizes, activation, "_hidden_layers", "fc")
            if outputs:
                y = net.dense(features, outputs, None, self._name("_logits"), "fc_out")
        if log_std and outputs:
            y = net.weightless(net.append_to_rows(y, log_std, outputs))

        if net.torch and not outputs:  # whatever wraps it replaces or ignores its critic
            return Model(f"fully connected {sizes}", y)
        if not config.get("vf_share_layers"):
            features = self._stack(x, sizes, activation, "_value_branch_separate", "fc_value")
        value = net.dense(features, 1, None, self._name("_value_branch"), "value_out")
        net.end_model(y, value)
        return Model(f"fully connected {sizes}", y, value)

    def _vision(self, x: Tensor, config: Config, outputs: int | None) -> Model:
        net = self.net
        filters = config.get("conv_filters") or _default_filters(x.shape, self.release)
        post, activation = list(config.get("post_fcnet_hiddens", ())), config["conv_activation"]
        image = net.transpose(x, 2, 0, 1)
        headless = bool(outputs and config.get("no_final_linear"))

        def convs(specs: Sequence[Any], torch: str, keras: str, last: str | None = None) -> Tensor:
            y = image
            for i, spec in enumerate(specs, 1):
                inner = i < len(specs)
                name = f"{keras}{i}" if inner or last is None else last
                y = net.conv(
                    y, spec, inner, activation, self._name(f"{torch}.{i - 1}", inner), name
                )
            return y

        if outputs and headless:
            last = filters[-1] if post else [outputs, *filters[-1][1:]]
            y = features = convs([*filters[:-1], last], "_convs", "conv", "conv_out")
            for i, size in enumerate([*post[:-1], outputs] if post else []):
                features = y
                name = self._name(f"_convs.{len(filters) + i}")
                y = net.dense(y, size, config["post_fcnet_activation"], name, f"post_fcnet_{i}")
        else:
            y, features = self._vision_head(
                convs(filters, "_convs", "conv"), len(filters), config, outputs
            )
        kind = f"convolutional {[list(spec) for spec in filters]}"
        if net.torch and (not outputs or headless):
            return Model(kind, net.flatten(y))

        if config.get("vf_share_layers"):
            features = y if (1, 3) <= self.release < (1, 7) and not net.torch else features
            squeezed = net.weightless(features) if outputs else features
            value = net.dense(squeezed, 1, None, self._name("_value_branch"), "value_out")
        else:
            value = convs(filters, "_value_branch_separate", "conv_value_")
            name = self._name(f"_value_branch_separate.{len(filters)}")
            value = net.weightless(net.conv(value, (1, 1, 1), False, None, name, "conv_value_out"))
        net.end_model(y, value)
        return Model(kind, net.flatten(y), value)

    def _vision_head(
        self, y: Tensor, depth: int, config: Config, outputs: int | None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the features that a shared critic reads."""
        net, post = self.net, list(config.get("post_fcnet_hiddens", ()))
        logits = self._name("_logits", padded=not post)
        activation = config.get("post_fcnet_activation")
        if not outputs:
            if not net.torch:
                y = net.weightless(net.flatten(net.transpose(y, 1, 2, 0)))
                for i, size in enumerate(post):
                    y = net.dense(y, size, activation, "", f"post_fcnet_{i}")
            return y, y
        if not post:
            return net.conv(y, (outputs, 1, 1), False, None, logits, "conv_out"), y
        for i, size in enumerate(post):
            if net.torch:  # which leaves the last hidden layer without its activation
                name = self._name(f"_convs.{depth + 1 + i}")
                y = net.dense(y, size, activation if i < len(post) - 1 else None, name)
            elif i == 0:
                y = net.conv(y, (size, 1, 1), False, activation, "", "conv_out")
            else:
                y = net.dense(y, size, activation, "", f"post_fcnet_{i}")
        return net.dense(y, outputs, None, logits, f"post_fcnet_{len(post)}"), y

    def _branches(self, x: Tensor, config: Config, outputs: int | None) -> Model:
        net, x = self.net, self.net.flatten(x)
        inputs, start = [], 0
        for index, part in enumerate(_parts(self.observation_space)):
            columns = net.columns(x, start, flat_size(part))
            start += flat_size(part)
            if isinstance(part, Box) and len(part.shape) == 3:
                inputs.append((0, index, "cnn", net.reshape(columns, *part.shape)))
            elif isinstance(part, Discrete | MultiDiscrete):
                inputs.append((1, index, "one_hot", columns))
            else:
                inputs.append((2, index, "flatten", columns))
        if net.torch and self.release < (2, 1) and any(kind != "cnn" for _, _, kind, _ in inputs):
            raise IncurableError(
                "its model has a branch for each part of the observation, and Ray before 2.1 left "
                "the weights of those torch branches out of the checkpoint. Train it again."
            )
        keys = ("fcnet_hiddens", "fcnet_activation", "conv_filters", "conv_activation")
        branch_config = {key: config[key] for key in keys}
        features = {}
        for _, index, kind, columns in sorted(inputs):  # Keras's order: by kind
            catalog = self.under(f"{kind}_{index}")
            build = catalog._vision if kind == "cnn" else catalog._fully_connected
            features[index] = build(columns, branch_config, None).output
        post = {
            "fcnet_hiddens": config["post_fcnet_hiddens"],
            "fcnet_activation": config["post_fcnet_activation"],
        }
        joined = net.join(*(features[index] for index in sorted(features)))
        y = self.under("post_fc_stack")._fully_connected(joined, post, None).output
        kind = f"a branch for each of {len(inputs)} part(s)"
        if not outputs:
            return Model(kind, y)
        logits = net.dense(y, outputs, None, self._name("logits_layer"), "logits")
        value = net.dense(y, 1, None, self._name("value_layer"), "value_out")
        net.end_model(logits, value)
        return Model(kind, logits, value)

    def _lstm(self, encoder: Model, config: Config, outputs: int) -> Model:
        net, size = self.net, config["lstm_cell_size"]
        inputs = [encoder.output]
        if config["lstm_use_prev_action"]:
            inputs.append(net.input(PREVIOUS_ACTION, (flat_size(self.action_space),)))
        if config["lstm_use_prev_reward"]:
            inputs.append(net.input(PREVIOUS_REWARD, (1,)))
        h, c = (net.input(f"{STATE_IN}.{name}", (size,)) for name in "hc")
        h, c = net.lstm(net.join(*inputs), h, c, f"{self.prefix}lstm")
        logits = net.dense(h, outputs, None, self._name("_logits_branch"), "logits")
        value = net.dense(h, 1, None, self._name("_value_branch"), "values")
        net.end_model(logits, value)
        return Model(f"{encoder.kind}, then an LSTM of {size}", logits, value, {"h": h, "c": c})


def flat_size(space: Space) -> int:
    """With discrete parts one-hot."""
    shape = Flatten(space).output_space(space).shape
    assert shape is not None
    return shape[0]


def _parts(space: Space) -> list[Space]:
    return nests.leaves(spaces.structure(space))


def _default_filters(shape: tuple[int, ...], release: Release) -> list[Any]:
    filters = _DEFAULT_FILTERS.get((shape[0], shape[1]))
    if filters is None:
        raise UnsupportedError(
            f"its config names no conv_filters, and Ray {release[0]}.{release[1]}'s default for "
            f"images of {shape} is not known here. Save it with conv_filters written out."
        )
    return filters
