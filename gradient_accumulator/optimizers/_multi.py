"""A different optimizer for each group of layers."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._keras import frames, optimizers
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.optimizers._wrapper import OptimizerWrapper, get_optimizer


class _Groups:
    """Gives each variable its optimizer, as `keras.optimizers.MultiOptimizer` asks.

    Variables are told apart by identity, as names can repeat. A saved file holds
    each one's group by position instead.
    """

    def __init__(
        self, groups: list[tuple[Any, list[keras.Layer]]], default: Any
    ) -> None:
        self.groups = groups
        self.default = default
        self.saved: list[int | None] | None = None
        self.chosen: dict[int, keras.Optimizer] = {}

    def values(self) -> list[keras.Optimizer]:
        listed = [optimizer for optimizer, _ in self.groups]
        return listed if self.default is None else [*listed, self.default]

    def __call__(self, variable: Variable) -> keras.Optimizer:
        return self.chosen[id(variable)]

    def claims(self) -> dict[int, int]:
        """The group of each variable that the layers have so far."""
        claims: dict[int, int] = {}
        for index, (_, layers) in enumerate(self.groups):
            for variable in (v for layer in layers for v in layer.weights):
                if claims.setdefault(id(variable), index) != index:
                    raise ValueError(
                        f"The variable {variable.path!r} is claimed twice, by entries "
                        f"{claims[id(variable)]} and {index} of "
                        "`optimizers_and_layers`."
                    )
        return claims

    def indices(self, variables: Sequence[Variable]) -> list[int | None]:
        if self.saved is not None:
            if len(self.saved) != len(variables):
                raise ValueError(
                    f"This `MultiOptimizer` was saved for {len(self.saved)} variables. "
                    f"Received: {len(variables)}. Make a new one."
                )
            return self.saved
        for layer in (layer for _, layers in self.groups for layer in layers):
            if not layer.built and not layer.weights:
                raise ValueError(
                    f"The layer {layer.name!r} isn't built, so its variables are "
                    "unknown. Build the model, and check that the layer is part of it."
                )
        claims = self.claims()
        return [claims.get(id(variable)) for variable in variables]

    def choose(self, variables: Sequence[Variable]) -> None:
        unclaimed = []
        for variable, index in zip(variables, self.indices(variables), strict=True):
            optimizer = self.default if index is None else self.groups[index][0]
            if optimizer is None:
                unclaimed.append(getattr(variable, "path", variable.name))
            else:
                self.chosen[id(variable)] = optimizer
        if not self.chosen:
            raise ValueError(f"No optimizer claims any of the variables {unclaimed}.")
        if unclaimed:
            warnings.warn(
                f"No optimizer claims {unclaimed}, so they won't be trained. "
                "To train them, pass `default`.",
                stacklevel=2,
            )


@keras.saving.register_keras_serializable(PACKAGE)
class MultiOptimizer(OptimizerWrapper):
    """Trains each group of layers with its own optimizer.

    Args:
        optimizers_and_layers: Pairs of an optimizer and a layer, a nested model,
            or a list of these. No variable may be in two pairs.
        default: The optimizer for every other variable. Without one, they are left
            as they are and named in a warning.
        name: The optimizer's name.

    Attributes:
        optimizers: The groups' optimizers, in order, then the default.
    """

    def __init__(
        self,
        optimizers_and_layers: Sequence[tuple[Any, Any]],
        default: Any = None,
        name: str | None = None,
    ) -> None:
        if (
            not isinstance(optimizers_and_layers, list | tuple)
            or not optimizers_and_layers
        ):
            raise _not_pairs(optimizers_and_layers)
        groups = _Groups(
            [_group(pair) for pair in optimizers_and_layers],
            None if default is None else _member("default", default),
        )
        groups.claims()
        super().__init__(keras.optimizers.MultiOptimizer(groups), name)
        self._groups = groups

    def _inner_variables(self, variables: list[Variable]) -> list[Variable]:
        if not self.built:
            self._groups.choose(variables)
        return [v for v in variables if id(v) in self._groups.chosen]

    def _apply(
        self, grads: list[Tensor], variables: list[Variable], **rest: Any
    ) -> None:
        by_position = dict(
            zip(backend.gradients.positions(self, variables), grads, strict=True)
        )
        trained = optimizers.built_variables(self.inner_optimizer)
        aligned = [
            by_position.get(index)
            for index in backend.gradients.positions(self, trained)
        ]
        backend.gradients.apply(self.inner_optimizer, aligned, trained, **rest)

    def get_config(self) -> dict[str, Any]:
        groups = self._groups
        if groups.saved is not None:
            indices = groups.saved
        elif self.built:
            indices = groups.indices(optimizers.built_variables(self))
        elif call := next(frames.running("get_compile_config"), None):
            indices = groups.indices(call.get("self").trainable_variables)
        else:
            raise ValueError(
                "A `MultiOptimizer` has no config before it knows the variables. "
                "Call `optimizer.build(model.trainable_variables)` first."
            )
        # One optimizer may serve several groups, and must load as one.
        distinct = list({id(o): o for o in groups.values()}.values())
        members = [distinct.index(optimizer) for optimizer in groups.values()]
        return {
            "name": self.name,
            "optimizers": [keras.optimizers.serialize(o) for o in distinct],
            "members": members[: len(groups.groups)],
            "default": None if groups.default is None else members[-1],
            "groups": indices,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        made = [
            keras.optimizers.deserialize(c, custom_objects)
            for c in config["optimizers"]
        ]
        default = None if config["default"] is None else made[config["default"]]
        self = cls([(made[i], []) for i in config["members"]], default, config["name"])
        self._groups.saved = list(config["groups"])
        return self

    def __repr__(self) -> str:
        def describe(optimizer: keras.Optimizer) -> str:
            rate = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
            return f"{type(optimizer).__name__}(learning_rate={rate:.3g})"

        pairs = ", ".join(
            f"({describe(optimizer)}, {[layer.name for layer in layers]})"
            for optimizer, layers in self._groups.groups
        )
        default = self._groups.default
        return f"MultiOptimizer([{pairs}], default={default and describe(default)})"


def _not_pairs(value: Any) -> TypeError:
    return TypeError(
        "`optimizers_and_layers` must be a non-empty list of "
        f"`(optimizer, layer_or_layers)` pairs. Received: {value!r}."
    )


def _group(pair: Any) -> tuple[keras.Optimizer, list[keras.Layer]]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise _not_pairs(pair)
    layers = list(pair[1]) if isinstance(pair[1], list | tuple) else [pair[1]]
    if not all(isinstance(layer, keras.Layer) for layer in layers):
        raise _not_pairs(pair)
    return _member("optimizer", pair[0]), layers


def _member(name: str, identifier: Any) -> keras.Optimizer:
    optimizer = get_optimizer(name, identifier)
    is_wrapper = not optimizers.is_innermost(optimizer)
    if is_wrapper or optimizer.loss_scale_factor is not None:
        raise ValueError(
            f"`{name}` must be a plain optimizer, with no loss scaling. Received: "
            f"{name}={optimizer.name!r}. Put wrappers and scaling around the "
            "`MultiOptimizer`, so that they act on all groups together."
        )
    return optimizer
