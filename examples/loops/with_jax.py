"""A contrastive loop at a batch of 32, in the memory of 4. Set KERAS_BACKEND=jax."""

import jax
import keras
from keras import layers, ops

import gradient_accumulator as ga

encoder = keras.Sequential(
    [keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(4)]
)
encoder = ga.get_accumulator("layer", encoder, micro_batch_size=4)
optimizer = keras.optimizers.Adam()
optimizer.build(encoder.trainable_variables)


def contrastive(weights, state, left, right):
    left, state = encoder.stateless_call(weights, state, left, training=True)
    right, state = encoder.stateless_call(weights, state, right, training=True)
    return -ops.mean(ops.diagonal(ops.log_softmax(left @ right.T))), state


@jax.jit
def step(weights, state, slots, batch):
    differentiate = jax.value_and_grad(contrastive, has_aux=True)
    (loss, state), gradients = differentiate(weights, state, *batch)
    weights, slots = optimizer.stateless_apply(slots, gradients, weights)
    return loss, (weights, state, slots)


groups = (
    encoder.trainable_variables,
    encoder.non_trainable_variables,
    optimizer.variables,
)
values = [[variable.value for variable in group] for group in groups]
batch = jax.random.normal(jax.random.key(0), (2, 32, 6))
for _ in range(3):
    loss, values = step(*values, batch)
    print(f"{loss:.4f}")
