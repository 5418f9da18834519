"""What the engine says: the costs of a route, and each cause with its remedy."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import keras

from gradient_accumulator._backends.traces import Untraceable

COUPLED_REMEDY = "Use the model strategy, and leave `coupled_loss` at its default."
CHEAPER_NORMS = (
    'These cost nothing, but train another model: `normalization="frozen"` (moving '
    'statistics), "group" (group norm) and "batch" (each micro-batch\'s statistics).'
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


def chunking(width: int) -> str:
    return (
        f"Chunked head: the loss takes its {width:,} outputs for a few positions at a "
        "time, and skips the positions that don't count."
    )


def whole_logits(why: str) -> str:
    return f"The head isn't chunked, so its outputs exist whole: the step {why}."


def remat(
    network: keras.Layer, segments: int, has_bags: bool, why_once: str | None
) -> str:
    line = f"remat: {network.name!r} runs in {segments} segment{'s' * (segments != 1)}"
    line += ", and its bags in slices." if has_bags else "."
    return line + (
        f" {why_once}, so its own code isn't recomputed." if why_once else ""
    )


def remat_by_layers(network: keras.Layer, why: BaseException) -> str:
    return (
        f"remat: the layers that {network.name!r} calls are recomputed one by one, and "
        f"its own code not at all: {why}."
    )


def crossing_devices(why: str) -> str:
    return f"Gradients cross the devices after each micro-batch, as {why}."


def uncompiled_on_processes() -> str:
    return (
        "On several processes of jax, the model strategy must compile the step. "
        "Pass `jit_compile=True` to `compile`, and leave out `run_eagerly`."
    )


def not_summable(model: keras.Model, why: str) -> str:
    return (
        f"The model strategy can't sum `{type(model).__name__}.train_step` over "
        f"micro-batches, as {why}. Leave out `coupled_loss=False`."
    )


def one_batch(model: keras.Model, samples: int) -> str:
    """For code that has failed on a whole window."""
    return (
        f"The model strategy runs `{type(model).__name__}` on each window as one "
        f"batch of {samples} samples, which failed. If it is written for a fixed batch "
        "size, make that the window's: pass batches of that size, and "
        "`micro_batch_size`."
    )


def batch_norm(layers: Iterable[keras.Layer]) -> str:
    return (
        f"Batch normalization ({names(layers)}) normalizes each micro-batch by its own "
        'statistics. Use the model strategy or a sliced layer, with "exact_batch" as '
        'its `normalization`; or "frozen" or "group", which cost nothing but change '
        "what the layer does."
    )


def sweeps(what: str, count: int, depth: int, why: str | None) -> str:
    return (
        f"exact_batch: {count} sweeps {what}, for a depth of {depth} in batch norm "
        "layers." + (f" It can't go level by level, as {why}." if why else "")
    )


def slow_sweeps(times: int, depth: int, why: str) -> str:
    return (
        f"Exact batch norm can't go level by level here, as {why}. At a depth of "
        f"{depth} in batch norm layers, its sweeps would take about {times} times "
        "as long as plain accumulation. Received: normalization=None. Remove that "
        'cause, or pass `normalization="exact_batch"` to `get_accumulator`, which '
        f"sweeps at any cost. {CHEAPER_NORMS}"
    )


def batch_norm_in_vouched_step(model: keras.Model, layers: Iterable[Any]) -> str:
    return (
        f"Batch norm ({names(layers)}) can't be exact where "
        f"`{type(model).__name__}.train_step` is summed over micro-batches. Leave out "
        f"`coupled_loss=False`. {CHEAPER_NORMS}"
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


def reads_padding() -> str:
    return (
        "The batches of a window differ in length, and the loss doesn't ignore the "
        "further padding that the large batch has. (That is taken to be zeros, or the "
        "lowest integer label if one is negative.) Pad them alike. Or give the padding "
        "a sample weight of zero, and return each position's loss from a Keras loss "
        'with `reduction="mean_with_sample_weight"`.'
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


def hidden_output(model: keras.Model, why_no_totals: str | None = None) -> str:
    also = f", and {why_no_totals}" if why_no_totals else ""
    return (
        f"The loss of `{type(model).__name__}` reads a tensor that the forward pass "
        f"has put aside{also}. So it needs the whole window's, where only one "
        "micro-batch's is there. Return that tensor from the model. If the loss is a "
        "mean over samples, you can pass `coupled_loss=False` instead."
    )


def coupled_step(model: keras.Model) -> str:
    return (
        f"The loss in `{type(model).__name__}.train_step` is no mean over samples: it "
        f"sums or couples them, so micro-batches don't add up to it. {COUPLED_REMEDY}"
    )


def other_gradient(model: keras.Model) -> str:
    return (
        f"A layer of {model.name!r} has an `add_loss` or a custom gradient that "
        f"doesn't add up over micro-batches. {COUPLED_REMEDY}"
    )


def coupled_add_loss(layer: keras.Layer) -> str:
    return (
        f"The `add_loss` of the layer {layer.name!r} is neither a mean nor a sum over "
        f"samples. {COUPLED_REMEDY}"
    )


def mixing_layer(layer: keras.Layer) -> str:
    return (
        f"The layer {layer.name!r}, or an operation in it or before it, makes a "
        f"sample's output depend on the rest of its batch. {COUPLED_REMEDY}"
    )


def unpooled_state(layers: Iterable[keras.Layer]) -> str:
    return (
        f"On several replicas, the layer {names(layers)} doesn't pool its state. "
        'Pass `aggregation="mean"` to `add_weight` for each variable that it adds to.'
    )


def declared_inexact(layers: Iterable[keras.Layer]) -> str:
    return (
        f"The layer {names(layers)} says that it gives other results on micro-batches "
        "than on the large batch. Use the model strategy with `coupled_loss=True`."
    )


def changing_state(variables: Iterable[Any]) -> str:
    paths = ", ".join(repr(variable.path) for variable in variables)
    return (
        f"The step changes {paths}, once per micro-batch where the large batch would "
        f"do so once. {COUPLED_REMEDY}"
    )


def own_step(model: keras.Model, is_training: bool) -> str:
    method = "train_step" if is_training else "test_step"
    return f"`{type(model).__name__}` has its own `{method}`"


def unsliceable(why_slice: str, why_not: str) -> str:
    return (
        f"To be exact, the step must run once on each whole window, as {why_slice}. "
        f"But {why_not} If the step makes one update from a mean over samples, you can "
        "pass `coupled_loss=False` instead, which sums it with no check."
    )


def unsliceable_test(why_not: str) -> str:
    return (
        "For the large batch's logs, your `test_step` must run once on each whole "
        f"window. But {why_not} To run it on each batch, pass `validation_batch_size` "
        "to `fit`."
    )


def on_several_devices(is_jax: bool) -> str:
    if is_jax:
        return (
            "that can't be done on several processes of jax. Train in one process, or "
            "move what compares the samples to `compute_loss`."
        )
    return (
        "each replica would then take the loss on its own share. Train on one device, "
        "or return a row for each sample and write the loss for any size of batch."
    )


def micro_batch_on_replicas(is_jax: bool) -> str:
    return (
        "This was raised for one micro-batch. Code that needs the large batch's size "
        f"would have to be sliced, but {on_several_devices(is_jax)}"
    )


def own_step_on_replicas(model: keras.Model, replicas: int) -> str:
    return (
        f"Each of the {replicas} replicas runs `{type(model).__name__}.train_step` on "
        "its share of a window, and their gradients are summed, as in plain Keras. So "
        f"a bare mean counts {replicas} times: take the loss from `compute_loss` or "
        "`tf.nn.compute_average_loss`."
    )


def empty_share(why_slice: str) -> str:
    return (
        f"Each process must run the step on its share of a window, as {why_slice}. But "
        "one has no samples left. Give all of them the same number of batches."
    )


def own_layout() -> str:
    return (
        "The batches of a window are joined, and the result then depends on their "
        "order. So it isn't clear what large batch they stand for: your loader may lay "
        "each one out in its own way, as with two halves or with indices of its rows. "
        "Received: coupled_loss='auto'. Have the loader make the large batches, and "
        "pass `micro_batch_size` in place of `steps`. Or pass `coupled_loss=False` to "
        "take each batch alone, or `coupled_loss=True` to join them as they are."
    )


def only_one_size(samples: int, error: str) -> str:
    return (
        f"it takes only one size of batch, and for {samples} samples it raised "
        f"{error!r}. Write it for the window's size, and pass batches of that size "
        "with `micro_batch_size`."
    )


def stateful_rnn() -> str:
    return (
        "A stateful RNN is built for the size of your batches. So those of a window "
        "run in turn, each from the state that the one before has left."
    )


def unjoinable() -> str:
    return (
        "its batches differ in shape, or hold an array without a row for each sample, "
        "and can't be joined. Pad them to one shape, or pass large batches and "
        "`micro_batch_size` in place of `steps`."
    )


def loss_for_one_size(loss: str, why: str) -> str:
    return (
        f"To be exact, {loss} and the metrics must run on each whole window. But {why} "
        "If it is a mean over samples, you can pass `coupled_loss=False` instead, "
        "which sums it with no check."
    )


def two_passes(loss: str) -> str:
    return (
        f"Totals: {loss} needs its sums over the whole window first. That takes one "
        "more forward pass, and keeps no outputs."
    )


def own_step_on_batches(model: keras.Model) -> str:
    return (
        f"`{type(model).__name__}.train_step` runs on each batch, so all that it does "
        "beside one update from a mean loss comes out differently. Use plain "
        'optimizers, and `get_accumulator("model", model, steps=...)`.'
    )


def unreplayable() -> str:
    return (
        "The model draws random numbers from outside `keras.random`, so sweeps over a "
        "window can't repeat them. Draw them with a `keras.random.SeedGenerator`."
    )


def unequal_micro_batches(how: str) -> str:
    return (
        f"The optimizer gives all micro-batches the same weight, but {how}. "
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


def why_untraceable(error: BaseException) -> str:
    """Keras wraps an error from inside a layer in another, with a longer message."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, Untraceable):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return summary(cause).partition(": ")[2]
    return f"can't be traced ({summary(error)})"


