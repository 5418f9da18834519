"""An optimizer that stands in front of another."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import refuse_keras_2
from gradient_accumulator._keras import optimizers
from gradient_accumulator._keras.saving import Arrays, SavedState
from gradient_accumulator._kernel import Tensor, Variable

# These settings belong to the optimizer that accumulates, wherever it is in a stack.
ASSIGNABLE = ("steps", "accum_steps", "clipper")


def get_optimizer(name: str, identifier: Any) -> keras.Optimizer:
    """Resolves an instance, a name or a config, given as the argument `name`."""
    refuse_keras_2(name, identifier)
    is_known_kind = isinstance(identifier, keras.Optimizer | str | dict)
    try:
        if is_known_kind:
            return keras.optimizers.get(identifier)
    except ValueError:
        if isinstance(identifier, dict):
            raise
    raise (ValueError if is_known_kind else TypeError)(
        f"`{name}` must be a Keras optimizer, or its name or config. "
        f"Received: {name}={identifier!r}."
    )


class _Setting:
    """A setting that belongs to the optimizer that does the update."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _holder(self, wrapper: Any) -> Any:
        inner = wrapper
        while hasattr(inner, "inner_optimizer"):
            inner = inner.inner_optimizer
        return None if inner is wrapper else inner

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return getattr(self._holder(wrapper), self._name, None)

    def __set__(self, wrapper: Any, value: Any) -> None:
        # Keras's constructor sets defaults, before there is an inner optimizer.
        if self._holder(wrapper) is not None:
            setattr(self._holder(wrapper), self._name, value)


