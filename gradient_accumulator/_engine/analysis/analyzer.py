"""Finds the facts of a step. Each method returns the facts with some more."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness, stock
from gradient_accumulator._engine.analysis.blocks import Network, by_blocks
from gradient_accumulator._engine.analysis.dry_run import DryRun, dry_run
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probe import prepare, probe, tapped
from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.analysis.sketch import on_host, sketch
from gradient_accumulator._engine.analysis.verdicts import (
    Obstacle,
    for_summing,
)
from gradient_accumulator._engine.batch import (
    are_streams,
    can_join,
    largest_size,
    size_of,
)
from gradient_accumulator._engine.deferred import head
from gradient_accumulator._engine.deferred.head import Head
from gradient_accumulator._engine.step.forward_pass import ForwardPass
from gradient_accumulator._engine.step.packing import pack_all
from gradient_accumulator._engine.step.protocol import NotSummable, Step
from gradient_accumulator._engine.window import UncutWindow, Window
from gradient_accumulator._keras import attributes, call_with, graph
from gradient_accumulator._kernel import Tensor, is_float
from gradient_accumulator.normalization import _windowed as windowed


class Analyzer:
    """For one step and kind of batch. It changes none of Keras's variables.

    `coupled_loss` is the user's option, and `needs_host` the fact of that name.
    """

    def __init__(
        self, step: Step, coupled_loss: bool | str, needs_host: bool = False
    ) -> None:
        self._step, self._coupled_loss = step, coupled_loss
        self._needs_host = needs_host
        self.probes = Probes()
        self._dry_run: DryRun | None = None
        self._with_head: dict[Step, Step] = {}
        self._choices: list[attributes.Choices] = []
        # The ways in which a callback has switched those on and off so far.
        self._switchings: set[tuple[tuple[bool, ...], ...]] = set()

    def analyze(self, window: UncutWindow) -> Facts:
        """The facts that every route depends on."""
        step, replicas = self._step, self._step.replicas
        facts = Facts(
            step.model,
            needs_gradients=step.needs_gradients,
            has_own_step=step.has_own_step,
            has_own_test=step.has_own_test,
            replicas=replicas.total,
            has_processes=replicas.are_independent,
            spans_devices=replicas.per_device().total != replicas.total,
            is_traced=backend.compiling.is_traced(step.mode),
            is_stateless=backend.trainer.is_stateless,
            has_stateful_rnn=any(map(stock.is_stateful, graph.all_layers(step.model))),
            needs_host=self._needs_host,
        )
        if step.has_own_step or step.has_own_test or self._coupled_loss is False:
            return facts
        others = self._untrusted(graph.operations(step.model))
        is_known = all(map(stock.treats_samples_alone, others))
        return facts if is_known else self._with_probe(facts, window)

    def note_choices(self, facts: Facts) -> None:
        """Notes the attributes that eager code of the user's may branch on."""
        if not facts.is_traced and (facts.is_probed or facts.has_sliced):
            layers = [x.layer for x in self._choices] or self._own_layers()
            self._choices = list(map(attributes.Choices, layers))

    def _own_layers(self) -> list[keras.Layer]:
        step = self._step
        return [
            layer
            for layer in graph.all_layers(step.model)
            if (layer is step.model and step.has_own_step)
            or not stock.runs_only_keras(layer)
        ]

    def with_new_choices(self, facts: Facts, window: UncutWindow) -> Facts:
        """Probes again if one has been set since, as a callback sets the epoch."""
        changed = [x.layer for x in self._choices if x.have_changed()]
        self.probes.forget_layers(changed)
        may_reorder = bool(self._choices) and facts.is_order_checked
        if may_reorder and self._step.replicas.anywhere(self._is_switched(changed)):
            facts = facts._replace(is_order_checked=False)
        if not facts.is_probed or facts.obstacle:
            return facts
        has_changed = self._step.replicas.anywhere(bool(changed))
        return self._with_probe(facts, window) if has_changed else facts

    def _is_switched(self, changed: list[keras.Layer]) -> bool:
        """Whether flags and rates are on that have never been so together."""
        if not changed:
            return False
        self._switchings.add(tuple(x.switched_on() for x in self._choices))
        now = tuple(attributes.Choices(x.layer).switched_on() for x in self._choices)
        return now not in self._switchings

    def _trusted(self) -> set[int]:
        """A layer that says how it fares in windows has asked for micro-batches."""
        trusts = self._coupled_loss == "auto"
        return set(map(id, windowed.declared(self._step.model) if trusts else ()))

    def _untrusted(self, operations: Iterable[Any]) -> list[Any]:
        trusted = self._trusted()
        return [x for x in operations if id(x) not in trusted]

    def _with_probe(self, facts: Facts, window: UncutWindow) -> Facts:
        step, replicas = self._step, self._step.replicas
        # A step that is sliced may take a batch that can't be cut.
        can_cut = window.can_be_cut(replicas)
        batches = window.first_round(
            step.micro_batch_size if can_cut else None, replicas
        )
        network = self._probed(batches, self._trusted(), facts.is_traced)
        return facts._replace(is_probed=True, **network._asdict())

    def _probed(
        self, batches: list[Any], trusted: set[int], is_traced: bool
    ) -> Network:
        step, model = self._step, self._step.model
        x = keras.utils.unpack_x_y_sample_weight(batches[0])[0]
        piece = Piece.of(None, model, [model], lambda x: step.predict((x,)), x)
        if piece is None:
            return Network()
        with step.replicas.scope():
            if obstacle := tapped(piece) or prepare(piece):
                return Network(obstacle)
        if network := by_blocks(step, batches, trusted):
            return network
        with step.replicas.scope():
            verdict = probe(piece._replace(is_compiled=is_traced), size_of(batches[0]))
        if isinstance(verdict := for_summing(verdict), Obstacle):
            return Network(verdict)
        outputs = zip(verdict.is_row, verdict.ranks, strict=True)
        return Network(
            draws_elsewhere=verdict.draws_elsewhere,
            has_shared_output=any(rank and not is_row for is_row, rank in outputs),
        )

    def with_joining(self, facts: Facts, window: UncutWindow) -> Facts:
        is_own = facts.has_own_step or facts.has_own_test
        replicas, batches = self._step.replicas, window.filled(self._step.replicas)
        streams = facts.are_streams or (is_own and are_streams(batches))
        joinable = not replicas.most(not can_join(batches, streams))
        return facts._replace(are_streams=streams, can_join=joinable)

    def with_dry_run(self, facts: Facts, window: UncutWindow) -> Facts:
        """Raises whatever the step raises for a micro-batch."""
        step, model = self._step, self._step.model
        if self._dry_run is None:
            self._dry_run = result = self._lean_dry_run(step, window)
            step.note_state(result.written, result.written_by_loss)
        # Whether one of Keras's layers works along the batch may depend on its rank.
        may_probe = not (facts.is_probed or self._coupled_loss is False)
        if may_probe and self._untrusted(self._dry_run.doubtful_layers):
            facts = self._with_probe(facts, window)
        variables = step.function(None).state if facts.spans_devices else []
        sizes, folded = step.sliced_norms(), self._dry_run.folded_norms
        return facts._replace(
            dry_run=self._dry_run,
            bag_norms={x: sizes.get(x) for x in folded if step.remat or x in sizes},
            can_defer=self._dry_run.has_deferred_output or None,
            loss=step.opaque_loss_name(),
            has_opaque_loss=self._dry_run.has_opaque_loss,
            has_opaque_metrics=step.has_opaque_metrics(),
            inexact_layers=windowed.declared(model, as_exact=False),
            unpooled_layers=windowed.unpooled(model),
            is_sharded=step.replicas.is_any_cut(variables),
        )

    def _lean_dry_run(self, step: Step, window: UncutWindow) -> DryRun:
        """Tries to do without large logits, which eager code would compute."""
        batches = self._first_round(step, window)
        # A variable that is made in a trace of TensorFlow's is lost if that fails.
        may_fail = backend.trainer.builds_ahead or step.mode == "eager"
        if (
            may_fail
            and not step.has_own_step
            and (guess := Head.guess(step.model, batches))
        ):
            try:
                return dry_run(step.with_head(guess), batches)
            except Exception as error:
                if harness.is_final(error):
                    raise
        return dry_run(step, batches)

    def with_deferring(self, facts: Facts, step: Step, window: UncutWindow) -> Facts:
        """Finds out whether the step, which has a head, runs on deferred outputs."""
        try:
            result = dry_run(step, self._first_round(step, window))
        except Exception as error:
            if harness.is_final(error):
                raise
            return facts._replace(why_no_head=messages.why_untraceable(error))
        return facts._replace(can_defer=result.has_deferred_output)

    def with_failure(self, facts: Facts, error: Exception) -> Facts:
        """The facts, given that the dry run has raised this error."""
        return facts._replace(
            fails_dry_run=True,
            why_not_summable=str(error) if isinstance(error, NotSummable) else None,
            loss=self._step.opaque_loss_name(),
            has_opaque_loss=self._step.has_opaque_loss(),
            has_opaque_metrics=self._step.has_opaque_metrics(),
        )

    @staticmethod
    def _first_round(step: Step, window: UncutWindow) -> list[Any]:
        return window.first_round(step.micro_batch_size, step.replicas)

    @functools.cached_property
    def _per_device(self) -> Step:
        """The step with a replica on each device.

        One replica that spans jax's devices sums its gradient over them at once.
        Several replicas can each keep a sum until the window ends.
        """
        step = copy.copy(self._step)
        step.replicas = self._step.replicas.per_device()
        return step

    def with_device_share(self, facts: Facts, window: UncutWindow) -> Facts:
        try:
            self._lean_dry_run(self._per_device, window)
        except Exception:
            # It has run on all devices together, so it needs their shape or their mesh.
            return facts._replace(runs_per_device=False)
        # The window is cut anew, for the devices.
        return facts._replace(runs_per_device=True, is_divided=None)

    @functools.cached_property
    def _head(self) -> Head | None:
        assert self._dry_run is not None
        return Head.of(self._step.model, self._dry_run.width)

    def step_for(self, per_device: bool, chunks_head: bool) -> Step:
        """The same object each time, as what is compiled is kept for it."""
        step = self._per_device if per_device else self._step
        if chunks_head and step not in self._with_head:
            self._with_head[step] = step.with_head(self._head)
        return self._with_head[step] if chunks_head else step

    def with_window(self, facts: Facts, window: Window) -> Facts:
        facts, sizes = facts._replace(is_divided=window.is_divided), facts.dry_run
        assert sizes is not None
        if self._head and not facts.has_large_head:
            size = sizes.size_per_element * largest_size(window.micro_batches)
            is_large = self._step.replicas.most(round(size) >= head.LARGE)
            facts = facts._replace(has_large_head=bool(is_large))
        is_sized = facts.may_couple or facts.obstacle
        if not (window.is_divided and (is_sized or self._coupled_loss is True)):
            return facts
        # The workers must all decide alike, but each sees only its own micro-batches.
        own = [*sizes.bytes_for(window), not window.has_one_shape()]
        by_worker = self._step.replicas.gather(np.array([own], "int64"))
        outputs, layers, is_uneven = np.max(np.asarray(by_worker), 0).tolist()
        return facts._replace(
            output_bytes=outputs, layer_bytes=layers, is_uneven=bool(is_uneven)
        )

    def with_second_pass(self, facts: Facts, step: Step, window: Window) -> Facts:
        """Finds out whether two passes from the same seeds give the same outputs."""
        if not stock.has_own_code(step.model):
            return facts._replace(is_replayable=True)

        def outputs(batch: Any) -> list[Tensor]:
            samples = ops.cast(size_of(batch), "float32")
            seen = ForwardPass(samples, step.batch_norm_mode)
            hooks = [*seen.hooks(), *step.remat_hooks(batch, seen)]
            tensors = optree.tree_leaves(
                pack_all(call_with(hooks, step.predict, batch))
            )
            return [sketch(x, min(2, len(x.shape))) for x in tensors if is_float(x)]

        run, batch = harness.compiled(step, outputs), window.micro_batches[0]
        # A GPU may round two runs differently, so a ten-thousandth apart is the same.
        passes = (map(on_host, run(batch)) for _ in range(2))
        differs = any(
            np.linalg.norm(first - second) > 1e-4 * np.linalg.norm(first)
            for first, second in zip(*passes, strict=True)
        )
        draws = facts.draws_elsewhere or differs
        return facts._replace(is_replayable=not differs, draws_elsewhere=draws)
