"""The layer that the layer strategy returns, given `micro_batch_size`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.segments.remat import Remat
from gradient_accumulator._engine.slicing.bags import BagSlicer
from gradient_accumulator._engine.slicing.leveled_call import Levels
from gradient_accumulator._engine.slicing.slicer import Slicer, switched_off
from gradient_accumulator._keras import batch_norm, calls, graph, loop, patching
from gradient_accumulator._keras.copying import over_same_state
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.strategies import _views

_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")


class _Slicing(NamedTuple):
    size: int
    batch_norm_mode: str | None
    probes: Probes
    tell: Callable[[str], None]
    levels: Levels
    # For a `TimeDistributed` around the layer.
    bags: BagSlicer


def slicing_of(layer: Any) -> _Slicing:
    slicing: _Slicing = _views.own(layer).state
    return slicing


@keras.saving.register_keras_serializable(PACKAGE)
class SlicedLayer:
    @property
    def micro_batch_size(self) -> int:
        return slicing_of(self).size

    def __setattr__(self, name: str, value: Any) -> None:
        # TensorFlow would list a step function, and so this view, in the plain model.
        if name in _STEP_FUNCTIONS:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        size, mode, probes, tell, levels, _ = slicing_of(self)
        network = self.without_accumulation()
        call = super().call  # type: ignore[misc]
        if calls.infers_shapes(args, kwargs) or self._is_watched():
            return call(*args, **kwargs)
        most, own = (None, None) if switched_off.get() else (size, levels)
        slicer = Slicer(most, mode, probes, levels.cost, levels=own)
        outputs = slicer.run(slicer.call, network, call, (args, kwargs))
        for name, obstacle in slicer.whole.items():
            if obstacle.is_unproven:
                tell(
                    f"Not slicing {name!r}, as it {obstacle.reason}. It runs on the "
                    f"whole batch, and not on {size} samples at a time."
                )
        return outputs

    def _is_watched(self) -> bool:
        """Whether the model strategy is seeing to this network's batch norm itself."""
        # Frozen batch norm leaves it nothing to see to.
        may_be = batch_norm.is_hooked() and slicing_of(self).batch_norm_mode != "frozen"
        inside = graph.all_layers(self) if may_be else ()
        return any(isinstance(x, keras.layers.BatchNormalization) for x in inside)

    def without_accumulation(self) -> keras.Layer:
        return _views.own(self).plain

    def get_config(self) -> dict[str, Any]:
        size, mode, *_, levels, _ = slicing_of(self)
        return {
            "network": _views.plain_config(self),
            "micro_batch_size": size,
            "normalization": mode,
            "store": levels.store,
            # Only its presence is read: it tells these files from those of 1.1.0.
            "is_chosen": mode is not None,
            **({"remat": True} if levels.remat else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        network = keras.saving.deserialize_keras_object(
            config["network"], custom_objects
        )
        size, mode = config["micro_batch_size"], config["normalization"]
        if mode == "batch" and "is_chosen" not in config:
            # 1.1.0 wrote this for its default too, so it may be no one's choice.
            return sliced(network, size, None)
        return sliced(
            network, size, mode, config.get("store", "auto"), config.get("remat", False)
        )

    def __reduce__(self) -> Any:
        # The class is made at run time, so a pickle can't name it.
        size, mode, *_, levels, _ = slicing_of(self)
        return sliced, (
            self.without_accumulation(),
            size,
            mode,
            levels.store,
            bool(levels.remat),
        )


def _over_time(wrapper: Any, call: Callable[..., Any], arguments: Any) -> Any:
    """`TimeDistributed` would give a sliced layer its steps one by one, all to keep."""
    is_off = switched_off.get() or calls.infers_shapes(arguments)
    if is_off or not isinstance(wrapper.layer, SlicedLayer):
        return call(*arguments[0], **arguments[1])
    return slicing_of(wrapper.layer).bags.layer(wrapper, call, arguments)


@functools.cache
def _sliced_class(base: type) -> type:
    members: dict[str, Any] = {}
    # Keras reads from the signature of `call` whether to pass `training` and masks.
    members["call"] = functools.wraps(base.call)(  # type: ignore[attr-defined]
        lambda self, /, *args, **kwargs: SlicedLayer.call(self, *args, **kwargs)
    )
    if issubclass(base, keras.Model):
        members |= {name: _views.OwnFunction() for name in _STEP_FUNCTIONS}
        members["history"] = _views.OwnHistory()
    return _views.view_class(SlicedLayer, base, members)


def sliced(
    network: keras.Layer,
    size: int,
    batch_norm_mode: str | None,
    store: str | None = "auto",
    remat: bool = False,
) -> keras.Layer:
    base: type = type(network)
    layer = over_same_state(_sliced_class(base), network)
    # The cache has each message told only once.
    tell = functools.cache(loop.tell)
    levels = Levels(store, NormCost(network, tell, batch_norm_mode is None))
    levels.remat = Remat(BagSlicer(batch_norm_mode), tell) if remat else None
    bags = BagSlicer(batch_norm_mode, size)
    _views.bind(
        layer, network, _Slicing(size, batch_norm_mode, Probes(), tell, levels, bags)
    )
    patching.keep(graph.on_time_distributed(_over_time))
    return layer
