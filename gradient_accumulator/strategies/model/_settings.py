"""The model strategy's options, checked."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal

import keras

from gradient_accumulator._checks import check_flag, check_integer
from gradient_accumulator._engine.update import noise
from gradient_accumulator._engine.update.monitor import MonitorLike
from gradient_accumulator._engine.update.updater import Updater
from gradient_accumulator._schedule import Schedule, StepsLike
from gradient_accumulator.clippers import ClipperLike
from gradient_accumulator.normalization import (
    Normalization,
    NormalizationLike,
    get_normalization,
)
from gradient_accumulator.strategies._contract import refuse_accumulating

STEPS_HINT = "To run each batch in slices, pass `micro_batch_size`."


class Settings:
    def __init__(
        self,
        steps: StepsLike = 1,
        micro_batch_size: int | str | None = None,
        clipper: ClipperLike | None = None,
        normalization: NormalizationLike | None = None,
        coupled_loss: bool | Literal["auto"] = "auto",
        skip_nonfinite: bool = False,
        trim_padding: bool | Callable[[Any], Any] = False,
        monitor: MonitorLike = None,
        remat: bool = False,
    ) -> None:
        self.schedule = Schedule(steps, STEPS_HINT)
        self.size, self.finds_size = checked_size(micro_batch_size)
        if not isinstance(coupled_loss, bool) and coupled_loss != "auto":
            raise ValueError(
                '`coupled_loss` must be True, False or "auto". '
                f"Received: coupled_loss={coupled_loss!r}."
            )
        self.coupled_loss = coupled_loss
        if not (isinstance(trim_padding, bool) or callable(trim_padding)):
            raise ValueError(
                "`trim_padding` must be True, False, or a function from a batch to its "
                f"samples' lengths. Received: trim_padding={trim_padding!r}."
            )
        self.trim_padding = trim_padding
        # The option; and whether `micro_batch_size="auto"` has switched it on, as even
        # one sample ran out of memory.
        self.remat, self.needs_remat = check_flag("remat", remat), False
        self.normalization = (
            None if normalization is None else get_normalization(normalization)
        )
        # The built-in normalization that the engine runs on the layers as they are.
        self.in_place: Normalization | None = None
        self.updater = Updater(clipper, skip_nonfinite, monitor)
        # Is shown each optimizer that a step uses, and raises if that one won't do.
        self.check_optimizer: Callable[[Any], None] = functools.partial(
            refuse_accumulating, "optimizer"
        )
        if self.updater.monitor.measures_noise and trim_padding:
            why = "`trim_padding` sorts the samples, so micro-batches differ by length"
            raise ValueError(noise.refusal(why, "measure it without trimming"))
        if self.updater.monitor.measures_noise and coupled_loss is True:
            why = f"with `coupled_loss=True`, {noise.COUPLED}"
            raise ValueError(noise.refusal(why))

    @property
    def batch_norm_mode(self) -> str | None:
        """As in `Step`. It is None by default, and where the layers were converted."""
        return self.in_place.mode if self.in_place else None

    def training_options(self) -> list[str]:
        """The options given that change what the large batch would do."""
        options = {
            "clipper": self.updater.clipper,
            "normalization": self.batch_norm_mode,
            "skip_nonfinite": self.updater.skip_nonfinite,
        }
        return [name for name, value in options.items() if value]

    def assignable(self) -> dict[str, Any]:
        return {
            "steps": self.schedule,
            "micro_batch_size": "auto" if self.finds_size else self.size,
            "clipper": self.updater.clipper,
        }

    def get_config(self) -> dict[str, Any]:
        chosen = self.normalization
        return {
            "steps": self.schedule.get_config(),
            "micro_batch_size": self.assignable()["micro_batch_size"],
            "normalization": chosen.get_config() if chosen and chosen.name else None,
            "coupled_loss": self.coupled_loss,
            **self.updater.get_config(),
            **self._trimming_config(),
            **({"remat": True} if self.remat else {}),
        }

    def _trimming_config(self) -> dict[str, Any]:
        """A function is saved as its name, and never as code."""
        option = self.trim_padding
        if isinstance(option, bool):
            return {"trim_padding": True} if option else {}
        for name, registered in keras.saving.get_custom_objects().items():
            if registered is option:
                return {"trim_padding": name}
        warnings.warn(
            "The function given as `trim_padding` isn't saved, so the loaded model "
            "will compute its padding, to the same weights. To keep it, decorate it "
            "with `keras.saving.register_keras_serializable()`.",
            stacklevel=2,
        )
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Settings":
        if not isinstance(name := config.get("trim_padding"), str):
            return cls(**config)
        if (function := keras.saving.get_registered_object(name)) is None:
            warnings.warn(
                f"The function {name!r} of `trim_padding` isn't registered, so the "
                "model will compute its padding. Import that function before loading.",
                stacklevel=2,
            )
        return cls(**{**config, "trim_padding": function or False})


def checked_size(size: Any) -> tuple[int | None, bool]:
    """`micro_batch_size` as a number, and whether it is "auto"."""
    if size is None or (isinstance(size, str) and size == "auto"):
        return None, size is not None
    hint = 'To have it found for you, pass "auto".'
    return check_integer("micro_batch_size", size, hint=hint), False
