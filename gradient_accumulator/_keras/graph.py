"""Reads the graph of layers in a model."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
from keras import tree

from gradient_accumulator._keras.guards import changed, imported, private
from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._kernel import Variable

Functional = imported("models.functional:Functional")
# Whether `(args, kwargs)` for `keras.Model` make a Functional model.
describes_graph = imported("models.model:functional_init_arguments")


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and everything inside it."""
    return list(private(layer, "_flatten_layers")())


def layers_in(operation: Any) -> list[keras.Layer]:
    """`all_layers`, also for a bare operation or a `Stretch`."""
    outer = operation.operations if isinstance(operation, Stretch) else [operation]
    return [x for y in outer if isinstance(y, keras.Layer) for x in all_layers(y)]


def is_built(layer: keras.Layer) -> bool:
    return all(inner.built for inner in all_layers(layer))


def are_parts_built(model: keras.Model) -> bool:
    """A model that only holds networks for its own step is never built itself."""
    return all(inner.built for inner in all_layers(model) if inner is not model)


def own_variables(layer: keras.Layer) -> list[Variable]:
    """The layer's weights, without those of the layers inside it."""
    trainable = private(layer, "_trainable_variables")
    return [*trainable, *private(layer, "_non_trainable_variables")]


def is_rematerialized(layer: keras.Layer) -> bool:
    return bool(private(layer, "_remat_mode"))


def is_plain_graph(layer: keras.Layer) -> bool:
    """Whether `layer` is a Sequential or Functional model, and no subclass."""
    return type(layer) in (keras.Sequential, Functional)


def is_readable(layer: Any) -> bool:
    """Whether calling it does nothing but run its graph, as keras-hub's models do."""
    if isinstance(layer, Stretch):
        return True
    is_known = getattr(type(layer), "call", None) in (
        Functional.call,
        keras.Sequential.call,
    )
    return is_known and _graph_of(layer) is not None and not layer.activity_regularizer


def _graph_of(layer: Any) -> Any:
    """The Functional model that runs the layer's calls, if there is one."""
    is_sequential = isinstance(layer, keras.Sequential)
    graph = private(layer, "_functional") if is_sequential else layer
    return graph if isinstance(graph, Functional) else None


def share_variables(layer: keras.Layer, source: keras.Layer) -> None:
    """Gives a built layer those of `source`'s variables that match its own."""
    theirs = {(v.name, tuple(v.shape)): v for v in own_variables(source)}
    tracker = private(layer, "_tracker")
    for name, mine in list(vars(layer).items()):
        if not isinstance(mine, keras.Variable):
            continue
        shared = theirs.get((mine.name, tuple(mine.shape)))
        if shared is None:
            continue
        vars(layer)[name] = shared
        for store, (_, variables) in private(tracker, "config").items():
            ids = private(tracker, "stored_ids")[store]
            if id(mine) in ids:
                variables[[v is mine for v in variables].index(True)] = shared
                ids ^= {id(mine), id(shared)}
        if not any(weight is shared for weight in layer.weights):
            raise changed("a layer's `_tracker` no longer holds its weights")
        # On TensorFlow, checkpoints have a list of the layer's variables of their own.
        if hasattr(layer, "_track_trackable"):
            layer._track_trackable(shared, name, overwrite=True)
    # On torch, this lists the layer's parameters again.
    private(layer, "_post_build")()


def call_depths(model: keras.Model, calls: list[keras.Layer]) -> list[int]:
    """For each of a forward pass's `calls`, the most of them on a path that ends there.

    Where a custom layer hides the paths, each call is taken to feed the next.
    """
    counted = {id(layer) for layer in calls}
    depths_so_far: list[tuple[Any, int]] = []

    def through(layer: Any, depth: int) -> int:
        if id(layer) in counted:
            depths_so_far.append((layer, depth + 1))
            return depth + 1
        if not is_readable(layer):
            return depth
        graph = _graph_of(layer)

        def call(operation: Any, *args: Any, **kwargs: Any) -> list[_Depth]:
            reached = [x for x in tree.flatten((args, kwargs)) if isinstance(x, _Depth)]
            nodes = private(operation, "_inbound_nodes")
            outputs = max(len(node.outputs) for node in nodes)
            return [_Depth(through(operation, max(reached)))] * outputs

        run = private(graph, "_run_through_graph")
        inputs = [_Depth(depth)] * len(graph.inputs)
        return int(max(tree.flatten(run(inputs, call_fn=call))))

    through(model, 0)
    if [id(layer) for layer, _ in depths_so_far] == [id(layer) for layer in calls]:
        return [depth for _, depth in depths_so_far]
    return list(range(1, len(calls) + 1))


class _Depth(int):
    """Stands for a tensor while the graph is walked."""


