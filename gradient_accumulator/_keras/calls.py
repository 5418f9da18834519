"""Steps in on the calls of layers, and repeats one later as it ran at first."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras

from gradient_accumulator._keras import threads
from gradient_accumulator._keras.batch_norm import is_symbolic
from gradient_accumulator._keras.graph import is_built
from gradient_accumulator._keras.guards import changed, imported
from gradient_accumulator._keras.patching import Hook, as_it_is, call_with
from gradient_accumulator._keras.symbolic import entry_of
from gradient_accumulator._keras.variables import get_global

T = TypeVar("T")
# Takes a layer, its `call`, and the arguments of that as `(args, kwargs)`.
CallHandler = Callable[[keras.Layer, Callable[..., Any], Any], Any]

_CallContext = imported("layers.layer:CallContext")
output_spec = imported("backend:compute_output_spec")
_Cond = imported("ops.core:Cond")
_ENTRIES = ("__call__", "stateless_call")
_CALLED = keras.Layer, keras.Operation


def on_call(handler: CallHandler) -> list[Hook]:
    """Has `handler` stand in for each layer's `call`.

    By then, Keras has built the layer and worked out its masks and `training`.
    """

    def enter(
        entry: str, original: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any
    ) -> Any:
        def call(own: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(call_with, [as_it_is(layer, name)], _apply, own)
            if infers_shapes(args, kwargs):
                return run(args, kwargs)
            # Before Keras 3.16, `stateless_call` makes no context.
            if entry == "__call__" and not is_inside_layer():
                raise changed("`current_call_ctx` is gone")
            return handler(layer, lambda *a, **k: run(a, k), (args, kwargs))

        name = entry_of(layer)
        hooks = [Hook(layer, name, call), no_remat(layer)]
        return call_with(hooks, _apply, original, (layer, *args), kwargs)

    return [Hook(keras.Layer, x, functools.partial(enter, x)) for x in _ENTRIES]


def on_operation(
    handler: Callable[[Any, Callable[[Any], Any], Any], Any],
) -> list[Hook]:
    """Has `handler(operation, function, arguments)` stand in for each call.

    That is of a layer, or of a bare operation in a graph. `function(arguments)` makes
    the call, with all that Keras does around a layer's `call`.
    """

    def call(
        owner: type, original: Any, operation: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        def function(arguments: Any) -> Any:
            return original(operation, *arguments[0], **arguments[1])

        # A layer's call goes on to that of its base class.
        is_repeat = owner is keras.Operation and isinstance(operation, keras.Layer)
        if is_repeat or infers_shapes(args, kwargs):
            return function((args, kwargs))
        return handler(operation, function, (args, kwargs))

    return [Hook(x, "__call__", functools.partial(call, x)) for x in _CALLED]


def on_no_operation() -> list[Hook]:
    """Undoes `on_operation`."""
    return [as_it_is(owner, "__call__") for owner in _CALLED]


def instead_of_cond(handler: Callable[[Any, Any, Any], Any]) -> Hook:
    """Has `handler(condition, if_true, if_false)` stand in for `keras.ops.cond`."""

    def call(_: Any, __: Any, pred: Any, true_fn: Any, false_fn: Any) -> Any:
        return handler(pred, true_fn, false_fn)

    return Hook(_Cond, "call", call)


def of_any_length() -> Hook:
    """Lets a model take other sizes than its `Input` has, if its layers can."""

    def check(original: Any, layer: keras.Layer, /, *args: Any) -> None:
        if not isinstance(layer, keras.Model):
            original(layer, *args)

    return Hook(keras.Layer, "_assert_input_compatibility", check)


def no_remat(only: keras.Layer | None = None) -> Hook:
    """Switches Keras's rematerialization off, for all layers or `only` for one.

    It would call a layer again, outside hooks and scopes.
    """

    def remat(
        original: Any, layer: Any, call: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if only is None or layer is only:
            return call
        return original(layer, call, *args, **kwargs)

    return Hook(keras.Layer, "rematerialized_call", remat)


def on_remat(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Hook:
    """Has Keras rematerialize `wrap(call)`, in place of a layer's `call`."""

    def remat(
        original: Any, layer: Any, call: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return original(layer, functools.wraps(call)(wrap(call)), *args, **kwargs)

    return Hook(keras.Layer, "rematerialized_call", remat)


def instead_of_remat(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Hook:
    """Has Keras run `wrap(call)` once, where it would rematerialize a layer's call."""
    return Hook(keras.Layer, "rematerialized_call", lambda _, __, f, *a, **k: wrap(f))


def on_no_call() -> list[Hook]:
    """Undoes `on_call`."""
    return [as_it_is(keras.Layer, name) for name in _ENTRIES]


def on_callable(cls: type, handler: Callable[..., Any]) -> Hook:
    """Sends the calls of a class's objects to `handler(original, object, ...)`."""
    return Hook(cls, "__call__", handler)


def on_function(module: Any, name: str, handler: Callable[..., Any]) -> Hook:
    """Sends the calls of a module's function to `handler(name, original, ...)`."""
    return Hook(module, name, functools.partial(handler, name))


def _apply(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    return function(*args, **kwargs)


def infers_shapes(*arguments: Any) -> bool:
    """Whether a call with these arguments only builds, and computes nothing."""
    leaves = keras.tree.flatten(arguments)
    return is_symbolic() or any(isinstance(x, keras.KerasTensor) for x in leaves)


def is_inside_layer() -> bool:
    return get_global("current_call_ctx") is not None


class Surroundings(NamedTuple):
    """What Keras passes down to a layer beside its arguments, such as `training`."""

    context: Any
    autocast: Any

    @classmethod
    def now(cls) -> "Surroundings":
        context = get_global("current_call_ctx")
        return cls(copy.copy(context), get_global("autocast_scope"))

    @property
    def settings(self) -> dict[str, Any]:
        inner = ("entry_layer", "calls_by_layer")
        attributes = vars(self.context) if self.context else {}
        return {name: value for name, value in attributes.items() if name not in inner}

    def run(self, function: Callable[[], T]) -> tuple[T, "Surroundings"]:
        """Calls `function` in a copy of these, and returns that copy too."""
        own = self._replace(context=self.context and _CallContext(entry_layer=None))
        if own.context:
            vars(own.context).update(self.settings)
        scopes = {"current_call_ctx": own.context, "autocast_scope": own.autocast}
        with threads.using(scopes):
            return function(), own

    def pass_on(self) -> None:
        """In Keras, a `training` that one layer was given holds for the next too."""
        if (context := get_global("current_call_ctx")) is not None:
            vars(context).update(self.settings)


def build_inside(
    layers: Sequence[keras.Layer], function: Callable[..., Any], tensors: Sequence[Any]
) -> None:
    """Builds the layers that `function(tensors)` would, without computing."""
    if not all(map(is_built, layers)):
        dtypes = (keras.backend.standardize_dtype(x.dtype) for x in tensors)
        specs = map(keras.KerasTensor, (tuple(x.shape) for x in tensors), dtypes)
        output_spec(lambda *leaves: (function(leaves), [])[1], *specs)
