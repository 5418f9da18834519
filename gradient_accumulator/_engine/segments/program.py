"""Reads a network's forward pass as a flat list of calls, which can run apart.

Keras itself runs the pass, once, while this looks on. So each call is noted with just
the `training`, the masks and the precision that Keras gives it, however the graphs
are nested. A layer whose code can't be read is one call, whatever is inside it.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops, tree
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.segments.values import (
    OTHER,
    Value,
    Values,
    restored,
    value_of,
)
from gradient_accumulator._engine.step.forward_pass import StopPass
from gradient_accumulator._engine.window import bytes_of
from gradient_accumulator._keras import (
    attributes,
    batch_norm,
    call_with,
    calls,
    graph,
    losses,
    random,
)
from gradient_accumulator._keras.calls import Surroundings
from gradient_accumulator._keras.variables import WatchedSandbox
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.normalization import AccumulatingBatchNormalization

RunCall = Callable[[list[Any]], Any]


class Unreadable(BaseException):
    """Says why the calls can't run apart. Keras would rewrap an `Exception`."""


class Call(NamedTuple):
    """One call of a layer or an operation, or the way into a graph."""

    operation: Any
    run: RunCall
    surroundings: Surroundings
    inputs: list[int]
    # Whether each input still has its mask by then. Attention takes it off, for one.
    has_mask: list[bool]
    outputs: list[int]
    # The numbers of its calls of batch norm in training mode.
    norms: Sequence[int] = ()
    # Whether batch norm gets its first input as it is, and no mask.
    is_bare: bool = False
    # The keys of the values that it gives to `add_loss`.
    losses: Sequence[int] = ()
    variables: Sequence[Variable] = ()
    seeds: Sequence[Variable] = ()
    # Whether any code of the user's runs in it, and whether it may draw random numbers.
    is_custom: bool = False
    is_random: bool = False

    @property
    def is_norm(self) -> bool:
        """Whether it normalizes its first input, and does nothing before that."""
        known = BatchNorm.call, AccumulatingBatchNormalization.call
        return bool(self.norms) and type(self.operation).call in known

    @property
    def hides_norms(self) -> bool:
        return bool(self.norms) and not self.is_norm

    def arguments(self, values: Values) -> list[Any]:
        pairs = zip(self.inputs, self.has_mask, strict=True)
        return [restored(values[key], has_mask) for key, has_mask in pairs]

    def __call__(self, values: Values) -> Values:
        arguments = self.arguments(values)
        results, _ = self.surroundings.run(lambda: self.run(arguments))
        return dict(zip(self.outputs, map(value_of, results), strict=False))


class Program(NamedTuple):
    """A forward pass. The keys of its inputs count up from 0."""

    calls: list[Call]
    # Puts the network's result together. Its inputs are that result's tensors.
    end: Call
    # The layer of each batch norm call in training mode.
    norms: list[keras.Layer]
    # For each key of a value of `add_loss`, the layer that added it.
    adders: dict[int, keras.Layer]
    # Each tensor's bytes in the pass that was read, or None if it can't be stored.
    sizes: dict[int, int | None]

    def result(self, values: Values) -> Any:
        return self.end.run(self.end.arguments(values))


def read_program(network: Any, run: RunCall, inputs: list[Value]) -> Program:
    """Watches `run(inputs)`, which calls the graph `network`. It changes no state."""
    if not graph.is_readable(network):
        raise Unreadable(f"`{type(network).__name__}` has a `call` of its own")
    reader = _Reader(inputs)
    hooks = [
        batch_norm.on_training_call(reader.on_norm),
        losses.on_add_loss(reader.on_add_loss),
        calls.instead_of_remat(reader.on_remat),
    ]
    input_keys, tensors = list(range(len(inputs))), list(map(restored, inputs))
    with backend.slices.aside():
        keys, result = call_with(hooks, reader.graph, network, run, input_keys, tensors)
    structure = tree.map_structure(lambda _: 0, result)
    pack = functools.partial(tree.pack_sequence_as, structure)
    end = reader.begin(network, pack, keys, tree.flatten(result))
    sizes = dict(enumerate(map(_size, reader.values)))
    return Program(reader.calls, end, reader.norms, reader.adders, sizes)


