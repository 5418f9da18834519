"""Runs the step's Python code once, to find what the step is made of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import optree
from keras import ops
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Mode
from gradient_accumulator._engine.analysis import harness, stock
from gradient_accumulator._engine.batch import (
    bytes_of,
    elements_of,
    is_folded,
    numbers_in,
    size_of,
)
from gradient_accumulator._engine.deferred.tensor import (
    Deferred,
    Read,
    reading_by,
    tensors_in,
)
from gradient_accumulator._engine.step.forward_pass import ForwardPass
from gradient_accumulator._engine.step.packing import pack_all, unpack_all
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import (
    Sandbox,
    attributes,
    call_with,
    graph,
    losses,
    random,
)
from gradient_accumulator._keras.probes import check_hooks
from gradient_accumulator._keras.variables import current, on_assign
from gradient_accumulator._kernel import Logs, Tensor, Variable

T = TypeVar("T")


class TermKind(NamedTuple):
    """What is known of one call of a Keras loss."""

    loss: keras.Loss
    is_sum: bool
    is_weighted: bool
    # Whether its denominator is the samples times a number that their shape fixes.
    is_regular: bool
    is_known_to_couple: bool
    # Whether only a check can tell that it adds up over micro-batches.
    is_opaque: bool
    # Whether it has a value for each position, and more padding would change it.
    counts_padding: bool


class Calls(NamedTuple):
    """The calls that a pass makes, in order. A layer is listed once for each."""

    terms: list[TermKind]
    add_loss_layers: list[keras.Layer]
    pooled_layers: list[keras.Layer]


class DryRun(NamedTuple):
    calls: Calls
    # Those up to the prediction. A step of the user's hides that point, so it has all.
    calls_before_loss: Calls
    written: list[Variable]
    # Those among them that are no seeds, metrics or statistics of batch norm.
    layer_state: list[Variable]
    trainable: list[Variable]
    # For each of the user's logs that is a metric's result, that result's name.
    metric_logs: dict[str, str]
    # What the loss and the metrics write, such as a tracker of the user's.
    written_by_loss: Sequence[Variable] = ()
    has_opaque_loss: bool = False
    # The bytes of the outputs, for each element of the batch.
    bytes_per_element: float = 0
    # The same for the outputs of all layers, those that the loss calls included.
    layer_bytes_per_element: float = 0
    # Whether the loss calls a layer that has weights, or adds a loss.
    calls_network: bool = False
    # Whether it reads a result of the forward pass that the model doesn't return.
    has_hidden_output: bool = False
    # The network's layers that aren't known to treat each sample alone.
    doubtful_layers: Sequence[keras.Layer] = ()
    # The last axis of the largest output, and that one's numbers for each element.
    width: int = 0
    size_per_element: float = 0
    # Whether the step's head has given an output, which the loss has then reduced.
    has_deferred_output: bool = False
    # The batch norm layers in training that get the rows of bags.
    folded_norms: Sequence[keras.Layer] = ()

    @property
    def terms_in_loss(self) -> list[TermKind]:
        return self.calls.terms[len(self.calls_before_loss.terms) :]

    def micro_batch_calls(self, has_window_loss: bool) -> Calls:
        """Those made for each micro-batch, which a loss of the whole window is not."""
        return self.calls_before_loss if has_window_loss else self.calls

    def bytes_for(self, window: Window) -> tuple[int, int]:
        """Those of the outputs, and of all layers', if they grow with the length."""
        elements = max(map(elements_of, window.plain.micro_batches)) * window.samples
        each = self.bytes_per_element, self.layer_bytes_per_element
        return int(each[0] * elements), int(each[1] * elements)


def build_model(step: Step, batches: Sequence[Any], mode: Mode) -> None:
    """Builds any layer that isn't yet, by a trace of the forward pass in this mode."""
    if not graph.is_built(step.model):
        with step.replicas.scope():
            function = step.function(step.predict)._replace(mode=mode)
            backend.compiling.trace(function, batches)


def dry_run(step: Step, batches: Sequence[Any]) -> DryRun:
    """Takes a batch for each replica. Builds the model, and changes no variable."""
    check_hooks(backend.buffers.carry_logits)
    # A sandbox forbids some ways of creating a variable, so this comes first.
    can_predict = type(step.model).call is not keras.Model.call
    if can_predict and backend.compiling.is_traced(step.mode):
        build_model(step, batches, step.mode)

    def trace(inspect: Callable[[Step, Any, Sandbox], T]) -> T:
        call = functools.partial(inspect, step)
        own = (x for x in graph.all_layers(step.model) if not stock.is_from_keras(x))
        before = attributes.SavedAttributes(own)
        try:
            with reading_by(Read.placeholder):
                return harness.trace(step, call, batches)
        finally:
            before.restore()

    result = trace(_watch)
    if result.has_opaque_loss and result.trainable and stock.has_own_code(step.model):
        return result._replace(has_hidden_output=trace(_has_hidden_output))
    return result


