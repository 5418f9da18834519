"""Finds the calls that a layer's own code makes, and traces that code without them.

These *inner calls* are of other layers, of batch norm's own `call`, of `add_loss`, of
`keras.random` and of long attention. A first run makes them all, to learn what they
return. A second is traced, with each of their results as an input and each of their
arguments as an output. So the trace has only the glue, whatever they do inside.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import keras
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import Pause
from gradient_accumulator._backends.traces import Spec, Trace, Untraceable
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness, stock
from gradient_accumulator._engine.analysis.pieces import Template
from gradient_accumulator._engine.deferred.tensor import Deferred
from gradient_accumulator._engine.segments import attention
from gradient_accumulator._engine.segments.effects import KEEPS_TENSOR, Effects
from gradient_accumulator._keras import (
    attributes,
    batch_norm,
    call_with,
    calls,
    graph,
    losses,
    random,
)
from gradient_accumulator._keras.attention import attend, instead_of_attention
from gradient_accumulator._keras.calls import Surroundings
from gradient_accumulator._keras.variables import Sandbox, WatchedSandbox
from gradient_accumulator._kernel import Tensor

Kind = Literal["layer", "norm", "loss", "draw", "attention"]
_FICKLE = "makes other calls from one pass to the next"
_TRANSFORMED = "calls a layer inside a map, a loop, a gradient or `torch.autocast`"


class Form(NamedTuple):
    """Some arguments or results, without the tensors themselves."""

    template: Template
    specs: list[Spec]

    @classmethod
    def of(cls, nested: Any) -> tuple["Form", list[Tensor]]:
        if any(isinstance(x, Deferred) for x in keras.tree.flatten(nested)):
            raise Untraceable("has a chunked head")
        template, tensors = Template.of(nested)
        if not all(map(backend.slices.is_dense, tensors)):
            raise Untraceable("handles a sparse or a ragged tensor")
        return cls(template, list(map(Spec.of, tensors))), tensors


class InnerCall(NamedTuple):
    kind: Kind
    # The layer that is called, or else the one whose code makes the call.
    operation: keras.Layer
    # Takes the arguments, and makes the call.
    function: Callable[[Any], Any]
    arguments: Form
    results: Form
    surroundings: Surroundings
    # Set if the code has switched gradients off for it.
    pause: Pause | None = None


class Glue(NamedTuple):
    """A trace of the layer's own code.

    Its inputs are the layer's tensors, each inner call's results, and the variables.
    Its outputs are each inner call's arguments, and then the layer's results.
    """

    trace: Trace
    calls: list[InnerCall]
    results: Form


class LayerCode:
    """`run(tensors)` calls the layer. `on_norm` stands in for all batch norm."""

    def __init__(
        self,
        layer: keras.Layer,
        run: Callable[[list[Any]], Any],
        tensors: list[Any],
        on_norm: batch_norm.NormHandler,
    ) -> None:
        self._layer, self._run, self._start = layer, run, Surroundings.now()
        self._on_norm, self._calls = on_norm, list[InnerCall]()
        self._layers = graph.all_layers(layer)
        self._held = set(map(id, self._layers))
        self.inputs, _ = Form.of(tensors)
        effects = Effects([x for x in self._layers if not stock.runs_only_keras(x)])
        with WatchedSandbox(()) as sandbox:
            outputs, self.end = self._start.run(lambda: self._with(self._make, tensors))
        # The glue, or an inner call, would go on reading this run's tensor.
        if effects.keeps_tensor():
            raise Untraceable(KEEPS_TENSOR)
        self._results, _ = Form.of(outputs)
        self.variables = list(sandbox.reads.values())
        inner = {id(x.operation): x.operation for x in self._calls if x.kind == "layer"}
        apart = {id(x) for each in inner.values() for x in graph.all_layers(each)}
        self._own = [x for x in self._layers if id(x) not in apart]

    def _with(self, handler: Callable[..., Any], tensors: list[Any]) -> Any:
        """Runs the layer, with `handler` standing in for each inner call."""

        def on_operation(operation: Any, function: Any, arguments: Any) -> Any:
            if operation is self._layer or not isinstance(operation, keras.Layer):
                return function(arguments)
            # A layer that the code makes anew each time, such as `Add()`, is glue.
            if id(operation) in self._held or operation.variables:
                return handler("layer", operation, function, arguments)
            return function(arguments)

        def on_norm(layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
            function = functools.partial(_normalize, layer)
            return handler("norm", layer, function, [inputs, mask])

        def on_add_loss(layer: keras.Layer, value: Any) -> None:
            function = functools.partial(_add_loss, layer)
            handler("loss", layer, function, value)

        def on_draw(function: Any, arguments: Any) -> Tensor:
            return handler("draw", self._layer, function, arguments)

        def on_attention(function: Any, arguments: Any) -> Tensor:
            if not attention.is_sliced(arguments):
                return function(arguments)
            return handler("attention", self._layer, attend, arguments)

        hooks = [
            *calls.on_operation(on_operation),
            instead_of_attention(on_attention),
            batch_norm.on_training_call(on_norm),
            losses.instead_of_add_loss(on_add_loss),
            *random.instead_of_draws(on_draw),
        ]
        return call_with(hooks, self._run, tensors)

    def _make(self, kind: Kind, operation: Any, function: Any, arguments: Any) -> Any:
        before, now = Form.of(arguments)[0], Surroundings.now()
        hooks = [
            *calls.on_no_operation(),
            *attention.hooks(),
            batch_norm.on_training_call(self._on_norm),
            losses.instead_of_add_loss(lambda layer, value: None),
            *random.instead_of_draws(lambda draw, arguments: draw(arguments)),
        ]
        results = call_with(hooks, function, arguments)
        after = Form.of(results)[0]
        self._calls.append(InnerCall(kind, operation, function, before, after, now))
        return results

    def trace(self) -> Glue:
        """Raises `Untraceable` unless the trace shows all that the code does."""
        forms = [self.inputs, *(call.results for call in self._calls)]
        specs = [spec for form in forms for spec in form.specs]
        specs += map(Spec.of, self.variables)
        traced: list[tuple[list[InnerCall], Form]] = []
        saved = attributes.SavedAttributes(self._layers)
        containers = attributes.SavedContainers(self._own)
        try:
            trace = backend.trace(functools.partial(self._glue, traced, saved), specs)
            has_changed = saved.have_changed()
        except Exception as error:
            if harness.is_final(error):
                raise
            raise Untraceable(messages.why_untraceable(error)) from None
        finally:
            saved.restore()
            containers.restore()
        if has_changed:
            raise Untraceable("changes one of its attributes at each call")
        for key in trace.constants:
            if key in trace.live or trace.specs[key].dtype == "resource":
                raise Untraceable("reads a variable by the framework's own means")
        copied = {x.results[0]: x.operands[0] for x in trace.nodes if x.name == "clone"}
        trace.outputs = [copied.get(key, key) for key in trace.outputs]
        return Glue(trace, *traced[-1])

    def _glue(
        self,
        traced: list[Any],
        saved: attributes.SavedAttributes,
        tensors: list[Tensor],
    ) -> list[Tensor]:
        remaining, made, outputs = iter(tensors), list[InnerCall](), list[Tensor]()
        outermost = backend.slices.transformations([])

        def filled(form: Form) -> Any:
            return form.template.filled([next(remaining) for _ in form.specs])

        def give(nested: Any, like: Form) -> Form:
            form, parts = Form.of(nested)
            if form.specs != like.specs:
                raise Untraceable(_FICKLE)
            # On torch, later code may write to a tensor, so this takes a copy.
            outputs.extend(backend.slices.snapshot(x, True) for x in parts)
            return form

        def skip(kind: Kind, operation: Any, function: Any, arguments: Any) -> Any:
            known = next(iter(self._calls[len(made) :]), None)
            if not (known and known.kind == kind and known.operation is operation):
                raise Untraceable(_FICKLE)
            # The call will be made later, outside whatever the code has set up for it.
            if backend.slices.transformations(Template.of(arguments)[1]) != outermost:
                raise Untraceable(_TRANSFORMED)
            if kind == "layer" and saved.have_changed(graph.all_layers(operation)):
                raise Untraceable(
                    f"sets an attribute of {operation.name!r} for its call"
                )
            form, pause = give(arguments, known.arguments), backend.slices.pause()
            made.append(known._replace(arguments=form, pause=pause))
            return filled(known.results)

        values = tensors[len(tensors) - len(self.variables) :]
        weights = list(zip(self.variables, values, strict=True))
        backend.slices.stand_for(weights)
        inputs = filled(self.inputs)
        with Sandbox(weights) as sandbox:
            results, _ = self._start.run(lambda: self._with(skip, inputs))
        if sandbox.writes:
            raise Untraceable("moves some state at each call")
        if len(made) != len(self._calls):
            raise Untraceable(_FICKLE)
        traced.append((made, give(results, self._results)))
        return outputs


def _normalize(layer: keras.Layer, arguments: list[Any]) -> Tensor:
    return BatchNorm.call(layer, arguments[0], True, arguments[1])


def _add_loss(layer: keras.Layer, value: Any) -> None:
    keras.Layer.add_loss(layer, value)
