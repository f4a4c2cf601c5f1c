"""An owner's Keras models."""

import tensorflow as tf
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.recurrent_net import RecurrentNetwork
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

layers = tf.keras.layers


class Plain(TFModelV2):
    def __init__(self, observations, actions, outputs, config, name):
        super().__init__(observations, actions, outputs, config, name)
        self.num_outputs = outputs = outputs or 8  # None under an LSTM
        given = layers.Input(self.shape(observations))
        features = self.trunk(given)
        heads = [layers.Dense(outputs)(features), layers.Dense(1)(features)]
        self.base = tf.keras.Model(given, heads)

    def shape(self, observations):
        return observations.shape

    def trunk(self, x):
        x = layers.LayerNormalization()(layers.Dense(16, activation="swish")(x))
        return layers.Dropout(0.3)(layers.BatchNormalization()(x + layers.Dense(16)(x)))

    def forward(self, batch, state, lengths):
        logits, self.value = self.base(tf.cast(batch["obs"], tf.float32))
        return logits, state

    def value_function(self):
        return tf.reshape(self.value, [-1])


class Picture(Plain):
    def trunk(self, x):
        x = layers.Conv2D(3, 3, strides=2, padding="same")(x / 255 - 0.5)
        return layers.Flatten()(layers.MaxPool2D()(layers.LeakyReLU()(x))[:, ::-1, ..., 1:])


class Masked(Plain):
    def shape(self, observations):
        return (9,)

    def forward(self, batch, state, lengths):
        parts = batch["obs"]
        logits, self.value = self.base(tf.concat([parts["where"], parts["kind"]], 1))
        return logits + tf.maximum(tf.math.log(parts["action_mask"]), tf.float32.min), state


class Gru(RecurrentNetwork):
    def __init__(self, observations, actions, outputs, config, name):
        super().__init__(observations, actions, outputs, config, name)
        given, before = layers.Input((None, 4)), layers.Input((8,))
        lengths = layers.Input((), dtype=tf.int32)
        gru = layers.GRU(8, return_sequences=True, return_state=True)
        features, after = gru(given, mask=tf.sequence_mask(lengths), initial_state=[before])
        heads = [layers.Dense(outputs)(features), layers.Dense(1)(features), after]
        self.base = tf.keras.Model([given, lengths, before], heads)

    def forward_rnn(self, inputs, state, lengths):
        logits, self.value, after = self.base([inputs, lengths, *state])
        return logits, [after]

    def get_initial_state(self):
        import numpy as np

        return [np.full(8, 0.5, np.float32)]

    def value_function(self):
        return tf.reshape(self.value, [-1])


for model in (Plain, Picture, Masked, Gru):
    ModelCatalog.register_custom_model(f"keras_{model.__name__}", model)
