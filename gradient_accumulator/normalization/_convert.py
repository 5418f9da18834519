"""Replaces the batch norm layers of a model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._backends import backend
from gradient_accumulator._keras import compiled, copying, graph
from gradient_accumulator._keras.saving import config_of, save_as
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.normalization import _layers
from gradient_accumulator.normalization._built_in import recast
from gradient_accumulator.normalization._contract import Normalization

_OURS = (_layers.AccumulatingBatchNormalization, _layers.FrozenBatchNormalization)
# The attribute that marks a layer which stands where Keras's batch norm stood.
_MARK = "_replaces_batch_norm"


def convert(target: keras.Layer, normalization: Normalization, steps: int) -> Any:
    """A copy of `target` with each batch norm replaced; other layers are shared."""
    if names := hidden(target):
        raise ValueError(
            f"Cannot convert {', '.join(names)}: only stock batch norm layers in "
            "Sequential, Functional and keras-hub models can be replaced. Write the "
            'new layer into that code, or use `get_accumulator("model", ...)` with the '
            'normalization "batch", "exact_batch" or "frozen", which reach any layer.'
        )
    return replace_layers(target, _is_stock_or_ours, lambda x: normalization(x, steps))


def to_stock(target: keras.Layer) -> Any:
    """`target`, with Keras's own batch norm wherever `convert` could have put ours."""
    return replace_layers(
        target, lambda x: isinstance(x, _OURS), lambda x: recast(x, BatchNorm)
    )


def _is_stock_or_ours(layer: Any) -> bool:
    return type(layer) is BatchNorm or isinstance(layer, _OURS)


def _can_rebuild(layer: Any) -> bool:
    """Whether no code of the user's could depend on the kind of its layers."""
    if graph.is_plain_graph(layer) or _is_wrapper(layer):
        return True
    if not isinstance(layer, keras.Layer) or hasattr(layer, "without_accumulation"):
        return False
    if isinstance(layer, keras.Model):
        return type(layer).call is graph.Functional.call
    return bool(layer.built and type(layer).call.__module__.startswith("keras_hub."))


def _is_wrapper(layer: Any) -> bool:
    """Whether it only applies another layer, which its config holds."""
    return type(layer) is keras.layers.TimeDistributed and layer.built


def _parts(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that a rebuilt copy has replacements for."""
    if not _can_rebuild(layer):
        return []
    return layer.layers if graph.is_plain_graph(layer) else copying.children(layer)


def hidden(layer: keras.Layer) -> list[str]:
    """Describes each batch norm that rebuilding would not reach."""
    if _is_stock_or_ours(layer):
        return []
    deeper = [name for part in _parts(layer) for name in hidden(part)]
    reached = {id(x) for part in _parts(layer) for x in graph.all_layers(part)}
    inside = (x for x in graph.all_layers(layer) if id(x) not in reached)
    owner = f"`{type(layer).__name__}` {layer.name!r}"
    left = (x for x in inside if isinstance(x, BatchNorm))
    return deeper + [f"{x.name!r} (in the {owner})" for x in left]


def replace_layers(
    target: keras.Layer, wanted: Callable[[Any], bool], make: Callable[[Any], Any]
) -> Any:
    """`target`, with `make(layer)` for each `wanted` layer that rebuilding reaches."""
    made: dict[int, Any] = {}

    def reaches(layer: Any) -> bool:
        return wanted(layer) or any(map(reaches, _parts(layer)))

    def replace(layer: Any) -> Any:
        if id(layer) not in made:
            made[id(layer)] = copy_of(layer) if reaches(layer) else layer
        return made[id(layer)]

    def copy_of(layer: Any) -> Any:
        if wanted(layer):
            new = make(layer)
            vars(new)[_MARK] = type(new) is not BatchNorm
            return new
        if graph.is_plain_graph(layer):
            return copying.rebuild(layer, replace)
        cls = _source_class(layer)
        inside = (x for part in _parts(layer) for x in graph.all_layers(replace(part)))
        if any(map(_is_marked, inside)) and not _is_wrapper(layer):
            cls = _converted_class(cls)
        return copying.rebuild_as(cls, layer, replace)

    if not isinstance(target, keras.Model) or not reaches(target):
        return replace(target)
    with backend.replicas(target).scope():
        model = replace(target)
        model.dtype_policy = target.dtype_policy
        if target.compiled:
            _compile_like(model, target)
    return model


def _compile_like(model: keras.Model, source: keras.Model) -> None:
    optimizer = source.optimizer
    known = {id(variable) for variable in source.trainable_variables}
    has_new = any(id(variable) not in known for variable in model.trainable_variables)
    if optimizer is not None and optimizer.built and has_new:
        optimizer = type(optimizer).from_config(config_of(optimizer))
    arguments = {**compiled.arguments(source), "optimizer": optimizer}
    # A subclass's own `compile` has already turned its arguments into these.
    keras.Model.compile(model, **arguments, auto_scale_loss=False)


@keras.saving.register_keras_serializable(PACKAGE)
class ConvertedLayer:
    """A subclass whose constructor makes batch norm layers, after their replacement.

    Its config is the subclass's, and each replacement by its place among the layers.
    """

    def get_config(self) -> dict[str, Any]:
        source = copying.over_same_state(_source_class(self), self)
        config = keras.saving.serialize_keras_object(source)
        # Keras saves that beside this config, where `compile=False` can leave it out.
        config.pop("compile_config", None)
        places = dict(_places(self))
        new = {place: layer for place, layer in places.items() if _is_marked(layer)}
        return {
            "source": config,
            "replacements": keras.saving.serialize_keras_object(new),
            "frozen": [place for place, x in places.items() if not x.trainable],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        load = functools.partial(
            keras.saving.deserialize_keras_object, custom_objects=custom_objects
        )
        source = load(config["source"])
        new = {
            id(layer): config["replacements"][place]
            for place, layer in _places(source)
            if place in config["replacements"] and type(layer) is BatchNorm
        }
        copy = replace_layers(
            source, lambda x: id(x) in new, lambda x: load(new[id(x)])
        )
        for place, layer in _places(copy):
            if layer.trainable == (place in config["frozen"]):
                layer.trainable = not layer.trainable
        return copy

    def save_to_preset(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            "A preset can't describe a model whose batch norm layers were replaced. "
            "Save it as a `.keras` file."
        )


@functools.cache
def _converted_class(base: type) -> type:
    # Weight files name a nested model by its class, so the name must not change.
    cls = type(base.__name__, (ConvertedLayer, base), {})
    save_as(cls, ConvertedLayer)
    return cls


def _source_class(layer: Any) -> type:
    return (
        type(layer).__bases__[1] if isinstance(layer, ConvertedLayer) else type(layer)
    )


def _is_marked(layer: keras.Layer) -> bool:
    return bool(vars(layer).get(_MARK))


def _places(layer: Any, place: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Each layer in the tree, ahead of those inside it, with a path of positions."""
    yield place or "/", layer
    for index, part in enumerate(_parts(layer)):
        yield from _places(part, f"{place}/{index}")
