"""Watches what Keras does with a prediction: its losses, and its metrics."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from gradient_accumulator._keras.guards import changed, imported, private, set_private
from gradient_accumulator._keras.patching import Hook, before_method, defining
from gradient_accumulator._keras.saving import config_of
from gradient_accumulator._kernel import Tensor

_module = imported("losses.loss")
_FunctionWrapper = imported("losses.losses:LossFunctionWrapper")
get_mask = imported("backend.common.masking:get_keras_mask")
set_mask = imported("backend.common.masking:set_keras_mask")


class Term(NamedTuple):
    """One call of a Keras loss, as its reduction sees it."""

    values: Tensor
    sample_weight: Tensor | None
    mask: Tensor | None
    reduction: str
    # The share of its positions that is left, if its padding has been cut off.
    share: Tensor | None = None

    @property
    def is_weighted(self) -> bool:
        """Whether the data's values decide the denominator, not just their shape."""
        by_weight = self.reduction == "mean_with_sample_weight"
        return self.mask is not None or (by_weight and self.sample_weight is not None)

    def denominator(self, samples: Tensor, dtype: str) -> Tensor:
        """What Keras divides by. A loss that reduced itself counts as a mean."""
        if self.is_weighted and self.reduction == "mean_with_sample_weight":
            apply_mask = private(_module, "apply_mask")
            weights = apply_mask(self.sample_weight, self.mask, dtype, self.reduction)
            return ops.sum(ops.cast(weights, dtype))
        if self.mask is not None:
            return ops.sum(ops.cast(self.mask, dtype))
        size = ops.size(self.values) if len(self.values.shape) else samples
        size = ops.cast(size, dtype)
        return size if self.share is None else size / ops.cast(self.share, dtype)


def on_term(handler: Callable[[Term, Tensor], Tensor]) -> Hook:
    """Passes every reduced loss through `handler(term, value)`."""

    def reduce(original: Any, values: Tensor, *args: Any, **options: Any) -> Tensor:
        if args or not options.keys() >= {"sample_weight", "mask", "reduction"}:
            raise changed("`reduce_weighted_values` gets other arguments")
        value = original(values, **options)
        if options["reduction"] in (None, "none"):
            return value
        fields = (options[field] for field in Term._fields[1:4])
        term = Term(ops.convert_to_tensor(values), *fields)
        # Keras leaves the losses of an empty batch unreduced.
        return handler(term, ops.sum(value) if len(value.shape) else value)

    return Hook(_module, "reduce_weighted_values", reduce).outside_jit()


def plain_reductions() -> Hook:
    """Writes two of Keras's reductions without their detours, to the same value.

    Keras multiplies a loss that reduced itself by each weight, and then reduces again.
    Under a mask, it multiplies by the number of positions, and then divides by that.
    """

    def reduce(original: Any, values: Tensor, **options: Any) -> Tensor:
        mask, weight = options.get("mask"), options.get("sample_weight")
        like = weight if mask is None else mask
        if like is None:
            return original(values, **options)
        if not len(ops.shape(values)):
            ones = ops.ones_like(like, options.get("dtype"))
            factor = reduce(original, ones, **options)
            return ops.cast(values, factor.dtype) * factor
        is_mean = options.get("reduction") in ("mean", "sum_over_batch_size")
        if mask is None or not is_mean or len(values.shape) != len(mask.shape):
            return original(values, **options)
        total = original(values, **options | {"reduction": "sum"})
        return ops.divide_no_nan(total, ops.sum(ops.cast(mask, total.dtype)))

    return Hook(_module, "reduce_weighted_values", reduce)


def no_update(metric: keras.Metric) -> Hook:
    return Hook(metric, "update_state", lambda *_, **__: None)


