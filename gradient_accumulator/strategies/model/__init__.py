"""The model strategy."""

from collections.abc import Callable
from typing import Any, Literal

import keras

from gradient_accumulator._engine.update.monitor import MonitorLike
from gradient_accumulator._schedule import StepsLike
from gradient_accumulator.clippers import ClipperLike
from gradient_accumulator.normalization import NormalizationLike
from gradient_accumulator.strategies._contract import register_strategy
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._wrapped import accumulate


@register_strategy("model")
def model_strategy(
    target: Any = None,
    *,
    steps: StepsLike = 1,
    micro_batch_size: int | str | None = None,
    clipper: ClipperLike | None = None,
    normalization: NormalizationLike | None = None,
    coupled_loss: bool | Literal["auto"] = "auto",
    skip_nonfinite: bool = False,
    trim_padding: bool | Callable[[Any], Any] = False,
    monitor: MonitorLike = None,
    remat: bool = False,
) -> keras.Model:
    if not isinstance(target, keras.Model):
        raise TypeError(
            "`target` must be a Keras model, for the 'model' strategy. "
            f"Received: target={target!r}. For an optimizer, use the 'optimizer' "
            "strategy."
        )
    settings = Settings(
        steps,
        micro_batch_size,
        clipper,
        normalization,
        coupled_loss,
        skip_nonfinite,
        trim_padding,
        monitor,
        remat,
    )
    return accumulate(target, settings)
