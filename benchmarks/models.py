"""Distance and time on real architectures, beside Keras's own ways."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import gradient_accumulator as ga
from benchmarks import common, gan
from benchmarks.architectures import ARCHITECTURES, TINY, Architecture


def compiled(chosen: Architecture, run: str) -> keras.Model:
    def optimizer() -> keras.Optimizer:
        steps = chosen.steps if run == "built-in" else None
        made = chosen.optimizer(gradient_accumulation_steps=steps)
        return common.densified(made) if run == "large batch" else made

    model = common.fresh(lambda: chosen.build(optimizer))
    if run == "model":
        model = ga.get_accumulator("model", model, steps=chosen.steps)
    elif run == "summed":
        # This trains as the built-in does: batch norm and the loss see a micro-batch.
        options = {"coupled_loss": False, "normalization": "batch"}
        model = ga.get_accumulator("model", model, steps=chosen.steps, **options)
    # A GAN has its own optimizers.
    own = keras.optimizers.SGD() if chosen.loss is None else optimizer()
    model.compile(own, chosen.loss)
    return model


def trainer(
    model: keras.Model, chosen: Architecture, run: str, windows: int = 1, order: int = 1
) -> Callable[[], float]:
    """A function that trains on so many windows, and returns the seconds."""
    samples = chosen.micro_batch * chosen.steps
    data = chosen.data(windows * samples)
    data = keras.tree.map_structure(lambda x: x[::order], data)
    size = samples if run == "large batch" else chosen.micro_batch
    return functools.partial(common.timed_fit, model, **data, batch_size=size)


def trained(model: keras.Model) -> Any:
    values = map(ops.convert_to_numpy, model.trainable_variables)
    return np.concatenate([x.astype("float64").ravel() for x in values])


def reversed_large_batch(chosen: Architecture, model: keras.Model) -> Any:
    """Its weights after one update. The model is then put back as it was."""
    own = getattr(model, "pair", [model.optimizer])
    if not isinstance(model, gan.Gan):
        model.optimizer.build(model.trainable_variables)
    state = [*model.variables, *(v for x in own for v in x.variables)]
    before = [variable.numpy().copy() for variable in state]
    trainer(model, chosen, "large batch", order=-1)()
    found = trained(model)
    for variable, value in zip(state, before, strict=True):
        variable.assign(value)
    return found


def distances_and_times(chosen: Architecture, quick: bool) -> dict[str, Any]:
    names = ["large batch", "built-in", "model"]
    names += ["summed"] * chosen.has_batch_norm
    models = {name: compiled(chosen, name) for name in names}
    start = trained(models["large batch"])
    weights = {"reversed": reversed_large_batch(chosen, models["large batch"])}
    first = {k: common.seconds_of(trainer(x, chosen, k)) for k, x in models.items()}
    weights |= {name: trained(models[name]) for name in ("built-in", "model")}
    goal = trained(models["large batch"])
    distances = {name: common.error(x, goal, start) for name, x in weights.items()}
    runs = {k: trainer(model, chosen, k, chosen.windows) for k, model in models.items()}
    seconds = common.interleaved(runs, *((1, 0) if quick else (3, 20)))
    milliseconds = {
        name: [round(1000 * each / chosen.windows, 1) for each in times]
        for name, times in seconds.items()
    }
    return {"distances": distances, "first": first, "milliseconds": milliseconds}


def measure(model: str, setup: str, quick: bool) -> list[dict[str, Any]]:
    warnings.simplefilter("ignore", ga.InexactWarning)
    return [distances_and_times(TINY if quick else ARCHITECTURES[model], quick)]
