"""Tries the engine's hooks on tiny inputs, to see that Keras still goes through them.

In a model of the user's, a hook that is never called may just have had nothing to do.
"""

import keras
from keras import ops

from gradient_accumulator._keras import batch_norm, losses, random
from gradient_accumulator._keras.guards import changed
from gradient_accumulator._keras.patching import call_with
from gradient_accumulator._keras.variables import Sandbox, state_variable


def check_hooks(with_logits: bool) -> None:
    x, variable = ops.ones((1, 1)), state_variable((1, 1), "float32", "probe")
    with Sandbox([(variable, x)]):
        if not variable.value:
            raise changed("a variable was read without `get_current_value`")
    if with_logits and not hasattr(keras.activations.sigmoid(x), "_keras_logits"):
        raise changed("`_keras_logits` is gone")

    def run() -> None:
        keras.losses.MeanAbsoluteError()(x, x)
        keras.layers.ActivityRegularization(1.0, name="probe", dtype="float32")(x)
        keras.layers.BatchNormalization(name="probe")(x, training=True)
        keras.random.dropout(x, 0.5, seed=0)

    hooks = [
        losses.on_term(lambda _, value: value),
        losses.on_loss(lambda *_: None),
        losses.on_add_loss(lambda _, value: value),
        batch_norm.on_training_call(lambda _, inputs, mask: inputs),
        losses.as_on_one_device()[0],
        random.no_randomness()[0],
    ]
    call_with([hook._replace(must_run=True) for hook in hooks], run)
