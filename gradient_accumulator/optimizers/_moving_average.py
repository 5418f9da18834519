"""A moving average of the weights, kept beside them."""

import warnings
from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import check_flag, check_integer, check_number
from gradient_accumulator._keras import optimizers, read, state_variable
from gradient_accumulator._keras.saving import Arrays, export, restore
from gradient_accumulator._kernel import Tensor, Variable, sum_dtype
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.optimizers._wrapper import OptimizerWrapper, get_optimizer


@keras.saving.register_keras_serializable(PACKAGE)
class MovingAverage(OptimizerWrapper):
    """Keeps a moving average of the weights that an optimizer trains.

    An average starts at its variable's value. After each update it becomes
    ``d * average + (1 - d) * variable``. Unlike Keras's ``use_ema``, this leaves
    the live weights in the model when ``fit`` ends.

    Args:
        optimizer: The optimizer, or its name or config.
        average_decay: The decay ``d``.
        num_updates: Caps ``d`` at ``(1 + num_updates) / (10 + num_updates)``.
        start_step: For this many updates ``d`` is zero: the average is the variable.
        dynamic_decay: Caps ``d`` at ``(1 + n) / (10 + n)``, where ``n`` counts the
            updates since ``start_step``.
        name: The optimizer's name.
    """

    def __init__(
        self,
        optimizer: Any,
        average_decay: float = 0.99,
        num_updates: int | None = None,
        start_step: int = 0,
        dynamic_decay: bool = False,
        name: str | None = None,
    ) -> None:
        average_decay = check_number("average_decay", average_decay, most=1)
        if num_updates is not None:
            num_updates = check_integer("num_updates", num_updates, least=0)
        start_step = check_integer("start_step", start_step, least=0)
        check_flag("dynamic_decay", dynamic_decay)
        optimizer = get_optimizer("optimizer", optimizer)
        for inner in optimizers.stack(optimizer):
            if inner.use_ema or isinstance(inner, MovingAverage):
                raise ValueError(
                    "`optimizer` already averages the weights. Received: "
                    f"optimizer={inner.name!r}. Keep one average: drop `use_ema`, "
                    "or this `MovingAverage`."
                )
        super().__init__(optimizer, name)
        self.average_decay = average_decay
        self.num_updates = num_updates
        self.start_step = start_step
        self.dynamic_decay = dynamic_decay
        # An accumulator also updates when flushed, which doesn't pass through here.
        self._is_told = self.on_update(lambda: self._average() if self.built else None)

    def _build(self, variables: list[Variable]) -> None:
        averages = [
            state_variable(v.shape, v.dtype, "average", initializer=_value_of(v))
            for v in variables
        ]
        counter = state_variable((), self.iterations.dtype, "averaged_at")
        self.__dict__.update(_averages=averages, _averaged_at=counter)
        optimizers.show_averages(self, averages)

    # `SwapEMAWeights` looks for averages further in, if it sees anything there.
    def __getattribute__(self, name: str) -> Any:
        optimizers.hide_from_swap(name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        optimizers.hide_from_swap(name)
        return super().__getattr__(name)

    def _state(self) -> list[Variable]:
        return [self._averaged_at, *self._averages]

    def _export(self) -> Arrays:
        return export("average", self._state())

    def _restore(self, arrays: Arrays) -> None:
        if restore("average", self._state(), arrays):
            return
        if self._averaged_at.numpy():
            warnings.warn(
                "The loaded weights come with no moving averages, so those start anew.",
                stacklevel=2,
            )
        self._start()
        self._averaged_at.assign(0)

    def _apply(
        self, grads: list[Tensor], variables: list[Variable], **rest: Any
    ) -> None:
        # Weights may have been loaded since `build`, so the averages start only now.
        is_new = backend.buffers.control_value(self._averaged_at) < 1
        backend.compiling.cond(is_new, self._start)
        if rest:
            self.inner_optimizer.apply(grads, variables, **rest)
        else:
            backend.gradients.apply(self.inner_optimizer, grads, variables)
        if not self._is_told:
            self._average()

    def _pairs(self) -> Iterable[tuple[Variable, Variable]]:
        if not self.built:
            raise ValueError(
                "`MovingAverage` has no averages before it is built. Train first, "
                "or call `optimizer.build(model.trainable_variables)`."
            )
        return zip(optimizers.built_variables(self), self._averages, strict=True)

    def _start(self) -> None:
        for variable, average in self._pairs():
            average.assign(read(variable))
        self._averaged_at.assign(read(self.iterations))

    def _average(self) -> None:
        # Loss scaling may have skipped the update, and then the averages must stay.
        has_updated = ops.greater(self.iterations, self._averaged_at)
        for variable, average in self._pairs():
            dtype = sum_dtype(average.dtype)
            decay, old = self._decay(dtype), average.value
            new = decay * ops.cast(old, dtype) + (1 - decay) * ops.cast(variable, dtype)
            average.assign(ops.where(has_updated, ops.cast(new, average.dtype), old))
        self._averaged_at.assign(read(self.iterations))

    def _decay(self, dtype: str) -> Tensor:
        most = self.average_decay
        if self.num_updates is not None:
            most = min(most, (1 + self.num_updates) / (10 + self.num_updates))
        decay = ops.convert_to_tensor(most, dtype)
        n = ops.cast(self.iterations, dtype) - (1 + self.start_step)
        if self.dynamic_decay:
            decay = ops.minimum(decay, (1 + n) / (10 + n))
        return ops.where(n < 0, ops.zeros_like(decay), decay)

    def swap_weights(self) -> None:
        """Exchanges the variables and their averages. A second call undoes it."""
        for variable, average in self._pairs():
            live = read(variable)
            variable.assign(read(average))
            average.assign(live)

    def assign_average_vars(self, var_list: Iterable[Variable]) -> None:
        """Overwrites these variables with their averages, passing over any without."""
        averages = {id(variable): average for variable, average in self._pairs()}
        for variable in var_list:
            if id(variable) in averages:
                variable.assign(read(averages[id(variable)]))

    def get_config(self) -> dict[str, Any]:
        names = ("average_decay", "num_updates", "start_step", "dynamic_decay")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _value_of(variable: Variable) -> Any:
    return lambda shape, dtype: read(variable)
