"""A contrastive loop at a batch of 32, in the memory of 4. Set KERAS_BACKEND=torch."""

import keras
import torch
from keras import layers, ops

import gradient_accumulator as ga

encoder = keras.Sequential(
    [keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(4)]
)
encoder = ga.get_accumulator("layer", encoder, micro_batch_size=4)
optimizer = torch.optim.Adam(encoder.parameters())

left, right = torch.randn(2, 32, 6)
for _ in range(3):
    scores = encoder(left, training=True) @ encoder(right, training=True).T
    loss = -ops.mean(ops.diagonal(ops.log_softmax(scores)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss:.4f}")
