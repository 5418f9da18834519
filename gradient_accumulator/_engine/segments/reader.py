"""Reads a network's forward pass as a `Program`.

Keras itself runs the pass while this looks on. So each call is noted with just the
`training`, the masks and the precision that Keras gives it, however the layers are
nested. A layer with batch norm inside is taken apart: a graph by its nodes, and any
other as `opening` describes. So are those that a `Detail` asks for. The rest are one
call each, whatever is inside them.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
from keras import ops, tree
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Untraceable
from gradient_accumulator._checks import Refusal
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.batch import bytes_of
from gradient_accumulator._engine.segments.effects import KEEPS_TENSOR, Effects
from gradient_accumulator._engine.segments.opening import Opened, Step
from gradient_accumulator._engine.segments.program import (
    Call,
    Detail,
    Program,
    Unreadable,
)
from gradient_accumulator._engine.segments.values import (
    OTHER,
    Value,
    restored,
    value_of,
)
from gradient_accumulator._engine.step.forward_pass import StopPass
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
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.normalization import AccumulatingBatchNormalization

# Takes a list of tensors, with their masks on them.
Run = Callable[[list[Any]], Any]
# The keys of a call's results, and those results.
Results = tuple[list[int], Any]


def read_program(
    network: Any, run: Run, inputs: list[Value], detail: Detail | None = None
) -> Program:
    """Watches `run(inputs)`, which calls `network`. It changes no state.

    The key after those of the inputs is left free, for `shapes` to use.
    """
    reader = _Reader([*inputs, {}], detail)
    hooks = [
        batch_norm.on_training_call(reader.on_norm),
        losses.on_add_loss(reader.on_add_loss),
        calls.no_remat() if detail else calls.instead_of_remat(reader.on_remat),
    ]
    keys, tensors = list(range(len(inputs))), list(map(restored, inputs))
    read = reader.graph if graph.is_readable(network) else reader.opened
    with backend.slices.aside():
        try:
            keys, result = call_with(hooks, read, network, run, keys, tensors)
        except Untraceable as error:
            reason = messages.why_untraceable(error)
            raise Unreadable(f"`{type(network).__name__}` {reason}") from error
    structure = tree.map_structure(lambda _: 0, result)
    has_mask = reader.masks(keys, tree.flatten(result))

    def pack(values: list[Value]) -> Any:
        return tree.pack_sequence_as(structure, list(map(restored, values, has_mask)))

    sizes = dict(enumerate(reader.sizes))
    return Program(
        reader.calls, keys, pack, reader.norms, reader.adders, sizes, reader.refreshes
    )


class _Reader:
    """It frees each tensor after its last use, so it needs little memory."""

    def __init__(self, inputs: list[Value], detail: Detail | None) -> None:
        self._detail, self._is_in_order = detail, bool(detail and detail.is_in_order)
        # A tensor's key is its place in these three lists.
        self.sizes: list[int | None] = []
        self._masks: list[Tensor | None] = []
        self._versions: list[int] = []
        for value in inputs:
            self._note(value)
        self.calls: list[Call] = []
        self.norms: list[keras.Layer] = []
        self.adders: dict[int, keras.Layer] = {}
        self.refreshes: list[Callable[[], bool]] = []
        # What the latest call of batch norm got, unless it also got a mask.
        self._unmasked: Tensor | None = None

    def on_norm(self, layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        self.norms.append(layer)
        self._unmasked = inputs if mask is None else None
        # Only shapes matter here, and this keeps the values in range at little cost.
        return ops.tanh(ops.cast(inputs, layer.compute_dtype))

    def on_add_loss(self, layer: keras.Layer, value: Tensor) -> Tensor:
        self.adders[self._note(value_of(ops.convert_to_tensor(value)))] = layer
        return value

    def on_remat(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            before, outputs = len(self.norms), call(*args, **kwargs)
            # Keras then moves the statistics twice, which only the sweeps follow.
            if len(self.norms) > before:
                raise Unreadable("Keras rematerializes a batch norm layer")
            return outputs

        return run

    def _note(self, value: Value) -> int:
        is_dense = value.keys().isdisjoint((OTHER, "deferred")) and all(
            map(backend.slices.is_dense, value.values())
        )
        self.sizes.append(sum(map(bytes_of, value.values())) if is_dense else None)
        self._masks.append(value.get("mask"))
        self._versions.append(_version(value))
        return len(self.sizes) - 1

    def _check_unwritten(self, keys: list[int], values: list[Value]) -> None:
        """On torch, a layer can change a tensor for all who read it afterwards."""
        if [self._versions[key] for key in keys] != list(map(_version, values)):
            raise Unreadable("a layer writes to its input, which is then read again")

    def masks(self, keys: list[int], tensors: Any) -> list[bool]:
        """Whether each tensor still has its mask. Attention takes it off, for one."""
        values = list(map(value_of, tensors))
        self._check_unwritten(keys, values)
        masks = [value.get("mask") for value in values]
        for key, mask in zip(keys, masks, strict=True):
            if mask is not None and mask is not self._masks[key]:
                raise Unreadable("a layer changes the mask of its own input")
        return [mask is not None for mask in masks]

    def _begin(self, operation: Any, run: Run, keys: list[int], tensors: Any) -> Call:
        """What is known of a call before it runs."""
        has_mask, now = self.masks(keys, tensors), Surroundings.now()
        if any(map(attributes.is_tensor, tree.flatten(now.settings))):
            raise Unreadable("a setting such as `training` is a tensor")

        def on_values(values: list[Value]) -> list[Value]:
            arguments = list(map(restored, values, has_mask))
            return list(map(value_of, now.run(lambda: run(arguments))[0]))

        return Call(operation, on_values, keys, [])

    def _any(self, operation: Any, run: Run, keys: list[int], tensors: Any) -> Results:
        detail = self._detail
        if in_slices := detail and detail.bags.around(operation, tensors):
            run = functools.partial(in_slices, run)
            results = self._whole(operation, run, keys, tensors)
            self.calls[-1] = self.calls[-1]._replace(is_bag=True)
            return results
        if not self._opens(operation):
            return self._whole(operation, run, keys, tensors)
        if graph.is_readable(operation):
            return self.graph(operation, run, keys, tensors)
        try:
            return self.opened(operation, run, keys, tensors)
        except Untraceable as error:
            reason = messages.why_untraceable(error)
        results = self._whole(operation, run, keys, tensors)
        self.calls[-1] = self.calls[-1]._replace(why_whole=reason)
        return results

    def _opens(self, operation: Any) -> bool:
        if detail := self._detail:
            is_graph = graph.is_readable(operation)
            if is_graph or id(operation) in detail.opened:
                return True
        return not self._is_in_order and _holds_norm(operation)

    def graph(self, network: Any, run: Run, keys: list[int], tensors: Any) -> Results:
        enter = functools.partial(_enter, network, run)
        entry = self._begin(network, enter, keys, tensors)
        results: dict[int, Any] = {}

        def inside(nodes: list[graph.Node], values: Any, wanted: list[int]) -> None:
            local = {name: self._note(value_of(x)) for name, x in values.items()}
            self.calls.append(entry._replace(outputs=list(local.values())))
            while nodes:
                if self._detail:
                    nodes = self._detail.bags.joined(nodes, values, wanted)
                node, *nodes = nodes
                made, outputs = self._any(
                    node.operation,
                    functools.partial(_run_node, node),
                    [local[name] for name in node.inputs],
                    [values[name] for name in node.inputs],
                )
                local.update(zip(node.outputs, made, strict=False))
                values.update(zip(node.outputs, outputs, strict=False))
                needed = {*wanted, *(name for x in nodes for name in x.inputs)}
                values.update(dict.fromkeys(set(node.inputs) - needed))
            results.update({i: (local[x], values[x]) for i, x in enumerate(wanted)})

        result = call_with(graph.on_graph(network, inside), run, tensors)
        if [*map(id, tree.flatten(result))] != [id(x) for _, x in results.values()]:
            raise Unreadable(f"{network.name!r} changes the outputs of its graph")
        return [key for key, _ in results.values()], result

    def opened(self, layer: Any, run: Run, keys: list[int], tensors: Any) -> Results:
        """Raises `Untraceable`, having noted nothing, if it must stay one call."""
        has_mask, before = self.masks(keys, tensors), len(self.norms)
        versions = {key: self._versions[key] for key in keys}
        try:
            opened = Opened(layer, run, tensors, self.on_norm)
            has_norms = len(self.norms) > before
        finally:
            del self.norms[before:]
        if not (has_norms or self._detail):
            raise Untraceable("calls no batch norm in training mode")
        self.refreshes.append(opened.refresh)
        # The code has run once, and its own steps know of any write that it made.
        for key, tensor in zip(keys, tensors, strict=True):
            self._versions[key] = _version(value_of(tensor))

        def enter(values: list[Value]) -> list[Value]:
            return opened.enter(list(map(restored, values, has_mask)))

        values = dict(enumerate(opened.enter(tensors)))
        if not all(map(attributes.is_tensor, tensors)):
            entry = Call(layer, enter, keys, list(map(self._note, values.values())))
            self.calls.append(entry)
            keys = entry.outputs
        local = dict(enumerate(keys))
        steps, wanted = opened.steps, opened.outputs
        for index, used_up in enumerate(_last_uses(steps, wanted)):
            step = steps[index]
            made, outputs = self._step(
                step,
                functools.partial(opened.run_step, index),
                [local[name] for name in step.inputs],
                [values[name] for name in step.inputs],
            )
            local.update(zip(step.outputs, made, strict=True))
            values.update(zip(step.outputs, outputs, strict=True))
            values.update({name: {} for name in used_up})
        for key, version in versions.items():
            self._versions[key] = version
        results = [restored(values[name]) for name in wanted]
        return [local[name] for name in wanted], opened.pack(results)

    def _step(
        self, step: Step, run: Run, keys: list[int], values: list[Value]
    ) -> tuple[list[int], list[Value]]:
        if step.glue is not None:
            self._check_unwritten(keys, values)
            outputs = run(values)
            made = list(map(self._note, outputs))
            self.calls.append(step.glue._replace(run=run, inputs=keys, outputs=made))
            return made, outputs
        is_layer = step.kind == "layer"
        read = self._any if is_layer else functools.partial(self._whole, kind=step.kind)
        tensors, start = list(map(restored, values)), len(self.calls)
        (made, outputs), _ = step.surroundings.run(
            lambda: read(step.operation, run, keys, tensors)
        )
        if pause := step.pause:
            self.calls[start:] = [
                x._replace(run=pause(x.run)) for x in self.calls[start:]
            ]
        return made, list(map(value_of, outputs))

    def _whole(
        self, operation: Any, run: Run, keys: list[int], tensors: Any, kind: str = ""
    ) -> Results:
        """With a `kind`, as in `Step`, none of the layer's own code runs."""
        call = self._begin(operation, run, keys, tensors)
        is_layer = isinstance(operation, keras.Layer) and not kind
        layers = [] if kind else graph.layers_in(operation)
        custom = [x for x in layers if not stock.runs_only_keras(x)]
        effects = Effects(custom)
        norms, adders, inner = len(self.norms), len(self.adders), list[int]()

        def measure(layer: keras.Layer, _: Any, outputs: Any) -> None:
            made = tree.flatten(outputs) if layer is not operation else ()
            inner.extend(map(bytes_of, filter(attributes.is_tensor, made)))

        hooks = [graph.on_output(measure)]
        hooks += effects.hooks() if self._is_in_order else []
        with WatchedSandbox(()) as sandbox:
            outputs = call_with(hooks, run, tensors)
        written = [variable for variable, _ in sandbox.writes]
        if not self._is_in_order:
            self._check_any_order(operation, effects, sandbox, self.norms[:norms])
        owners = [*layers[:1], *self.norms[norms:]]
        variables = [*sandbox.reads.values(), *(v for x in owners for v in x.variables)]
        may_draw = bool(custom) or any(map(random.has_generator, layers))
        call = call._replace(
            norms=range(norms, len(self.norms)),
            is_norm=len(self.norms) > norms and (kind == "norm" or _is_norm(operation)),
            is_bare=bool(tensors) and tensors[0] is self._unmasked,
            losses=list(self.adders)[adders:],
            outputs=[self._note(value_of(x)) for x in outputs],
            variables=[*variables, *written],
            seeds=written,
            runs_operation=not kind,
            is_custom=bool(custom),
            is_random=may_draw or kind == "draw",
            is_sum=is_layer and stock.is_sum(operation),
            is_product=is_layer and stock.is_product(operation),
            scratch=sum(inner) if all(map(stock.is_light, layers)) else None,
            inner=sum(inner),
            why_once=effects.why_once() if self._is_in_order else None,
        )
        self.calls.append(call)
        self._unmasked = None
        return call.outputs, outputs

    @staticmethod
    def _check_any_order(
        operation: Any, effects: Effects, sandbox: WatchedSandbox, earlier: list[Any]
    ) -> None:
        """Level by level, a whole window makes one call before it makes the next."""
        if effects.keeps_tensor():
            raise Unreadable(f"{operation.name!r} {KEEPS_TENSOR}")
        for norm in earlier:
            if any(id(v) in sandbox.reads for v in batch_norm.moving_statistics(norm)):
                raise Refusal(messages.reads_moved_statistics(norm))
        if not all(random.is_seed(variable) for variable, _ in sandbox.writes):
            raise Unreadable(f"{operation.name!r} moves some state at each call")


