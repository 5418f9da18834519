"""Watches metrics, so that a window's logs are those of one batch."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras

from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._kernel import Tensor


def on_result(handler: Callable[[keras.Metric, Any], None]) -> list[Hook]:
    """Calls `handler(metric, result)` whenever a metric's result is read."""

    def result(original: Any, metric: keras.Metric) -> Any:
        value = original(metric)
        handler(metric, value)
        return value

    # The classes are hooked, because a metric may be created on its first update.
    return [
        Hook(cls, "result", result)
        for cls in _subclasses(keras.Metric)
        if inspect.isfunction(vars(cls).get("result"))
    ]


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def weighting_means(
    by_samples: Callable[[], Sequence[keras.Metric]], samples: Tensor, share: Tensor
) -> Hook:
    """Counts a micro-batch's scalar in a `Mean` as its `share` of one batch.

    The metrics that `by_samples` lists count the micro-batch's `samples` instead.
    """

    def update(
        original: Any, metric: Any, values: Any, sample_weight: Any = None
    ) -> Any:
        if any(metric is other for other in by_samples()):
            sample_weight = samples
        elif sample_weight is None and not len(getattr(values, "shape", ())):
            sample_weight = share
        return original(metric, values, sample_weight)

    return Hook(keras.metrics.Mean, "update_state", update)
