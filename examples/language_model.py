"""Fine-tunes DistilGPT-2 with LoRA on raw strings, skipping their padding.

The strings are the sentences of Python's language reference, which comes with Python.
Keras's own accumulation and the large batch train on them too, all without dropout.
Install with `pip install ".[language]"`. It downloads the model from huggingface.co,
unless `--tiny` asks for a small untrained one.
"""

import argparse
import re
import string
import time
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np

import gradient_accumulator as ga

STEPS, MICRO_BATCH, LENGTH, HELD_OUT = 4, 8, 128, 32
PRESET, PROMPT = "hf://distilbert/distilgpt2", "If the exception is"


def sentences() -> list[str]:
    """Those of the running text, without its headings, tables and indented code."""
    paragraphs = (x for topic in topics.values() for x in topic.split("\n\n"))
    prose = (" ".join(x.split()) for x in paragraphs if re.match(r"[A-Z].*\n[a-z]", x))
    found = {x for text in prose for x in re.split(r"(?<=\.) (?=[A-Z])", text)}
    whole = sorted(x for x in found if x.endswith("."))
    return np.random.default_rng(0).permutation(whole).tolist()


def tiny_parts() -> tuple[keras.Model, keras.Layer]:
    symbols = ["<|endoftext|>", "Ġ", "is", *string.ascii_letters, *".,"]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = keras_hub.models.GPT2Tokenizer(vocabulary, merges=["i s"])
    backbone = keras_hub.models.GPT2Backbone(len(symbols), 1, 2, 16, 32, 0.0, LENGTH)
    return backbone, keras_hub.models.GPT2CausalLMPreprocessor(tokenizer)


def pretrained_parts() -> tuple[keras.Model, keras.Layer]:
    # `GPT2CausalLM.from_preset` would ignore `dropout`.
    backbone = keras_hub.models.GPT2Backbone.from_preset(PRESET, dropout=0.0)
    return backbone, keras_hub.models.GPT2CausalLMPreprocessor.from_preset(PRESET)


def load(run: str, options: argparse.Namespace) -> keras.Model:
    keras.utils.set_random_seed(0)
    backbone, preprocessor = tiny_parts() if options.tiny else pretrained_parts()
    preprocessor.sequence_length = LENGTH
    backbone.enable_lora(8)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
    if run == "trimmed":
        model = ga.get_accumulator("model", model, steps=STEPS, trim_padding=True)
    # Under Keras's own accumulation, a schedule counts batches and not updates.
    decay_steps = options.updates * (STEPS if run == "built-in" else 1)
    # A large epsilon keeps Adam from amplifying the rounding of a near-zero gradient.
    optimizer = keras.optimizers.Adam(
        keras.optimizers.schedules.CosineDecay(0.01, decay_steps),
        epsilon=1e-3,
        gradient_accumulation_steps=STEPS if run == "built-in" else None,
    )
    model.compile(
        optimizer,
        keras.losses.SparseCategoricalCrossentropy(
            from_logits=True, reduction="mean_with_sample_weight"
        ),
        weighted_metrics=[
            keras.metrics.SparseCategoricalCrossentropy(from_logits=True)
        ],
        sampler=keras_hub.samplers.TopKSampler(5, seed=0),
    )
    return model


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([v.numpy().ravel() for v in model.trainable_weights])


def perplexity(model: keras.Model, texts: list[str]) -> float:
    logs = model.evaluate(texts, batch_size=MICRO_BATCH, verbose=0, return_dict=True)
    return float(np.exp(logs["sparse_categorical_crossentropy"]))


def train(model: keras.Model, texts: list[str], batches: int) -> tuple[float, float]:
    """Returns the seconds that it all took, and those of the median update."""
    ends: list[float] = []

    def mark(batch: int, logs: dict[str, float]) -> None:
        if (batch + 1) % batches == 0:
            ends.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=mark)
    start, size = time.perf_counter(), STEPS * MICRO_BATCH // batches
    model.fit(texts, batch_size=size, shuffle=False, verbose=0, callbacks=[clock])
    return time.perf_counter() - start, float(np.median(np.diff([start, *ends])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    options, texts = parser.parse_args(), sentences()
    runs = ["large batch", "built-in", "trimmed"]
    if options.tiny:
        options.updates, runs = 1, runs[::2]
        texts = [re.sub("[^a-zA-Z ]", "", text)[:12] for text in texts]
    texts, held_out = texts[:-HELD_OUT], texts[-HELD_OUT:]
    if not 0 < options.updates <= (most := len(texts) // (STEPS * MICRO_BATCH)):
        parser.error(f"--updates must be from 1 to {most}")
    texts = texts[: options.updates * STEPS * MICRO_BATCH]

    goal = None
    print(
        f"{'run':12}{'distance':>10}{'seconds':>9}{'an update':>11}{'perplexity':>12}"
    )
    for run in runs:
        model = load(run, options)
        if goal is None:
            print(f"{'untrained':42}{perplexity(model, held_out):12.1f}")
        start = weights(model)
        seconds, each = train(model, texts, 1 if run == "large batch" else STEPS)
        change = weights(model) - start
        goal = change if goal is None else goal
        distance = np.linalg.norm(change - goal) / np.linalg.norm(goal)
        after = perplexity(model, held_out)
        print(f"{run:12}{distance:10.1e}{seconds:9.0f}{each:11.1f}{after:12.1f}")
    print(repr(model.generate(PROMPT, max_length=20 if options.tiny else 40)))
    if options.tiny and not distance <= 1e-5:
        raise SystemExit("That is not exact.")


if __name__ == "__main__":
    main()
