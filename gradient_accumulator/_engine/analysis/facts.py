"""All that the choice of a route may depend on, besides the user's options."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import keras

from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.probe import Obstacle

CheckResult = Literal["differs", "inconclusive"]
JoinFailure = Literal["padding", "memory", "error"]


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

    # What the probe has found in the model's forward pass.
    obstacle: Obstacle | None = None
    # Whether an output, such as a table of prototypes, is the same for all samples.
    has_shared_output: bool = False
    # Whether the model's own `call` hides a deep graph with batch norm.
    has_backbone: bool = False

    # What a dry run on one micro-batch has found. None is made for a sliced step.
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
    is_sharded: bool = False
    # Whether the step runs on one device's share of a batch.
    runs_per_device: bool | None = None
    # Whether two passes from the same seeds give the same outputs.
    is_replayable: bool | None = None

    # What running earlier windows, or this one, has shown.
    loss_differs: bool = False
    # Why the loss couldn't be taken on a window's joined outputs, and their bytes.
    join_failure: JoinFailure | None = None
    unjoinable_bytes: int = 0
    has_sliced: bool = False
    slices_keep_too_much: bool = False
    # The error with which code that takes one size of batch has refused a window,
    # and that window's size.
    size_error: str | None = None
    refused_samples: int = 0
    # Whether a sliced step must run uncompiled, as for batch norm level by level.
    needs_host: bool = False
    # Whether each entry of a batch has its own size. A short window can't show that.
    are_streams: bool = False
    why_unreadable: str | None = None
    why_untrimmable: str | None = None

    # This window alone. `for_next_window` forgets these.
    can_join: bool | None = None
    is_divided: bool | None = None
    # The most bytes that any process's outputs take, if the loss may need them all.
    output_bytes: int = 0
    check: CheckResult | None = None
    has_room_for_levels: bool = True

    @property
    def is_loss_separable(self) -> bool:
        """Whether the loss can run on joined outputs, with no network."""
        dry_run = self.dry_run
        is_tied = dry_run and (dry_run.calls_network or dry_run.has_hidden_output)
        return not (is_tied or self.has_shared_output)

    @property
    def is_checkable(self) -> bool:
        """Whether a loss or metric of the user's can be checked on joined outputs."""
        is_opaque = self.has_opaque_loss or self.has_opaque_metrics
        return is_opaque and self.is_loss_separable and not self.has_own_step

    def with_(self, finding: "Replan") -> "Facts":
        return self._replace(**finding.facts)

    def for_next_window(self) -> "Facts":
        """What still holds, once this window has run to its end."""
        # A failed check says nothing of the loss, if the joined loss has failed too.
        differs = self.check == "differs" and self.join_failure is None
        return self._replace(
            loss_differs=self.loss_differs or differs,
            can_join=None,
            is_divided=None,
            output_bytes=0,
            check=None,
            has_room_for_levels=True,
        )


class Replan(BaseException):
    """Ends an attempt at a window, with the new values of some `Facts`.

    It may be raised inside a layer, where Keras would rewrap an `Exception`.
    """

    def __init__(self, **facts: Any) -> None:
        super().__init__(facts)
        self.facts = facts