class _Reader:
    def __init__(self, inputs: list[Value]) -> None:
        # A tensor's key is its place in this list.
        self.values = list(inputs)
        self.calls: list[Call] = []
        self.norms: list[keras.Layer] = []
        self.adders: dict[int, keras.Layer] = {}
        # What the latest call of batch norm got, unless it also got a mask.
        self._unmasked: Tensor | None = None

    def on_norm(self, layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        self.norms.append(layer)
        self._unmasked = inputs if mask is None else None
        # Only shapes matter here, and this keeps the values in range at little cost.
        return ops.tanh(ops.cast(inputs, layer.compute_dtype))

    def on_add_loss(self, layer: keras.Layer, value: Tensor) -> Tensor:
        self.adders[self._note(ops.convert_to_tensor(value))] = layer
        return value

    def on_remat(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            before, outputs = len(self.norms), call(*args, **kwargs)
            # Keras then moves the statistics twice, which only the sweeps follow.
            if len(self.norms) > before:
                raise Unreadable("Keras rematerializes a batch norm layer")
            return outputs

        return run

    def _note(self, result: Any) -> int:
        self.values.append(value_of(result))
        return len(self.values) - 1

    def begin(
        self, operation: Any, run: RunCall, keys: list[int], tensors: Any
    ) -> Call:
        """What is known of a call before it runs."""
        masks = [value_of(x).get("mask") for x in tensors]
        for key, mask in zip(keys, masks, strict=True):
            if mask is not None and mask is not self.values[key].get("mask"):
                raise Unreadable("a layer changes the mask of its own input")
        now = Surroundings.now()
        if any(map(attributes.is_tensor, tree.flatten(now.settings))):
            raise Unreadable("a setting such as `training` is a tensor")
        return Call(operation, run, now, keys, [x is not None for x in masks], [])

    def graph(
        self, network: Any, run: RunCall, keys: list[int], tensors: list[Any]
    ) -> tuple[list[int], Any]:
        """Returns the keys of the graph's outputs, and what `run` has returned."""
        entry = self.begin(
            network, functools.partial(_enter, network, run), keys, tensors
        )
        results: dict[int, Any] = {}

        def inside(nodes: list[graph.Node], values: Any, wanted: list[int]) -> None:
            local = {name: self._note(x) for name, x in values.items()}
            self.calls.append(entry._replace(outputs=list(local.values())))
            for node in nodes:
                is_graph = graph.is_readable(node.operation) and _has_norm(node)
                made, outputs = (self.graph if is_graph else self._layer)(
                    node.operation,
                    functools.partial(_run_node, node),
                    [local[name] for name in node.inputs],
                    [values[name] for name in node.inputs],
                )
                local.update(zip(node.outputs, made, strict=False))
                values.update(zip(node.outputs, outputs, strict=False))
            results.update({i: (local[x], values[x]) for i, x in enumerate(wanted)})

        result = call_with(graph.on_graph(network, inside), run, tensors)
        if [*map(id, tree.flatten(result))] != [id(x) for _, x in results.values()]:
            raise Unreadable(f"{network.name!r} changes the outputs of its graph")
        return [key for key, _ in results.values()], result

    def _layer(
        self, operation: Any, run: RunCall, keys: list[int], tensors: list[Any]
    ) -> tuple[list[int], Any]:
        call = self.begin(operation, run, keys, tensors)
        is_layer = isinstance(operation, keras.Layer)
        layers = graph.all_layers(operation) if is_layer else []
        custom = [x for x in layers if not stock.runs_only_keras(x)]
        held = [x for layer in custom for x in attributes.tensors(layer)]
        norms, adders = len(self.norms), len(self.adders)
        with WatchedSandbox(()) as sandbox:
            outputs = run(tensors)
        after = (x for layer in custom for x in attributes.tensors(layer))
        if not {*map(id, after)} <= {*map(id, held)}:
            raise Unreadable(f"{operation.name!r} keeps a tensor as an attribute")
        written = [variable for variable, _ in sandbox.writes]
        seeds = random.seed_states(operation) if is_layer and written else []
        if not {*map(id, written)} <= {*map(id, seeds)}:
            raise Unreadable(f"{operation.name!r} moves some state at each call")
        owners = [*layers[:1], *self.norms[norms:]]
        variables = [*sandbox.reads.values(), *(v for x in owners for v in x.variables)]
        call = call._replace(
            norms=range(norms, len(self.norms)),
            is_bare=tensors[0] is self._unmasked,
            losses=list(self.adders)[adders:],
            outputs=list(map(self._note, outputs)),
            variables=[*variables, *written],
            seeds=written,
            is_custom=bool(custom),
            is_random=bool(custom) or any(map(random.has_generator, layers)),
        )
        self.calls.append(call)
        return call.outputs, outputs


def _has_norm(node: graph.Node) -> bool:
    layers = graph.all_layers(node.operation)
    return any(isinstance(x, BatchNorm) and x.trainable for x in layers)


def _run_node(node: graph.Node, arguments: list[Any]) -> list[Any]:
    values = dict(zip(node.inputs, arguments, strict=True))
    node.run(values)
    return [values[name] for name in node.outputs]


def _enter(network: Any, run: RunCall, arguments: list[Any]) -> list[Any]:
    """Has Keras check and convert a graph's inputs, and stops it there."""
    entered: list[Any] = []

    def inside(nodes: Any, values: dict[int, Any], wanted: Any) -> None:
        entered.extend(values.values())
        raise StopPass

    with contextlib.suppress(StopPass):
        call_with(graph.on_graph(network, inside), run, arguments)
    return entered


def _size(value: Value) -> int | None:
    if OTHER in value or not all(map(backend.slices.is_dense, value.values())):
        return None
    return sum(map(bytes_of, value.values()))
