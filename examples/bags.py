"""Finds the bags of handwritten digits that hold a nine, by attention pooling.

Only a bag has a label, as a slide of tissue does, and bags differ in size. With
`remat=True` each goes through the encoder in slices. The data is scikit-learn's bundled
copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

import gradient_accumulator as ga

STEPS, SIZES, TRAINING_DIGITS = 8, (32, 48, 64), 1400
Bag = tuple[np.ndarray, np.ndarray]


def network() -> keras.Model:
    keras.utils.set_random_seed(0)
    encoder = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(16, 3, activation="tanh"),
            layers.Conv2D(16, 3, activation="tanh"),
            layers.Flatten(),
            layers.Dense(32, activation="tanh"),
        ]
    )
    bags = keras.Input((None, 8, 8, 1))
    digits = layers.TimeDistributed(encoder)(bags)
    scores = layers.Dense(1, use_bias=False)(layers.Dense(16, "tanh")(digits))
    attention = layers.Softmax(axis=1, name="attention")(scores)
    return keras.Model(bags, layers.Dense(1)(ops.sum(attention * digits, axis=1)))


def make_bags(
    images: np.ndarray, is_nine: np.ndarray, count: int
) -> tuple[list[Bag], list[np.ndarray]]:
    """Each bag as a batch of one, and where its nines are. Every other bag has four."""
    draw, bags, places = np.random.default_rng(0), [], []
    for index in range(count):
        size, nines = draw.choice(SIZES), 4 * (index % 2)
        chosen = [
            *draw.choice(np.flatnonzero(is_nine), nines),
            *draw.choice(np.flatnonzero(~is_nine), size - nines),
        ]
        draw.shuffle(chosen)
        bags.append((images[chosen][None], np.array([[index % 2]], "float32")))
        places.append(is_nine[chosen])
    return bags, places


def train(bags: list[Bag], remat: bool) -> keras.Model:
    model = ga.get_accumulator("model", network(), steps=STEPS, remat=remat)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3, epsilon=1e-4), loss)
    model.fit(
        (bag for bag in bags), steps_per_epoch=len(bags), shuffle=False, verbose=0
    )
    return model


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([array.ravel() for array in model.get_weights()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bags", type=int, default=800, help="how many to train on")
    count = parser.parse_args().bags
    digits = load_digits()
    images, is_nine = digits.images[..., None].astype("f") / 16, digits.target == 9
    bags, _ = make_bags(images[:TRAINING_DIGITS], is_nine[:TRAINING_DIGITS], count)
    tests, places = make_bags(images[TRAINING_DIGITS:], is_nine[TRAINING_DIGITS:], 40)

    model, goal = train(bags, remat=True), weights(train(bags, remat=False))
    moved = np.linalg.norm(goal - weights(network()))
    distance = np.linalg.norm(weights(model) - goal) / moved
    print(f"Distance from the run without remat: {distance:.1e}")

    outputs = [model.output, model.get_layer("attention").output]
    explained = keras.Model(model.input, outputs)
    are_right, looks_at_nine = [], []
    for (bag, label), nines in zip(tests, places, strict=True):
        logit, attention = map(ops.convert_to_numpy, explained(bag))
        are_right.append((logit.item() > 0) == label.item())
        if nines.any():
            looks_at_nine.append(nines[attention.argmax()])
    print(f"Accuracy on new bags: {np.mean(are_right):.2f}")
    print(f"A nine gets the most attention in: {np.mean(looks_at_nine):.2f}")


if __name__ == "__main__":
    main()
