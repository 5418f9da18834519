"""The distance from the large batch, for the model strategy and Keras's built-in."""

import contextlib
import tempfile
from functools import partial
from typing import Any

import keras
import numpy as np

import gradient_accumulator as ga
from benchmarks import common

MIRRORED = common.two_replicas() if common.BACKEND == "tensorflow" else None

from benchmarks.cases import CASES, Case  # noqa: E402  After the devices are set.
from benchmarks.programs import PROGRAMS  # noqa: E402


def values(model: keras.Model, case: Case) -> Any:
    is_state = case.compared == "statistics"
    weights = model.non_trainable_weights if is_state else model.trainable_weights
    return np.concatenate([w.numpy().astype("float64").ravel() for w in weights])


def trimmed(case: Case) -> Any:
    """Each batch with its own amount of extra padding."""
    for start in range(0, len(case.data[0]), case.size):
        x, y = (a[start : start + case.size] for a in case.data)
        padding = start // case.size % 3
        yield tuple(np.pad(a, [(0, 0), (0, padding)]) for a in (x, y))


def train(case: Case, way: str) -> tuple[Any, Any]:
    """What is compared, before and after."""
    twist = "" if way == "large" else case.twist
    steps = case.steps if way == "built-in" else None
    make = partial(case.optimizer, gradient_accumulation_steps=steps)
    arguments = [make] * case.takes_optimizer + [twist] * (twist == "bfloat16")
    with MIRRORED.scope() if twist == "mirrored" else contextlib.nullcontext():
        model, optimizer = common.fresh(partial(case.build, *arguments)), make()
        if way == "ours":
            model = ga.get_accumulator("model", model, steps=case.steps, **case.options)
        elif way == "optimizer":
            options = {"steps": case.steps, **case.options}
            optimizer = ga.get_accumulator("optimizer", optimizer, **options)
        model.compile(
            common.densified(optimizer) if way == "large" else optimizer, case.loss
        )
    start, logs = values(model, case), []
    x, y, weight = keras.utils.unpack_x_y_sample_weight(case.data)
    size = case.size * (case.steps if way == "large" else 1)
    for _ in range(2 if case.twist == "resumed" else 1):
        data = {"x": x, "y": y, "sample_weight": weight, "batch_size": size}
        if twist == "trimmed":
            data = {"x": trimmed(case), "steps_per_epoch": len(x) // size}
        used = case.callbacks()
        options = {"epochs": 2 if used else 1, "callbacks": used, "shuffle": False}
        logs += model.fit(**data, **options, verbose=0).history["loss"]
        if twist == "resumed":
            with tempfile.TemporaryDirectory() as folder:
                model.save(f"{folder}/a.keras")
                model = keras.saving.load_model(f"{folder}/a.keras")
    return (
        (0, np.array(logs)) if case.compared == "logs" else (start, values(model, case))
    )


def measure(quick: bool) -> list[dict[str, Any]]:
    rows = []
    cases = [case for case in CASES if MIRRORED or case.twist != "mirrored"]
    for case in [cases[0], PROGRAMS[-1]] if quick else cases + PROGRAMS:
        start, goal = train(case, "large")
        ours = common.error(train(case, "ours")[1], goal, start)
        try:
            built_in: Any = common.error(train(case, "built-in")[1], goal, start)
        except Exception as error:
            built_in = f"raises `{type(error).__name__}`"
        kind = "own code" if any(case is x for x in PROGRAMS) else "stock"
        rows.append(
            {"case": case.name, "kind": kind, "ours": ours, "built_in": built_in}
        )
    return rows
