"""What the engine says: the costs of a route, and each cause with its remedy."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import keras

COUPLED_REMEDY = "Use the model strategy with `coupled_loss=True`."
SLICING_REMEDY = (
    "Use the model strategy with `coupled_loss=True`, on one device. If batches can't "
    "be joined, pass large ones and `micro_batch_size` in place of `steps`."
)


def names(layers: Iterable[Any]) -> str:
    distinct = list(dict.fromkeys(repr(layer.name) for layer in layers))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more


def slicing(reasons: list[str], samples: int, size: int, kept: int) -> str:
    why = "; ".join(reasons[:3] + ["and so on"] * (len(reasons) > 3))
    return (
        f"Slicing: {why}. That runs on each window of {samples} samples, and all else "
        f"on {size} at a time, which keeps {kept / 2**20:.1f} MB of outputs."
    )


def caching(why: str, kept: int) -> str:
    return (
        f"Caching: {why}, so it runs on each whole window. That takes one more forward "
        f"pass, and keeps {kept / 2**20:.1f} MB of outputs."
    )


def summing_beyond_budget(budget: int) -> str:
    return (
        f"Summing: slicing would keep over {budget // 2**20} MB of outputs, so the "
        "step runs on each micro-batch. That is exact only for a mean or a sum over "
        "samples. To slice all the same, pass `coupled_loss=True`."
    )


def spot_checking(loss: str, budget: int) -> str:
    return (
        f"Summing: a window's outputs take over {budget // 2**20} MB, so {loss} is "
        "checked on only a few samples of each. To take it on whole windows, pass "
        "`coupled_loss=True`."
    )


def crossing_devices(why: str) -> str:
    return f"Gradients cross the devices after each micro-batch, as {why}."


def own_step_on_replicas(model: keras.Model) -> str:
    return (
        f"`coupled_loss=True` runs `{type(model).__name__}.train_step` once on the "
        "whole window, which can't be done on several replicas. Train on one device, "
        "or move the loss to `compute_loss` and drop `train_step`."
    )


def own_step_on_processes(model: keras.Model) -> str:
    return (
        f"`{type(model).__name__}.train_step` must run once on the whole window to be "
        "exact, which can't be done on several processes. Move the loss to "
        "`compute_loss` and drop `train_step`. If the step makes one update from a "
        "mean over samples, you can pass `coupled_loss=False` instead."
    )


def uncompiled_on_processes() -> str:
    return (
        "On several processes of jax, the model strategy must compile the step. "
        "Pass `jit_compile=True` to `compile`, and leave out `run_eagerly`."
    )


def not_summable(model: keras.Model, why: str, remedy: str) -> str:
    return (
        f"The model strategy can't sum `{type(model).__name__}.train_step` over "
        f"micro-batches, as {why}. {remedy}"
    )


def one_batch(model: keras.Model, samples: int) -> str:
    """For code that has failed on a whole window."""
    return (
        f"The model strategy runs `{type(model).__name__}` on each window as one "
        f"batch of {samples} samples, which failed. If it is written for a fixed batch "
        "size, make that the window's: pass batches of that size, and "
        "`micro_batch_size`."
    )


def out_of_memory_at_one() -> str:
    return (
        '`micro_batch_size="auto"` ran out of memory even at micro-batch size 1. Use '
        "mixed precision, smaller inputs, `keras.RematScope`, or a smaller model."
    )


def batch_norm(layers: Iterable[keras.Layer]) -> str:
    return (
        f"Batch normalization ({names(layers)}) normalizes each micro-batch by its own "
        'statistics. Pass `normalization="exact_batch"` to the model strategy or to a '
        'sliced layer; or "frozen" or "group", which cost nothing but change what the '
        "layer does."
    )


def batch_norm_of_share(layers: Iterable[keras.Layer]) -> str:
    return (
        f"In a sliced layer, batch normalization ({names(layers)}) sees only its own "
        "replica's samples. For the statistics of all, leave the layer whole, and pass "
        '`normalization="exact_batch"` and `micro_batch_size` to the model strategy.'
    )


def coupled_loss(loss: keras.Loss) -> str:
    return (
        f"The loss {loss.name!r} couples the samples of a batch, or reduces them in a "
        f"way of its own, so micro-batches don't add up to it. {COUPLED_REMEDY}"
    )


def no_mean(loss: str) -> str:
    return (
        f"In this model, {loss} is no mean over samples: it sums or couples them, so "
        f"micro-batches don't add up to it. {COUPLED_REMEDY}"
    )


def summed_loss(loss: str, why: str) -> str:
    return (
        f"Micro-batches don't add up to {loss}, and {why}. If it is a mean over "
        "unmasked tokens, let Keras divide, which keeps nothing: return each token's "
        'loss from a Keras loss with `reduction="mean_with_sample_weight"`, and pass '
        "the mask as sample weights; or use `SparseCategoricalCrossentropy("
        "ignore_class=...)`. Otherwise pass `coupled_loss=True`, which keeps them."
    )


def reads_padding() -> str:
    return (
        "The batches of a window differ in length, and the loss doesn't ignore the "
        "further padding that the large batch has. (That is taken to be zeros, or the "
        "lowest integer label if one is negative.) Pad them alike. Or give the padding "
        "a sample weight of zero, and return each position's loss from a Keras loss "
        'with `reduction="mean_with_sample_weight"`.'
    )


def batch_metric(name: str) -> str:
    return (
        f"The metric {name!r} is no mean over samples, and is averaged over "
        "micro-batches. That changes no weight. Have it return a value for each "
        "sample, or pass `coupled_loss=True`, which keeps the window's outputs."
    )


def other_log(name: str, value: Any, wanted: Any) -> str:
    return (
        f"The log {name!r} is {value}, where the large batch's is {wanted}, as it "
        "depends on how the samples are cut into batches. That changes no weight. Pass "
        "`coupled_loss=True`, which takes it on all of a window's outputs."
    )


def overflow(loss_scale: float) -> str:
    return (
        f"At a loss scale of {loss_scale:g}, a micro-batch's gradient overflows and "
        "the large batch's doesn't, so an update is dropped. A dynamic scaler then "
        "lowers its scale, and goes on. To drop none, use larger micro-batches, "
        "bfloat16, or a `LossScaleOptimizer` with a lower `initial_scale`."
    )


def network_reads_padding() -> str:
    return (
        "The batches of a window differ in shape, and the model doesn't ignore the "
        "further padding that the large batch has. Pad them alike, or mask the padding."
    )


def unchecked(model: keras.Model, error: Exception) -> str:
    return (
        f"The loss or metrics of `{type(model).__name__}` can't be checked to add up "
        "over micro-batches. Use Keras's own, or pass large batches with "
        "`micro_batch_size` and `coupled_loss=True`. On a few joined samples, the "
        f"error was: {textwrap.shorten(str(error), 300)}"
    )


def hidden_output(model: keras.Model) -> str:
    return (
        f"The loss of `{type(model).__name__}` needs the whole window, but reads a "
        "tensor that the forward pass has put aside, so that only one micro-batch's is "
        "there. Return that tensor from the model, and pass `coupled_loss=True`."
    )


def coupled_step(model: keras.Model) -> str:
    return (
        f"The loss in `{type(model).__name__}.train_step` is no mean over samples: it "
        f"sums or couples them, so micro-batches don't add up to it. {SLICING_REMEDY}"
    )


def other_gradient(model: keras.Model) -> str:
    return (
        f"A layer of {model.name!r} has an `add_loss` or a custom gradient that "
        f"doesn't add up over micro-batches. {SLICING_REMEDY}"
    )


def summed_obstacle(model: keras.Model, reason: str) -> str:
    return (
        f"A layer of {model.name!r} {reason}, so micro-batches don't add up to the "
        f"large batch. {SLICING_REMEDY}"
    )


def coupled_add_loss(layer: keras.Layer) -> str:
    return (
        f"The `add_loss` of the layer {layer.name!r} is neither a mean nor a sum over "
        f"samples. {SLICING_REMEDY}"
    )


def mixing_layer(layer: keras.Layer) -> str:
    return (
        f"The layer {layer.name!r}, or an operation in it or before it, makes a "
        f"sample's output depend on the rest of its batch. {SLICING_REMEDY}"
    )


def unpooled_state(layers: Iterable[keras.Layer]) -> str:
    return (
        f"On several replicas, the layer {names(layers)} doesn't pool its state. "
        'Pass `aggregation="mean"` to `add_weight` for each variable that it adds to.'
    )


def declared_inexact(layers: Iterable[keras.Layer]) -> str:
    return (
        f"The layer {names(layers)} says that it gives other results on micro-batches "
        f"than on the large batch. {COUPLED_REMEDY}"
    )


def changing_state(variables: Iterable[Any]) -> str:
    paths = ", ".join(repr(variable.path) for variable in variables)
    return (
        f"The step changes {paths}, once per micro-batch where the large batch would "
        f"do so once. {SLICING_REMEDY}"
    )


def fixed_batch_size(model: keras.Model, error: str) -> str:
    return (
        f"`{type(model).__name__}` takes only one size of batch, it seems, so its own "
        "code can't be checked to add up over micro-batches. Write it for the large "
        "batch, and pass batches of that size with `micro_batch_size`. At another "
        f"size, it raised: {textwrap.shorten(error, 300)}"
    )


def unjoinable(model: keras.Model) -> str:
    return (
        f"`{type(model).__name__}` needs each window as one batch, but its batches "
        "differ in shape, or hold an array without a row for each sample, and can't be "
        "joined. Pad them to one shape, or pass large batches and `micro_batch_size` "
        "in place of `steps`."
    )


def uncuttable(model: keras.Model) -> str:
    return (
        f"The arrays of a batch differ in length, so `{type(model).__name__}`'s own "
        "losses can't be checked to add up over micro-batches, and are taken for "
        "means. Give each array one row for each sample, padded if need be."
    )


def own_step_on_batches(model: keras.Model) -> str:
    return (
        f"`{type(model).__name__}.train_step` runs on each batch, so all that it does "
        "beside one update from a mean loss comes out differently. Use plain "
        'optimizers, and `get_accumulator("model", model, steps=...)`.'
    )


def unchecked_by_optimizer(what: str) -> str:
    return (
        f"The optimizer strategy can't check that {what} adds up over micro-batches, "
        "as only a plain mean does. The model strategy can: use "
        '`get_accumulator("model", model, steps=...)` with a plain optimizer.'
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


def summary(error: BaseException) -> str:
    """The error on one line, without what Keras adds to one from inside a layer."""
    message = str(error).partition("Arguments received by")[0]
    message = re.sub(r"Exception encountered when calling .*|\x1b\[\d+m", "", message)
    return textwrap.shorten(f"{type(error).__name__}: {message}", 200)


def short_epochs(batches: int, steps: int) -> str:
    return (
        f"With steps_per_epoch={batches}, each epoch ends its window before it has "
        f"steps={steps} batches. `steps_per_epoch` counts batches, and not updates: "
        f"pass {batches * steps} for {batches} updates an epoch."
    )


def rematerialized_graph() -> str:
    return (
        "Keras runs a model that was made in a `RematScope` again in inference mode, "
        "which gives batch norm a wrong gradient even in the large batch. Make only "
        "the layers inside the scope, and the model outside it."
    )
