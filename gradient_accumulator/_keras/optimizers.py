"""Looks into stacks of optimizers, and steps in on what they do."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from gradient_accumulator._keras import attributes, frames
from gradient_accumulator._keras.guards import changed, private, set_private
from gradient_accumulator._keras.patching import Hook, call_with
from gradient_accumulator._kernel import Variable

_AVERAGES = "_model_variables_moving_average"


def stack(optimizer: Any) -> Iterator[Any]:
    """The optimizer and all those inside it, outermost first."""
    yield optimizer
    if hasattr(optimizer, "inner_optimizer"):
        yield from stack(optimizer.inner_optimizer)
    else:
        for inner in getattr(optimizer, "optimizers", ()):
            yield from stack(inner)


def is_innermost(optimizer: Any) -> bool:
    """Whether it wraps no other optimizer, and so makes its updates itself."""
    return len(list(stack(optimizer))) == 1


def learning_rates(optimizer: Any) -> list[float]:
    """Those that a callback can assign, in the optimizer and all inside it."""
    variables = (v for x in stack(optimizer) if x is not None for v in x.variables)
    rates = {id(v): v for v in variables if v.name == "learning_rate"}
    return [float(v.numpy()) for v in rates.values()]


def built_variables(optimizer: Any) -> list[Variable]:
    return list(private(optimizer, "_trainable_variables"))


def mark_built(optimizer: Any, variables: Sequence[Variable]) -> None:
    """Records the variables, without the slots that `build` would create."""
    set_private(optimizer, "_trainable_variables", list(variables))
    optimizer.built = True


def build_around(outer: Any, inner: Any) -> None:
    """Builds `outer`, and keeps it from building `inner` a second time."""
    call_with([no_build(inner)], outer.build, built_variables(inner))


def no_build(optimizer: Any) -> Hook:
    """Leaves an optimizer, or those of a class, as they are when asked to build."""
    return instead_of(optimizer, "build", lambda *_: None)


def held_by(model: keras.Model) -> list[Any]:
    """The optimizers among the model's attributes, with those inside them."""
    outers = (x for x in attributes.held(model) if isinstance(x, keras.Optimizer))
    return [inner for outer in outers for inner in stack(outer)]


def model_building(optimizer: Any) -> keras.Model | None:
    """The model that is building this optimizer outside training, as when it loads."""
    calls = frames.running("compile_from_config", "evaluate", "test_on_batch")
    models = (x for call in calls if isinstance(x := call.get("self"), keras.Model))
    return next((x for x in models if any(o is optimizer for o in held_by(x))), None)


def show_averages(optimizer: Any, averages: list[Variable]) -> None:
    """Puts moving averages where `SwapEMAWeights` looks for them."""
    vars(optimizer)[_AVERAGES] = averages


def hide_from_swap(name: str) -> None:
    """Raises from an attribute's lookup, if `SwapEMAWeights` asks what is inside."""
    if name in ("inner_optimizer", "optimizers"):
        asker = frames.caller(2).frame.f_globals.get("__name__")
        if asker == keras.callbacks.SwapEMAWeights.__module__:
            raise AttributeError(name)


def show_through(outer: Any, is_wrapped: bool = True) -> None:
    """Lets callbacks, which look one wrapper deep, see the bottom of a stack."""
    inners = list(stack(outer))[1:]
    # `SwapEMAWeights` would look for averages in the groups, and not around them.
    hides_groups = is_wrapped and any(_AVERAGES in vars(x) for x in inners)
    if hides_groups:
        vars(outer).pop("optimizers", None)
    for inner in inners:
        shows_groups = not hides_groups and hasattr(inner, "optimizers")
        if shows_groups and not hasattr(outer, "optimizers"):
            vars(outer)["optimizers"] = inner.optimizers
        if is_innermost(inner) and inner.built and inner.use_ema:
            private(inner, _AVERAGES)
        if hasattr(inner, _AVERAGES) and not hasattr(outer, "optimizers"):
            vars(outer).setdefault(_AVERAGES, getattr(inner, _AVERAGES))


def stateless_apply(optimizer: Any, *arguments: Any, **options: Any) -> Any:
    """Keras's `stateless_apply`, with `options` for the `apply` that it calls."""
    hook = Hook(optimizer, "apply", lambda f, *a: f(*a, **options), must_run=True)
    return call_with([hook], keras.Optimizer.stateless_apply, optimizer, *arguments)


def instead_of(owner: Any, method: str, function: Callable[..., Any]) -> Hook:
    """Calls `function` in place of a method of any object, or of a class."""
    return Hook(owner, method, lambda _, *args, **kwargs: function(*args, **kwargs))


def check_each_update(optimizer: Any, check: Callable[[Any, Any], None]) -> None:
    """Has `check(gradients, variables)` precede each update, until it raises."""
    own = vars(optimizer).get("apply")

    def apply(grads: Any, trainable_variables: Any = None, **options: Any) -> Any:
        grads, passed = list(grads), trainable_variables
        is_implied = passed is None and optimizer.built
        try:
            check(grads, built_variables(optimizer) if is_implied else passed or ())
        except Exception:
            del vars(optimizer)["apply"]
            vars(optimizer).update({"apply": own} if own else {})
            raise
        # The class's method is looked up each time, as it may be hooked by then.
        stock = functools.partial(type(optimizer).apply, optimizer)
        return (own or stock)(grads, passed, **options)

    vars(optimizer)["apply"] = apply


