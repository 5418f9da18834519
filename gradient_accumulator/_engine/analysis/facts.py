"""All that the choice of a route may depend on, besides the user's options."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import keras

from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.reading import Reading
from gradient_accumulator._engine.analysis.verdicts import Obstacle

CheckResult = Literal["differs", "inconclusive"]


class Totals(NamedTuple):
    """What the route totals must know of a step."""

    reading: Reading
    # Whether the whole step was read, and not only what follows the network.
    has_network: bool
    # The specs of some batch's inputs to that.
    specs: Any
    # Whether it calls `keras.ops.cond`.
    has_branches: bool
    # The most samples in a window for which it was read.
    samples: int


class Facts(NamedTuple):
    """What is known of a step, and of the window that it is about to run.

    A fact that costs something to find is None until a route depends on it. `choose`
    takes such a fact to be favourable, and the planner then finds it out.
    """

    model: keras.Model

    # The step, and where it runs.
    needs_gradients: bool = True
    has_own_step: bool = False
    has_own_test: bool = False
    replicas: int = 1
    # Whether the replicas are processes that each go at their own pace.
    has_processes: bool = False
    # Whether the one replica spans several devices, as it does on jax.
    spans_devices: bool = False
    is_traced: bool = True
    is_stateless: bool = False
    has_stateful_rnn: bool = False

    # What the probe has found in the model's forward pass.
    is_probed: bool = False
    obstacle: Obstacle | None = None
    # Whether a layer draws numbers that a second pass can't draw again.
    draws_elsewhere: bool = False
    # Whether an output, such as a table of prototypes, is the same for all samples.
    has_shared_output: bool = False

    # What a dry run on one micro-batch has found. A step that is sliced from the start
    # has none, and neither has a `test_step` of the user's.
    dry_run: DryRun | None = None
    fails_dry_run: bool = False
    # This completes "The step can't be summed, as ...".
    why_not_summable: str | None = None
    # What to call the loss in a message, and whether code of the user's is in it.
    loss: str = "the loss"
    has_opaque_loss: bool = False
    has_opaque_metrics: bool = False
    # The layers that say they aren't exact, and those that don't pool their state.
    inexact_layers: Sequence[keras.Layer] = ()
    unpooled_layers: Sequence[keras.Layer] = ()
    # Those of batch norm whose bags the user wants sliced, as in `Route`.
    bag_norms: Mapping[keras.Layer, int | None] = {}
    # Whether a variable is split over the devices.
    is_sharded: bool = False
    # Whether the step runs on one device's share of a batch.
    runs_per_device: bool | None = None
    # Whether two passes from the same seeds give the same outputs.
    is_replayable: bool | None = None
    # What reading a trace has found. The reason completes "the loss ...".
    totals: Totals | None = None
    why_no_totals: str | None = None
    # Whether the loss scales by a length, as a mean over all positions does.
    reads_length: bool | None = None
    # Under `coupled_loss=False`, which calls of `add_loss` sum over the samples.
    summed_add_losses: tuple[bool, ...] | None = None

    # Whether a micro-batch has had a large output that may come from a head.
    has_large_head: bool = False
    # Whether a dry run with that output deferred has gone through.
    can_defer: bool | None = None
    # This completes "the step ...".
    why_no_head: str | None = None

    # What running earlier windows, or this one, has shown.
    loss_differs: bool = False
    # Whether the loss has failed on a window's joined outputs, or has read its padding.
    join_failure: bool = False
    # Whether it divides by all the positions of batches that show padding.
    counts_padding: bool = False
    # Whether a window has run to its end in more than one slice.
    has_sliced: bool = False
    # The error with which code that takes one size of batch has refused a window,
    # and that window's size.
    size_error: str | None = None
    refused_samples: int = 0
    # Whether the step takes a gradient at a result from which a network makes another.
    has_inner_gradient: bool = False
    # Whether joining the user's batches has been checked for an effect of their order.
    is_order_checked: bool = False
    # Whether a sliced step must run uncompiled, as for batch norm level by level.
    needs_host: bool = False
    # Whether each entry of a batch has its own size. A short window can't show that.
    are_streams: bool = False
    # Why exact batch norm can't read the network as a list of calls.
    why_unreadable: str | None = None
    # Why its padding can't be trimmed.
    why_untrimmable: str | None = None

    # This window alone. `for_next_window` forgets these.
    can_join: bool | None = None
    checks_order: bool = False
    is_divided: bool | None = None
    # The most bytes that any process's outputs take, if the loss may need them all.
    output_bytes: int = 0
    # The same for the outputs of all layers, of which a slice keeps some.
    layer_bytes: int = 0
    # Whether its micro-batches differ in more than their number of samples.
    is_uneven: bool = False
    # How the check of a summed loss has failed, if it has.
    check: CheckResult | None = None
    # Whether its totals have been read anew, as the code has changed.
    is_read_anew: bool = False
    # Whether exact batch norm can store what passes from one level to the next.
    has_room_for_levels: bool = True

    @property
    def is_loss_separable(self) -> bool:
        """Whether the loss can run on joined outputs, with no network."""
        dry_run = self.dry_run
        is_tied = dry_run and (dry_run.calls_network or dry_run.has_hidden_output)
        return not (is_tied or self.has_shared_output)

    @property
    def is_known_to_couple(self) -> bool:
        terms = self.dry_run.terms_in_loss if self.dry_run else ()
        return any(term.is_known_to_couple for term in terms)

    @property
    def may_couple(self) -> bool:
        """Whether a loss or a metric may be no sum over samples."""
        return (
            self.has_opaque_loss or self.has_opaque_metrics or self.is_known_to_couple
        )

    @property
    def has_totals_in_network(self) -> bool:
        """Whether more than the outputs' rows may pass from the network to the loss."""
        dry_run = self.dry_run
        is_tied = dry_run and (
            dry_run.has_hidden_output or dry_run.calls_before_loss.terms
        )
        return bool(is_tied or self.obstacle or self.has_shared_output)

    @property
    def has_linear_totals(self) -> bool:
        """Whether the route totals, as far as is known, needs only one pass."""
        return self.totals is None or self.totals.reading.is_linear

    @property
    def may_chunk_head(self) -> bool:
        """Whether the outputs call for that, and nothing is known against it."""
        if not (self.dry_run and self.has_large_head) or self.can_defer is False:
            return False
        calls, before = self.dry_run.calls, self.dry_run.calls_before_loss
        # The loss is traced apart from the network, without the hooks for these calls.
        is_plain = calls._replace(terms=[]) == before._replace(terms=[])
        return is_plain and not (self.why_no_head or self.has_own_step)

    def with_(self, finding: "Replan") -> "Facts":
        return self._replace(**finding.facts)

    def for_next_window(self) -> "Facts":
        """What still holds, once this window has run to its end."""
        # A failed check says nothing of the loss, if the joined loss has failed too.
        differs = self.check == "differs" and not self.join_failure
        return self._replace(
            loss_differs=self.loss_differs or differs,
            is_order_checked=self.is_order_checked or self.checks_order,
            can_join=None,
            checks_order=False,
            is_divided=None,
            output_bytes=0,
            layer_bytes=0,
            is_uneven=False,
            check=None,
            is_read_anew=False,
            has_room_for_levels=True,
        )


class Replan(BaseException):
    """Ends an attempt at a window, with the new values of some `Facts`.

    It may be raised inside a layer, where Keras would rewrap an `Exception`.
    """

    def __init__(self, **facts: Any) -> None:
        super().__init__(facts)
        self.facts = facts