def on_loss(handler: Callable[[keras.Loss, Tensor, Tensor], None]) -> Hook:
    """Calls `handler(loss, y_true, y_pred)` after every call of a Keras loss.

    One that calls another thus comes second, as its term does.
    """

    def call(
        original: Any, loss: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        value = original(loss, y_true, y_pred, *args, **kwargs)
        handler(loss, y_true, y_pred)
        return value

    return Hook(keras.Loss, "__call__", call).outside_jit()


def on_add_loss(handler: Callable[[keras.Layer, Tensor], Tensor]) -> Hook:
    """Passes every `add_loss` through `handler(layer, value)`."""

    def add_loss(original: Any, layer: keras.Layer, loss: Any) -> None:
        original(layer, [handler(layer, value) for value in tree.flatten(loss)])

    return Hook(keras.Layer, "add_loss", add_loss)


def instead_of_add_loss(handler: Callable[[keras.Layer, Any], None]) -> Hook:
    return Hook(keras.Layer, "add_loss", lambda _, layer, loss: handler(layer, loss))


def clear_added_losses(model: keras.Layer) -> None:
    private(model, "_clear_losses")()


@contextlib.contextmanager
def added_losses(model: keras.Model, added: Any, is_frozen: bool) -> Iterator[None]:
    """Has each layer hold its values in `added`, a list of pairs, as after a call.

    If `is_frozen`, only `model.losses` has them, and nothing changes that list.
    """
    clear_added_losses(model)
    for layer, values in added:
        keras.Layer.add_loss(layer, values)
    try:
        if is_frozen and (fixed := list(model.losses)):
            clear_added_losses(model)
            set_private(model, "_losses_override", fixed)
            if [*map(id, model.losses)] != [*map(id, fixed)]:
                raise changed("it no longer reads `_losses_override`")
        yield
    finally:
        vars(model).get("_losses_override", []).clear()
        clear_added_losses(model)


def as_on_one_device() -> list[Hook]:
    """Stops Keras from dividing losses by the number of replicas."""
    names = ("scale_loss_for_distribution", "unscale_loss_for_distribution")
    return [Hook(_module, name, lambda _, value: value) for name in names]


def function_of(loss: keras.Loss) -> Any:
    """The function that a loss wraps, or None."""
    return private(loss, "fn") if isinstance(loss, _FunctionWrapper) else None


def option_of(loss: keras.Loss, name: str) -> Any:
    """An argument of the stock loss class that `loss` is or extends, or None."""
    stock = (cls for cls in type(loss).__mro__ if cls.__module__.startswith("keras."))
    cls: Any = next(stock)
    # The config of a wrapped function would have to serialize that function.
    return None if cls is _FunctionWrapper else config_of(loss, cls).get(name)


def has_mask(y_pred: Any) -> bool:
    return any(get_mask(x) is not None for x in tree.flatten(y_pred) if x is not None)


def get_logits(output: Tensor) -> Tensor | None:
    """The input of the softmax or sigmoid that Keras has made this output with."""
    return getattr(output, "_keras_logits", None)


def set_logits(output: Tensor, logits: Tensor | None) -> None:
    if logits is None:
        output.__dict__.pop("_keras_logits", None)
    else:
        output._keras_logits = logits


def function_of_metric(metric: keras.Metric) -> Any:
    """The function that a metric averages, or None."""
    is_wrapper = isinstance(metric, keras.metrics.MeanMetricWrapper)
    return private(metric, "_fn") if is_wrapper else None


def instead_of_mean(handler: Callable[[keras.Metric, Tensor, Any], None]) -> Hook:
    """Has `handler(metric, values, weight)` stand in for each update of a `Mean`."""

    def update(_: Any, metric: Any, values: Any, sample_weight: Any = None) -> None:
        handler(metric, ops.convert_to_tensor(values), sample_weight)

    return Hook(keras.metrics.Mean, "update_state", update)


def on_result(handler: Callable[[keras.Metric, Any], None]) -> list[Hook]:
    """Calls `handler(metric, result)` whenever a metric's result is read."""

    def result(original: Any, metric: keras.Metric) -> Any:
        value = original(metric)
        handler(metric, value)
        return value

    # The classes are hooked, because a metric may be created on its first update.
    return [Hook(cls, "result", result) for cls in defining(keras.Metric, "result")]


def on_update(handler: Callable[[keras.Metric], None]) -> list[Hook]:
    """Calls `handler(metric)` whenever a metric is updated."""
    classes = defining(keras.Metric, "update_state")
    return [before_method(cls, "update_state", handler) for cls in classes]


def weighting_means(
    by_samples: Callable[[], Sequence[keras.Metric]],
    samples: Tensor,
    share: Tensor,
    kept: Tensor | None,
) -> Hook:
    """Counts a micro-batch's scalar in a `Mean` as its `share` of one batch.

    The metrics that `by_samples` lists count the micro-batch's `samples` instead.
    `kept` is the share of the targets' positions that trimming has left.
    """

    def update(
        original: Any, metric: Any, values: Any, sample_weight: Any = None
    ) -> Any:
        if any(metric is other for other in by_samples()):
            sample_weight = samples
        elif sample_weight is None and not len(getattr(values, "shape", ())):
            sample_weight = share
        elif kept is not None and len(getattr(sample_weight, "shape", ())) > 1:
            # Keras divides each sample's weights by its positions, padded ones too.
            factor = ops.cast(kept, metric.dtype)
            sample_weight = ops.cast(sample_weight, metric.dtype) * factor
        return original(metric, values, sample_weight)

    return Hook(keras.metrics.Mean, "update_state", update)