def no_all_reduce(outer: Any) -> list[Hook]:
    """On TensorFlow, keeps optimizers from summing over the replicas again."""
    name, skipped = "_all_reduce_sum_gradients", []

    def skip(_: Any, gradients_and_variables: Any) -> list[Any]:
        skipped.append(True)
        return list(gradients_and_variables)

    # `must_run` won't do, as an update that overflowed rightly calls neither.
    def update_step(original: Any, *args: Any) -> Any:
        if not skipped:
            raise changed(f"it no longer calls `{name}`")
        return original(*args)

    # A loss scaler may start new threads for the replicas, in which to update.
    return [
        Hook(optimizer, method, handler, all_threads=True)
        for optimizer in stack(outer)
        for method, handler in ((name, skip), ("update_step", update_step))
    ]


def changing_only_if(
    outer: Any,
    variables: Sequence[Variable],
    run_if: Callable[[Variable, Callable[[], None]], None],
) -> list[Hook]:
    """Has `run_if(variable, change)` make each change that an update makes to these.

    A variable with no gradient gets no step, no decay and no constraint, and its slots
    stay as they are. Those are the changes; moving averages go on for all variables.
    """

    def update_step(
        original: Any, self: Any, gradient: Any, variable: Any, rate: Any
    ) -> None:
        run_if(variable, lambda: original(self, gradient, variable, rate))

    def decay(original: Any, decayed: Sequence[Variable]) -> None:
        for variable in decayed:
            run_if(variable, functools.partial(original, [variable]))

    def constrain(original: Any, variable: Variable) -> Any:
        # Keras assigns the result, which is then the value that the variable has.
        run_if(variable, lambda: variable.assign(original(variable)))
        return keras.ops.convert_to_tensor(variable)

    innermost = list(filter(is_innermost, stack(outer)))
    # The classes are hooked, because `no_all_reduce` hooks the same method of objects.
    hooks = [Hook(type(x), "update_step", update_step) for x in innermost]
    decaying = (x for x in innermost if x.weight_decay is not None)
    hooks += [Hook(x, "_apply_weight_decay", decay) for x in decaying]
    hooks += [Hook(v, "_constraint", constrain) for v in variables if v.constraint]
    # TensorFlow's replicas update in other threads.
    return [hook._replace(all_threads=True) for hook in hooks]


class ScaledInside(LossScaleOptimizer):
    """An optimizer that `compile` takes for a loss scaler.

    Scaling around an accumulator would drop single micro-batches on overflow, and shift
    every later window. Under mixed_float16, `compile` puts a `LossScaleOptimizer`
    around any optimizer that isn't one. So a wrapper is one, and holds the real one.
    """

    def _add_loss_scaling(self) -> None:
        raise NotImplementedError

    def __bool__(self) -> bool:
        # This is all that `compile` asks of an optimizer that it is about to scale.
        call = next((c for c in frames.running("compile") if c.is_keras), None)
        if not (call and call.get("optimizer") is self and call.get("auto_scale_loss")):
            return True
        if call.get("self").dtype_policy.name == "mixed_float16":
            self._add_loss_scaling()
        return True


class _Asked(BaseException):
    """Ends `compile` before it creates any variable."""


class _Probe(ScaledInside):
    # Without Keras's constructor, this has no variables and tracks nothing.
    __init__, __setattr__ = object.__init__, object.__setattr__

    def _add_loss_scaling(self) -> None:
        raise _Asked


def check_compile_asks() -> None:
    """Raises unless `compile` still tells a wrapper when it needs loss scaling."""
    with contextlib.suppress(_Asked):
        model = keras.Model(name="probe", dtype="mixed_float16")
        model.compile(_Probe())
        raise changed("its `compile` decides on loss scaling in another way")


def loss_scaler(optimizer: Any) -> Any:
    """The dynamic loss scaler in the stack, or None."""
    return next(filter(_is_scaler, stack(optimizer)), None)


def _is_scaler(optimizer: Any) -> bool:
    is_wrapper = isinstance(optimizer, ScaledInside)
    return isinstance(optimizer, LossScaleOptimizer) and not is_wrapper


def scaler_around(inner: Any) -> Any:
    """The loss scaler, if any, that is being made or built around `inner`."""
    outers = (call.get("self") for call in frames.running("__init__", "build"))
    holding = (x for x in outers if _is_scaler(x) and any(o is inner for o in stack(x)))
    return next(holding, None)


def scales_loss(optimizer: Any) -> bool:
    return bool(optimizer and (loss_scaler(optimizer) or optimizer.loss_scale_factor))


def report_overflow(scaler: Any) -> None:
    """Halves the scale, as a gradient that isn't finite would."""
    private(scaler, "_stateful_handle_non_finite_grads")()