def on_output(handler: Callable[[keras.Layer, Any, Any], None]) -> Hook:
    """Calls `handler(layer, first_argument, outputs)` as each layer returns."""

    def call(original: Any, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        outputs = original(layer, *args, **kwargs)
        handler(layer, next(iter([*args, *kwargs.values()]), None), outputs)
        return outputs

    return Hook(keras.Layer, "__call__", call)


def on_graph(model: Any, handler: Callable[..., None]) -> list[Hook]:
    """If the model is a graph, has `handler(nodes, values, wanted)` run it.

    `values` maps a tensor's key to its value. The handler adds those of `wanted`.
    """
    if isinstance(model, Stretch):
        return [Hook(model, "run", lambda _, *arguments: handler(*arguments))]
    if (graph := _graph_of(model)) is None:
        return []

    def run(_: Any, inputs: Any, operation_fn: Any = lambda op: op) -> Any:
        values = dict(zip(map(id, graph.inputs), tree.flatten(inputs), strict=True))
        wanted = list(map(id, graph.outputs))
        handler([Node.of(x, operation_fn) for x in nodes_of(graph)], values, wanted)
        structure = private(graph, "_outputs_struct")
        return tree.pack_sequence_as(structure, [values[key] for key in wanted])

    return [Hook(graph, "_run_through_graph", run)]


class Node(NamedTuple):
    """One call in a graph, with the keys of the tensors that it takes and gives."""

    operation: Any
    inputs: list[int]
    outputs: list[int]
    # Adds its outputs to a dict that holds its inputs.
    run: Callable[[dict[int, Any]], None]

    @classmethod
    def of(cls, node: Any, operation_fn: Any) -> "Node":
        outputs = list(map(id, node.outputs))

        def run(values: dict[int, Any]) -> None:
            args, kwargs = node.arguments.fill_in(values)
            results = tree.flatten(operation_fn(node.operation)(*args, **kwargs))
            values.update(zip(outputs, results, strict=False))

        return cls(node.operation, list(map(id, node.input_tensors)), outputs, run)


class Stretch:
    """Some of a graph's calls in a row, as a function from tensors to tensors."""

    name = "a part of a graph"

    def __init__(self, nodes: list[Node], takes: list[int], gives: list[int]) -> None:
        self._nodes, self.takes, self.gives = nodes, takes, gives

    @classmethod
    def leading(
        cls, length: int, nodes: list[Node], values: Iterable[int], wanted: list[int]
    ) -> "Stretch":
        """So many of the nodes that are still to run, as `on_graph` describes them."""
        inside, later = nodes[:length], nodes[length:]
        made = [key for node in inside for key in node.outputs]
        needed = {*wanted, *(key for node in later for key in node.inputs)}
        used = {key for node in inside for key in node.inputs}
        # A result that nothing uses is kept as well, or the probe would never see it.
        gives = [key for key in made if key in needed or key not in used]
        return cls(inside, [key for key in values if key in used], gives)

    @property
    def key(self) -> tuple[int, ...]:
        """The same for all stretches of the same nodes."""
        return tuple(key for node in self._nodes for key in node.outputs)

    @property
    def layers(self) -> list[keras.Layer]:
        return [x for x in self.operations if isinstance(x, keras.Layer)]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.takes, inputs, strict=True))
        self.run(self._nodes, values, self.gives)
        return [values[key] for key in self.gives]

    def run(self, nodes: list[Node], values: dict[int, Any], wanted: list[int]) -> None:
        for node in nodes:
            node.run(values)

    @property
    def has_fork(self) -> bool:
        """Whether one of its calls has several outputs."""
        return any(len(node.outputs) > 1 for node in self._nodes)

    @property
    def operations(self) -> list[Any]:
        return [node.operation for node in self._nodes]


def nodes_of(graph: Any) -> list[Any]:
    """The graph's calls, in the order in which Keras runs them."""
    by_depth = private(graph, "_nodes_by_depth")
    nodes = (x for depth in sorted(by_depth, reverse=True) for x in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def has_inner_output(layer: keras.Layer) -> bool:
    """Whether it is a graph that makes one of its outputs from another."""
    if not isinstance(layer, Functional) or len(layer.outputs) < 2:
        return False
    used = {id(x) for node in nodes_of(layer) for x in node.input_tensors}
    return not used.isdisjoint(map(id, layer.outputs))


def operations(layer: keras.Layer) -> list[Any]:
    """All the layers inside, and the bare operations in the graphs among them."""
    layers = all_layers(layer)
    graphs = (x for x in layers if isinstance(x, Functional))
    bare = (x for graph in graphs for x in graph.operations)
    return [*layers, *(x for x in bare if not isinstance(x, keras.Layer))]


def on_time_distributed(handler: Callable[..., Any]) -> Hook:
    """Has `handler(layer, call, (args, kwargs))` stand in for that layer's `call`."""

    def call(original: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        return handler(layer, functools.partial(original, layer), (args, kwargs))

    return Hook(keras.layers.TimeDistributed, "call", call)


def on_lookup(handler: Callable[[Any, Any], Any]) -> Hook:
    """Passes each embedding's output through `handler(ids, vectors)`."""

    def call(original: Any, layer: keras.Layer, inputs: Any) -> Any:
        return handler(inputs, original(layer, inputs))

    return Hook(keras.layers.Embedding, "call", call)