def _version(value: Value) -> int:
    return backend.slices.version(value["value"]) if "value" in value else 0


def _is_norm(operation: Any) -> bool:
    known = BatchNorm.call, AccumulatingBatchNormalization.call
    return getattr(type(operation), "call", None) in known


def _holds_norm(operation: Any) -> bool:
    """Whether it may call batch norm in training mode, and do more than that."""
    if not isinstance(operation, keras.Layer) or _is_norm(operation):
        return False
    layers = graph.all_layers(operation)
    return any(isinstance(x, BatchNorm) and x.trainable for x in layers)


def _last_uses(nodes: Sequence[Step], wanted: Collection[int]) -> list[list[int]]:
    """For each step, the names of the tensors that nothing needs after it."""
    last = {name: index for index, node in enumerate(nodes) for name in node.inputs}
    return [
        [name for name in node.inputs if last[name] == index and name not in wanted]
        for index, node in enumerate(nodes)
    ]


def _run_node(node: graph.Node, arguments: list[Any]) -> list[Any]:
    values = dict(zip(node.inputs, arguments, strict=True))
    node.run(values)
    return [values[name] for name in node.outputs]


def _enter(network: Any, run: Run, arguments: list[Any]) -> list[Any]:
    """Has Keras check and convert a graph's inputs, and stops it there."""
    entered: list[Any] = []

    def inside(nodes: Any, values: dict[int, Any], wanted: Any) -> None:
        entered.extend(values.values())
        raise StopPass

    with contextlib.suppress(StopPass):
        call_with(graph.on_graph(network, inside), run, arguments)
    return entered
