"""The model strategy's options, checked."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import keras

from gradient_accumulator._checks import check_integer, check_steps
from gradient_accumulator._engine.update import Updater
from gradient_accumulator.clippers import ClipperLike
from gradient_accumulator.normalization import NormalizationLike, get_normalization


class Settings:
    def __init__(
        self,
        steps: int = 1,
        micro_batch_size: int | str | None = None,
        clipper: ClipperLike | None = None,
        normalization: NormalizationLike | None = None,
        coupled_loss: bool | Literal["auto"] = "auto",
        skip_nonfinite: bool = False,
        trim_padding: bool | Callable[[Any], Any] = False,
    ) -> None:
        hint = "To run each batch in slices, pass `micro_batch_size`."
        self.steps = check_steps(steps, hint=hint)
        is_word = isinstance(micro_batch_size, str)
        self.finds_size = is_word and micro_batch_size == "auto"
        self.size: int | None = None
        if micro_batch_size is not None and not self.finds_size:
            hint = 'To have it found for you, pass "auto".'
            self.size = check_integer("micro_batch_size", micro_batch_size, hint=hint)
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
        self.normalization = (
            None if normalization is None else get_normalization(normalization)
        )
        self.updater = Updater(clipper, skip_nonfinite)

    @property
    def batch_norm_mode(self) -> str | None:
        """How batch norm is run in place: "batch", "exact_batch", "frozen" or None."""
        return self.normalization.mode if self.normalization else None

    def training_options(self) -> list[str]:
        """The options given that change what the large batch would do."""
        given = {
            "clipper": self.updater.clipper,
            "normalization": self.batch_norm_mode,
            "skip_nonfinite": self.updater.skip_nonfinite,
        }
        return [name for name, value in given.items() if value]

    def get_config(self) -> dict[str, Any]:
        chosen = self.normalization
        return {
            "steps": self.steps,
            "micro_batch_size": "auto" if self.finds_size else self.size,
            "normalization": chosen.get_config() if chosen and chosen.name else None,
            "coupled_loss": self.coupled_loss,
            **self.updater.get_config(),
            **self._trimming_config(),
        }

    def _trimming_config(self) -> dict[str, Any]:
        """A function is saved as its name, and never as code."""
        given = self.trim_padding
        if isinstance(given, bool):
            return {"trim_padding": True} if given else {}
        for name, registered in keras.saving.get_custom_objects().items():
            if registered is given:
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
