"""The batch norm layer of 0.5.2, and converting a model to it."""

from typing import Any

import keras

from gradient_accumulator._checks import check_choice, check_steps, refuse_keras_2
from gradient_accumulator._keras import batch_norm
from gradient_accumulator._kernel import Tensor
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.normalization import AccumulatingBatchNormalization
from gradient_accumulator.normalization._built_in import recast
from gradient_accumulator.strategies import get_accumulator


@keras.saving.register_keras_serializable(PACKAGE)
class AccumBatchNormalization(AccumulatingBatchNormalization):
    """:class:`AccumulatingBatchNormalization`, with ``accum_steps`` for ``steps``.

    Unlike Keras's layer, one instance takes inputs of several ranks.
    """

    def __init__(
        self,
        accum_steps: int = 1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        trainable: bool = True,
        **kwargs: Any,
    ) -> None:
        steps = check_steps(accum_steps, "accum_steps")
        kwargs.update(momentum=momentum, epsilon=epsilon, trainable=trainable)
        super().__init__(steps=steps, **kwargs)
        self.accum_steps = steps

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        least, axes = (
            max(self.axis + 1, -self.axis),
            {self.axis: input_shape[self.axis]},
        )
        self.input_spec = keras.InputSpec(min_ndim=least, axes=axes)

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        batch_norm.reduce_for(self, len(inputs.shape))
        return super().call(inputs, training=training, mask=mask)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config["accum_steps"] = config.pop("steps")
        return config


def replace_batchnorm_layers(
    model: keras.Model, accum_steps: int, position: str = "replace"
) -> keras.Model:
    """The layer strategy, with :class:`AccumBatchNormalization` as the new layer."""
    refuse_keras_2("model", model)
    check_choice("position", position, ("replace",))
    return get_accumulator(
        "layer",
        model,
        steps=check_steps(accum_steps, "accum_steps"),
        normalization=lambda x, steps: recast(
            x, AccumBatchNormalization, accum_steps=steps
        ),
    )