def _watch(step: Step, batch: Any, sandbox: Sandbox) -> DryRun:
    size = size_of(batch)
    seen = ForwardPass(ops.cast(size, "float32"), step.batch_norm_mode)
    reducing: list[tuple[keras.Loss, int, bool]] = []
    # The results are kept alive, so that no other object can take their ids.
    results: dict[int, tuple[str, Any]] = {}
    # A tracker of the user's needn't be among the model's metrics.
    updated: list[keras.Metric] = []

    def on_loss(loss: keras.Loss, y_true: Any, y_pred: Any) -> None:
        if loss.reduction not in (None, "none"):
            rank = len(keras.tree.flatten(y_pred)[0].shape)
            is_known = stock.is_stock(loss) and not stock.is_known_to_couple(loss, rank)
            spans = is_known and stock.spans_batch(loss, y_true, y_pred)
            reducing.append((loss, rank, spans))

    def on_result(metric: keras.Metric, result: Any) -> None:
        named = result if isinstance(result, dict) else {metric.name: result}
        results.update({id(value): (name, value) for name, value in named.items()})

    def calls_so_far() -> Calls:
        pairs = zip(reducing, seen.terms, strict=True)
        return Calls(
            [_kind(*call, term, size) for call, term in pairs],
            [layer for layer, _ in seen.added_losses],
            list(seen.pooled_layers),
        )

    def names_of(logs: Logs) -> dict[str, str]:
        return {key: results[id(x)][0] for key, x in logs.items() if id(x) in results}

    def state_of(calls: Calls) -> tuple[list[Variable], ...]:
        model, written = step.model, [variable for variable, _ in sandbox.writes]
        norms = [v for layer in calls.pooled_layers for v in layer.variables]
        metrics = [v for metric in (*model.metrics, *updated) for v in metric.variables]
        known = {*map(id, random.seed_states(model) + metrics + norms)}
        return written, [v for v in written if id(v) not in known]

    def own_step() -> DryRun:
        logs, _, trainable = step.run_own_step(batch, sandbox)
        calls = calls_so_far()
        written, state = state_of(calls)
        return DryRun(calls, calls, written, state, trainable, names_of(logs))

    def stock_step() -> DryRun:
        called: list[keras.Layer] = []
        sizes: list[int] = []
        doubtful: list[keras.Layer] = []
        folded: list[keras.Layer] = []

        def on_output(layer: keras.Layer, inputs: Any, outputs: Any) -> None:
            called.append(layer)
            if not stock.has_kept_apart(layer, inputs):
                doubtful.append(layer)
            sizes.append(_bytes_in(outputs))
            if isinstance(layer, BatchNorm) and is_folded(inputs, size):
                folded.append(layer)

        watching = graph.on_output(on_output)
        hooks = [watching, *step.remat_hooks(batch, seen, [watching])]
        y_pred = call_with(hooks, step.predict, batch)
        before_loss, in_network = calls_so_far(), list(doubtful)
        called.clear()
        by_loss: list[Variable] = []
        noting = on_assign(by_loss.append)
        call_with([watching, noting], step.loss, batch, y_pred)
        calls = calls_so_far()
        written, state = state_of(calls)
        logs = call_with([noting], step.update_metrics, batch, y_pred, None)
        adds_loss = len(calls.add_loss_layers) > len(before_loss.add_loss_layers)
        elements = max(1, size * elements_of(batch))
        in_loss = calls.terms[len(before_loss.terms) :]
        is_opaque = step.has_opaque_loss() or any(term.is_opaque for term in in_loss)
        outputs = tensors_in(y_pred)
        largest: Any = max((x.shape for x in outputs), key=numbers_in, default=())
        return DryRun(
            calls,
            before_loss,
            written,
            state,
            step.model.trainable_variables,
            names_of(logs),
            written_by_loss=by_loss,
            has_opaque_loss=is_opaque,
            bytes_per_element=_bytes_in(y_pred) / elements,
            layer_bytes_per_element=sum(sizes) / elements,
            doubtful_layers=in_network,
            folded_norms=[x for x in folded if x in before_loss.pooled_layers],
            calls_network=adds_loss or any(layer.weights for layer in called),
            width=(largest[-1] or 0) if len(largest) > 1 else 0,
            size_per_element=numbers_in(largest) / elements,
            has_deferred_output=any(isinstance(x, Deferred) for x in outputs),
        )

    hooks = [*seen.hooks(), losses.on_loss(on_loss), *losses.on_result(on_result)]
    hooks += losses.on_update(updated.append)
    return call_with(hooks, own_step if step.has_own_step else stock_step)


def _bytes_in(outputs: Any) -> int:
    return sum(map(bytes_of, tensors_in(outputs)))


def _has_hidden_output(step: Step, batch: Any, _: Sandbox) -> bool:
    """Whether the loss still depends on the forward pass, once its outputs are cut."""
    variables = step.model.trainable_variables

    def loss(values: list[Tensor]) -> Tensor:
        with Sandbox(zip(variables, values, strict=True)):
            y_pred = call_with(step.remat_hooks(batch), step.predict, batch)
        cut = optree.tree_map(backend.gradients.detached, pack_all(y_pred))
        # The values of `add_loss` have ended with the first sandbox.
        with Sandbox(), reading_by(Read.placeholder):
            return ops.sum(step.loss(batch, unpack_all(cut)))

    values = [backend.gradients.detached(current(variable)) for variable in variables]
    return backend.gradients.depends(loss, values)


def _kind(
    loss: keras.Loss, rank: int, spans_batch: bool, term: losses.Term, size: Any
) -> TermKind:
    shape = tuple(term.values.shape)
    is_stock = stock.is_stock(loss)
    # A custom loss may select samples by their values. A trace shows that by an
    # unknown shape, but an eager run may happen to select them all.
    is_sure = is_stock or backend.compiling.concrete(term.values) is None
    is_per_sample = bool(shape) and shape[0] == size and None not in shape and is_sure
    is_sum = term.reduction == "sum"
    skips_padding = term.is_weighted or (is_sum and term.sample_weight is not None)
    return TermKind(
        loss,
        is_sum=is_sum,
        is_weighted=term.is_weighted,
        is_regular=not term.is_weighted and (is_per_sample or not shape),
        is_known_to_couple=stock.is_known_to_couple(loss, rank),
        is_opaque=not (is_stock and shape) or spans_batch,
        counts_padding=len(shape) > 1 and not skips_padding,
    )
