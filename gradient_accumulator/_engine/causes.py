"""What makes a run inexact, each with its remedy."""

from collections.abc import Iterable
from typing import Any

import keras

from gradient_accumulator._keras.losses import function_of, option_of

COUPLED_REMEDY = "Use the model strategy with `coupled_loss=True`."


def names(layers: Iterable[Any]) -> str:
    distinct = list(dict.fromkeys(repr(layer.name) for layer in layers))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more


def batch_norm(layers: Iterable[keras.Layer]) -> str:
    return (
        f"Batch normalization ({names(layers)}) normalizes each micro-batch by its own "
        'statistics. Use the model strategy with `normalization="exact_batch"`; or '
        '"frozen" or "group", which cost nothing but change what the layer does.'
    )


def coupled_loss(loss: keras.Loss) -> str:
    return (
        f"The loss {loss.name!r} couples the samples of a batch, or reduces them in a "
        f"way of its own, so micro-batches don't add up to it. {COUPLED_REMEDY}"
    )


def coupled_method(model: keras.Model, is_train_step: bool) -> str:
    method = "train_step" if is_train_step else "compute_loss"
    move = "Move the loss to `compute_loss` and drop `train_step`. " * is_train_step
    return (
        f"The loss in `{type(model).__name__}.{method}` is no mean over samples: it "
        "sums or couples them, so micro-batches don't add up to it. "
        f"{move}{COUPLED_REMEDY}"
    )


def coupled_add_loss(layer: keras.Layer) -> str:
    return (
        f"The `add_loss` of the layer {layer.name!r} is neither a mean nor a sum over "
        "samples. Return what it needs as an output of the model, and compute it in "
        f"the loss. {COUPLED_REMEDY}"
    )


def mixing_layer(layer: keras.Layer) -> str:
    return (
        f"The layer {layer.name!r}, or an operation that feeds it, makes a sample's "
        "output depend on the rest of its batch. If it normalizes, use Keras's batch "
        'norm with `normalization="exact_batch"`. If it compares samples, move it into '
        "the loss and pass `coupled_loss=True`."
    )


def changing_state(variables: Iterable[Any]) -> str:
    paths = ", ".join(repr(variable.path) for variable in variables)
    return (
        f"The forward pass changes {paths}, once per micro-batch where the large batch "
        "would do so once. Freeze that state, or update it from a callback."
    )


def unreplayable() -> str:
    return (
        "The model draws random numbers from outside `keras.random`, so sweeps over a "
        "window can't repeat them. Draw them with a `keras.random.SeedGenerator`."
    )


def unequal_micro_batches(how: str) -> str:
    return (
        f"The optimizer strategy gives all micro-batches the same weight, but {how}. "
        "Use the model strategy, or pass `weight=` to `apply` in a loop of your own."
    )


def unequal_sizes() -> str:
    return unequal_micro_batches("their sizes differ")


def own_counts(loss: keras.Loss) -> str:
    how = f"the loss {loss.name!r} divides each by its own count"
    return unequal_micro_batches(how)


def other_reduction(loss: keras.Loss, sums: bool) -> str:
    verb, reduction = ("sums", "sum") if sums else ("averages", "mean")
    return (
        f"The loss {loss.name!r} {verb} over its samples, and the optimizer doesn't "
        f'over micro-batches. Pass `reduction="{reduction}"`, or use the model '
        "strategy."
    )


def is_known_to_couple(loss: keras.Loss, rank: int | None = None) -> bool:
    """Whether this is one of Keras's losses, set to reduce over the batch axis."""
    function = function_of(loss)
    function = getattr(function, "func", function)
    if function in (keras.losses.dice, keras.losses.tversky):
        axis = option_of(loss, "axis")
        axes = keras.tree.flatten(axis)
        return axis is None or 0 in axes or (rank is not None and -rank in axes)
    return function is keras.losses.circle


def is_stock(loss: keras.Loss) -> bool:
    function = function_of(loss)
    modules = [type(loss).__module__, getattr(function or loss, "__module__", "")]
    return all(module.startswith("keras.") for module in modules)
