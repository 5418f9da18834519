"""Fine-tunes DistilGPT-2 with LoRA on prompts and answers, and learns only the answers.

Each prompt asks what a function of Python's standard library does, and the answer is
the start of its docstring. The large batch and Keras's own accumulation train on them
too, each in a process of its own and without dropout. The peak is that of the host's
memory, above the loaded model's.

Install with `pip install ".[language]"`. It downloads the model from huggingface.co,
unless `--tiny` asks for a small untrained one.
"""

import argparse
import importlib
import inspect
import multiprocessing
import re
import string
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import keras
import keras_hub
import numpy as np
import psutil

import gradient_accumulator as ga

STEPS, MICRO_BATCH, LENGTH, HELD_OUT = 4, 4, 128, 16
PRESET = "hf://distilbert/distilgpt2"
MODULES = ["inspect", "logging", "operator", "os.path", "re", "shutil", "statistics"]
QUESTION = "Question: what does the function {} of Python do?\nAnswer:"


def pairs() -> list[tuple[str, str]]:
    modules = map(importlib.import_module, MODULES)
    answers = {
        f"{module.__name__}.{name}": " ".join(doc.split("\n\n")[0].split())
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith("_") and (doc := inspect.getdoc(function))
    }
    names = np.random.default_rng(0).permutation(sorted(answers))
    return [(QUESTION.format(name), f" {answers[name]}") for name in names]


def tiny_parts() -> tuple[keras.Model, keras.Layer]:
    symbols = ["<|endoftext|>", "Ġ", "is", *string.ascii_letters, *".,"]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = keras_hub.models.GPT2Tokenizer(vocabulary, merges=["i s"])
    backbone = keras_hub.models.GPT2Backbone(2**13, 1, 2, 16, 32, 0.0, LENGTH)
    return backbone, keras_hub.models.GPT2CausalLMPreprocessor(tokenizer)


def pretrained_parts() -> tuple[keras.Model, keras.Layer]:
    # `GPT2CausalLM.from_preset` would ignore `dropout`.
    backbone = keras_hub.models.GPT2Backbone.from_preset(PRESET, dropout=0.0)
    return backbone, keras_hub.models.GPT2CausalLMPreprocessor.from_preset(PRESET)


def as_arrays(preprocessor: keras.Layer, texts: list[tuple[str, str]]) -> Any:
    """Tokens, their successors, and a weight that is zero for prompts and padding."""
    prepared = preprocessor(["".join(pair) for pair in texts])
    x, y, is_real = keras.tree.map_structure(keras.ops.convert_to_numpy, prepared)
    starts = [[len(preprocessor.tokenizer(prompt))] for prompt, _ in texts]
    return x, y, (is_real & (np.arange(LENGTH) >= starts)).astype("float32")


def compiled(backbone: keras.Model, run: str) -> keras.Model:
    backbone.enable_lora(8)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    if run == "ours":
        model = ga.get_accumulator("model", model, steps=STEPS, trim_padding=True)
    steps = STEPS if run == "built-in" else None
    model.compile(
        # A large epsilon keeps Adam from amplifying the rounding of a tiny gradient.
        keras.optimizers.Adam(0.01, epsilon=1e-3, gradient_accumulation_steps=steps),
        keras.losses.SparseCategoricalCrossentropy(
            from_logits=True, reduction="mean_with_sample_weight"
        ),
        weighted_metrics=[
            keras.metrics.SparseCategoricalCrossentropy("entropy", from_logits=True)
        ],
        sampler="greedy",
    )
    return model


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([v.numpy().ravel() for v in model.trainable_weights])


def peak_of(function: Callable[[], Any]) -> float:
    """By how many MB this process's memory grows while the function runs."""
    memory, done = psutil.Process().memory_info, threading.Event()
    samples = [memory().rss]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(memory().rss)

    threading.Thread(target=watch, daemon=True).start()
    function()
    done.set()
    return (max(samples) - samples[0]) / 2**20


class Result(NamedTuple):
    change: np.ndarray
    peak: float
    # The seconds of each update.
    seconds: np.ndarray
    perplexity: float
    answer: str


def train(run: str, options: argparse.Namespace) -> Result:
    keras.utils.set_random_seed(0)
    backbone, preprocessor = tiny_parts() if options.tiny else pretrained_parts()
    preprocessor.sequence_length, texts = LENGTH, pairs()
    if options.tiny:
        texts = [tuple(re.sub("[^a-zA-Z ]", "", x)[:9] for x in pair) for pair in texts]
    x, y, weight = as_arrays(
        preprocessor, texts[: options.updates * STEPS * MICRO_BATCH]
    )
    model = compiled(backbone, run)
    start, ends = weights(model), [time.perf_counter()]
    batches = 1 if run == "large batch" else STEPS

    def mark(batch: int, logs: dict[str, float]) -> None:
        if (batch + 1) % batches == 0:
            ends.append(time.perf_counter())

    def fit() -> None:
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=mark)
        size = STEPS * MICRO_BATCH // batches
        model.fit(
            x,
            y,
            size,
            sample_weight=weight,
            shuffle=False,
            verbose=0,
            callbacks=[clock],
        )

    peak = peak_of(fit)
    x, y, weight = as_arrays(preprocessor, texts[-HELD_OUT:])
    logs = model.evaluate(
        x, y, MICRO_BATCH, sample_weight=weight, verbose=0, return_dict=True
    )
    model.preprocessor = preprocessor
    speaks = run == "ours" and not options.tiny
    answer = model.generate(texts[-1][0], max_length=48) if speaks else ""
    change = weights(model) - start
    return Result(change, peak, np.diff(ends), np.exp(logs["entropy"]), answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    options, runs = parser.parse_args(), ["large batch", "built-in", "ours"]
    if options.tiny:
        options.updates, runs = 1, runs[::2]
    most = (len(pairs()) - HELD_OUT) // (STEPS * MICRO_BATCH)
    if not 0 < options.updates <= most:
        parser.error(f"--updates must be from 1 to {most}")

    results, spawn = {}, multiprocessing.get_context("spawn")
    for run in runs:
        with ProcessPoolExecutor(1, spawn) as pool:
            results[run] = pool.submit(train, run, options).result()
    goal = results["large batch"].change
    columns = "distance", "peak, MB", "seconds", "last update", "perplexity"
    print(f"{'run':12}" + "".join(f"{name:>12}" for name in columns))
    for run, (change, peak, seconds, perplexity, _) in results.items():
        distance = np.linalg.norm(change - goal) / np.linalg.norm(goal)
        times = f"{seconds.sum():12.0f}{seconds[-1]:12.1f}"
        print(f"{run:12}{distance:12.1e}{peak:12.0f}{times}{perplexity:12.1f}")
    print(repr(results["ours"].answer.strip()))
    if options.tiny and not distance <= 1e-5:
        raise SystemExit("That is not exact.")


if __name__ == "__main__":
    main()
