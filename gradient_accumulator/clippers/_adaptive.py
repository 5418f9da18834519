"""Adaptive gradient clipping (Brock et al. 2021)."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from gradient_accumulator._checks import check_number
from gradient_accumulator._keras.graph import all_layers, own_variables
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.clippers._contract import Clipper, register_clipper
from gradient_accumulator.clippers._norms import limited, norm

Axes = list[int]

_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)


def unit_axes(variable: Variable, layer: keras.Layer | None) -> Axes:
    """The axes along which lie the weights that feed one output."""
    axes = list(range(len(variable.shape)))
    name = getattr(variable, "name", "")
    if len(axes) < 2 or (layer is not None and name == "bias"):
        return axes
    if isinstance(layer, _TRANSPOSED):
        return [*axes[:-2], axes[-1]]
    if isinstance(layer, _DEPTHWISE) or (layer and name == "depthwise_kernel"):
        return axes[:-2]
    if isinstance(layer, layers.EinsumDense) and name == "kernel":
        _, kernel, output = re.split(",|->", layer.equation)
        return [axis for axis in axes if kernel[axis] not in output]
    if isinstance(layer, layers.Embedding) and name == "embeddings":
        return axes[1:]
    return axes[:-1]


def clip_units(
    gradient: Tensor, weights: Tensor, axes: Axes, clip_factor: float, eps: float
) -> Tensor:
    limit = clip_factor * ops.maximum(norm(weights, axes), eps)
    return limited(gradient, norm(gradient, axes), limit, floor=1e-6)


@register_clipper("adaptive")
class Adaptive(Clipper):
    """Limits each unit's gradient to a fraction of the norm of its weights.

    Layers can't be saved as options, so a config holds what was learnt from them:
    `units` has each variable's axes, in order, and None for one that is excluded.
    """

    def __init__(
        self,
        clip_factor: float = 0.01,
        eps: float = 1e-3,
        exclude: Any = (),
        model: keras.Model | None = None,
        units: list[Axes | None] | None = None,
    ) -> None:
        self.clip_factor = check_number("clip_factor", clip_factor, positive=True)
        self.eps = check_number("eps", eps)
        is_many = isinstance(exclude, list | tuple | set)
        self._exclude = list(exclude) if is_many else [exclude] * (exclude is not None)
        for item in self._exclude:
            _check_exclusion(item)
        if model is not None and not isinstance(model, keras.Layer):
            raise TypeError(
                f"`model` must be a Keras model. Received: model={model!r}."
            )
        self._model = model
        self._is_attached = False
        self._saved_units = units
        self._units: dict[int, Axes | None] = {}

    def set_model(self, model: keras.Model) -> None:
        # Units that an optimizer has saved may be for its own variables alone.
        if self._saved_units is None or len(self._saved_units) == len(model.weights):
            self._model, self._is_attached = model, True

    def build(self, variables: Sequence[Variable]) -> None:
        listed = self._listed(variables)
        # Two optimizers may share one instance, so earlier entries stay.
        self._units |= zip(map(id, listed), self._units_of(listed), strict=True)
        known = self._model.weights if self._model else variables
        for item in self._exclude:
            if not any(_excludes(item, variable) for variable in known):
                warnings.warn(
                    f"`exclude` holds {item!r}, which matches no variable.",
                    stacklevel=2,
                )

    def clip(self, gradients: list[Tensor], variables: list[Variable]) -> list[Tensor]:
        if any(id(variable) not in self._units for variable in variables):
            units = self._units_of(variables)
        else:
            units = [self._units[id(variable)] for variable in variables]
        return [
            g if axes is None else clip_units(g, v, axes, self.clip_factor, self.eps)
            for g, v, axes in zip(gradients, variables, units, strict=True)
        ]

    def get_config(self) -> dict[str, Any]:
        options: dict[str, Any] = {"clip_factor": self.clip_factor, "eps": self.eps}
        trained = self._model.trainable_variables if self._model else []
        listed = self._listed(self._built_for or trained)
        if listed or self._saved_units:
            options["units"] = self._saved_units or self._units_of(listed)
        elif all(isinstance(item, str) for item in self._exclude):
            options["exclude"] = self._exclude
        else:
            raise ValueError(
                "The clipper `adaptive` cannot save the layers in `exclude` before it "
                "knows the variables. Build the model and pass it as `model`."
            )
        return {"name": self._name, "options": options}

    def _listed(self, variables: Sequence[Variable]) -> list[Variable]:
        """The variables in the order of `units`; freezing layers must not shift it."""
        return list(
            self._model.weights if self._model and self._is_attached else variables
        )

    def _units_of(self, variables: Sequence[Variable]) -> list[Axes | None]:
        if self._saved_units is not None:
            if len(self._saved_units) != len(variables):
                raise ValueError(
                    f"This `adaptive` clipper was saved for {len(self._saved_units)} "
                    f"variables. Received: {len(variables)}. Make a new one."
                )
            return self._saved_units
        inside = all_layers(self._model) if self._model else []
        owners = {id(v): layer for layer in inside[::-1] for v in own_variables(layer)}
        return [
            None
            if any(_excludes(item, variable) for item in self._exclude)
            else unit_axes(variable, owners.get(id(variable)))
            for variable in variables
        ]


def _check_exclusion(item: Any) -> None:
    try:
        if not isinstance(item, keras.Layer):
            re.compile(item)
    except (TypeError, re.error) as error:
        raise ValueError(
            "`exclude` must hold layers, or regular expressions for variable paths. "
            f"Received: {item!r} ({error})."
        ) from None


def _excludes(item: Any, variable: Variable) -> bool:
    if isinstance(item, keras.Layer):
        return any(variable is weight for weight in item.weights)
    path = getattr(variable, "path", getattr(variable, "name", ""))
    return re.search(item, path) is not None