class OptimizerWrapper(optimizers.ScaledInside):
    """Forwards to an inner optimizer, and keeps loss scaling on the inside.

    Subclasses define `_apply`, and may add state with the other hooks.
    """

    clipnorm = _Setting()
    clipvalue = _Setting()
    global_clipnorm = _Setting()
    weight_decay = _Setting()
    use_ema = _Setting()
    ema_momentum = _Setting()
    ema_overwrite_frequency = _Setting()

    # Whether most calls of `apply` make no update.
    accumulates = False

    def __init__(self, inner_optimizer: keras.Optimizer, name: str | None) -> None:
        keras.Optimizer.__init__(self, learning_rate=_no_rate, name=name)
        self.inner_optimizer = inner_optimizer
        self._replicas = backend.replicas()
        self._unclaimed_state: Arrays | None = None
        self.wrapper_state = SavedState(
            lambda: self._export() if self.built else {}, self._restore_state
        )
        backend.trainer.checkpoint(self.wrapper_state, self, "state")

    def _apply(
        self, grads: list[Tensor], variables: list[Variable], **rest: Any
    ) -> None:
        raise NotImplementedError

    def _inner_variables(self, variables: list[Variable]) -> list[Variable]:
        """The variables that the inner optimizer trains."""
        return variables

    def _build(self, variables: list[Variable]) -> None:
        """Creates the wrapper's own state."""

    def _state(self) -> list[Variable]:
        return []

    def _export(self) -> Arrays:
        return {}

    def _restore(self, arrays: Arrays) -> None:
        pass

    def on_update(self, listener: Callable[[], None]) -> bool:
        """Has an accumulator in the stack call `listener` after each update, if any."""
        inner = self.inner_optimizer
        return isinstance(inner, OptimizerWrapper) and inner.on_update(listener)

    def build(self, var_list: Iterable[Variable]) -> None:
        """Creates the state, the inner optimizer's too, for these variables."""
        if self.built:
            return
        variables = list(var_list)
        backend.replicas()  # This refuses a set-up of devices made since `__init__`.
        if optimizers.scaler_around(self):
            self._check_may_be_scaled()
        if not optimizers.loss_scaler(self):
            optimizers.check_compile_asks()
        with backend.compiling.outside_trace(), self._replicas.scope():
            trained = self._inner_variables(variables)
            if not self.inner_optimizer.built:
                self.inner_optimizer.build(trained)
            backend.gradients.positions(self.inner_optimizer, trained)
            self._build(variables)
            optimizers.mark_built(self, variables)
            optimizers.show_through(self.inner_optimizer)
            for index, member in enumerate(getattr(self, "optimizers", ())):
                # Keras's `MultiOptimizer` leaves these out of a `tf.train.Checkpoint`.
                setattr(self, f"_member_{index}", member)
            if self._unclaimed_state is not None:
                self._restore_state(dict(self._unclaimed_state))

    @backend.compiling.verbatim
    def apply(
        self,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Variable] | None = None,
        **rest: Any,
    ) -> None:
        """Applies gradients to variables; by default, to those it was built with."""
        grads = list(grads)
        if not grads:
            return
        if trainable_variables is None and not self.built:
            raise ValueError(
                "Pass the variables with the gradients, or call `build` first."
            )
        if trainable_variables is None:
            trainable_variables = optimizers.built_variables(self)
        variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                "`grads` and the variables must match one to one. "
                f"Received: {len(grads)} gradients and {len(variables)} variables."
            )
        self.build(variables)
        self._apply(grads, variables, **rest)

    @backend.compiling.verbatim
    def apply_gradients(self, grads_and_vars: Iterable[Any], **rest: Any) -> Variable:
        """Like ``apply``, for pairs of a gradient and a variable."""
        pairs = list(grads_and_vars)
        self.apply([pair[0] for pair in pairs], [pair[1] for pair in pairs], **rest)
        return self.iterations

    def stateless_apply(
        self,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
        **rest: Any,
    ) -> Any:
        """Like ``apply``, with state in and state out, for jax."""
        state = optimizer_variables, grads, trainable_variables
        return optimizers.stateless_apply(self, *state, **rest)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Scales a loss as the inner optimizer expects."""
        return self.inner_optimizer.scale_loss(loss)

    def exclude_from_weight_decay(
        self, var_list: Any = None, var_names: Any = None
    ) -> None:
        """Tells every optimizer inside which variables not to decay."""
        for inner in optimizers.stack(self):
            if not isinstance(inner, OptimizerWrapper):
                inner.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        if self.built:
            trained = self._inner_variables(list(var_list))
            self.inner_optimizer.finalize_variable_values(trained)

    @property
    def variables(self) -> list[Variable]:
        return [*(self._state() if self.built else ()), *self.inner_optimizer.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        shapes = [tuple(variable.shape) for variable in self.variables]
        received = [tuple(weight.shape) for weight in weights]
        if received != shapes:
            raise ValueError(
                f"`weights` must have the shapes of `variables`, {shapes}. "
                f"Received: {received}. Is the optimizer built?"
            )
        for variable, weight in zip(self.variables, weights, strict=True):
            variable.assign(weight)

    # Keras saves `inner_optimizer` and `wrapper_state`, which hold everything.
    def save_own_variables(self, store: Any) -> None:
        pass

    def load_own_variables(self, store: Any) -> None:
        pass

    def _restore_state(self, arrays: Arrays) -> None:
        # A `tf.train.Checkpoint` may be restored before there are variables.
        self._unclaimed_state = None if self.built else arrays
        if self.built:
            self._restore(arrays)

    @property
    def loss_scale_factor(self) -> Any:
        inner = vars(self).get("inner_optimizer")
        return None if inner is None else inner.loss_scale_factor

    @loss_scale_factor.setter
    def loss_scale_factor(self, factor: Any) -> None:
        if "inner_optimizer" not in vars(self):
            return
        # A `LossScaleOptimizer` sets this on the optimizer that it is given.
        outer = optimizers.scaler_around(self)
        if outer is not None:
            self._check_may_be_scaled()
            optimizers.show_through(outer, is_wrapped=False)
        self.inner_optimizer.loss_scale_factor = factor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor":
            # Keras would skip the setter for a value that is already there.
            object.__setattr__(self, name, value)
        elif name in ASSIGNABLE and (inner := self._accumulators()):
            for accumulator in inner:
                setattr(accumulator, name, value)
        else:
            super().__setattr__(name, value)

    def _accumulators(self) -> list[keras.Optimizer]:
        return [x for x in optimizers.stack(self) if getattr(x, "accumulates", False)]

    def _check_may_be_scaled(self) -> None:
        if self._accumulators() or optimizers.loss_scaler(self):
            raise ValueError(
                f"A `LossScaleOptimizer` cannot go around `{type(self).__name__}`: it "
                "would scale twice, or drop single micro-batches on overflow. Put it "
                'inside: `get_accumulator("optimizer", LossScaleOptimizer(...))`. '
                "Under mixed_float16, `compile` does so for you."
            )

    def _add_loss_scaling(self) -> None:
        if optimizers.loss_scaler(self):
            return
        if isinstance(self.inner_optimizer, OptimizerWrapper):
            self.inner_optimizer._add_loss_scaling()  # noqa: SLF001
            return
        inner = self.inner_optimizer
        self.inner_optimizer = keras.optimizers.LossScaleOptimizer(
            inner, name="loss_scale_optimizer"
        )
        if inner.built:
            optimizers.build_around(self.inner_optimizer, inner)
        optimizers.show_through(self.inner_optimizer)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "inner_optimizer" in vars(self):
            for inner in optimizers.stack(self.inner_optimizer):
                if name != "inner_optimizer" and hasattr(inner, name):
                    return getattr(inner, name)
        raise AttributeError(f"`{type(self).__name__}` has no attribute `{name}`.")

    def get_config(self) -> dict[str, Any]:
        inner = keras.optimizers.serialize(self.inner_optimizer)
        return {"name": self.name, "optimizer": inner}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        inner = keras.optimizers.deserialize(config.pop("optimizer"), custom_objects)
        return cls(inner, **config)


def _no_rate() -> float:
    """Keeps Keras from making a rate variable; the inner optimizer has the real one."""
    return 0.0