def reads_moved_statistics(layer: keras.Layer) -> str:
    return (
        f"The moving statistics of {layer.name!r} are read after its call in training "
        "has moved them, which exact batch norm can't follow from one layer of a graph "
        "to another. Make both calls in the `call` of one layer of your own."
    )


def irregular_calls(layer: keras.Operation) -> str:
    return (
        f"The calls of batch norm or `add_loss` at {layer.name!r} changed from one "
        "micro-batch to the next, so they can't be matched up. Make the same calls for "
        "every batch, and call `compile` again after a change such as freezing a layer."
    )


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


def second_pass_differs(name: str) -> str:
    return (
        f"{name!r} runs again for its gradient, but gave other results "
        "the second time. Something that it reads has been written in place since, "
        "such as an array or a buffer. Pass that value as an argument of the call, or "
        "keep it in a variable from `add_weight`."
    )


def _inner_gradient(name: str) -> str:
    return (
        f"The step takes a gradient at a result of {name!r} from which another of its "
        "results is made, so that network must be sliced in parts."
    )


def late_inner_gradient(name: str) -> str:
    return (
        f"{_inner_gradient(name)} That showed only after an update. Call the layers "
        "before and after that result from the step itself."
    )


def inner_gradient_in_graph(name: str) -> str:
    return (
        f"{_inner_gradient(name)} In a graph without XLA, TensorFlow may update a "
        "weight before such a pass has read it, so even the large batch's vary from "
        "run to run. Pass `jit_compile=True` or `run_eagerly=True` to `compile`."
    )
