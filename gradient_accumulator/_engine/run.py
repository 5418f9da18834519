"""Runs each window: find the facts, choose a route, run it, and replan if need be."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import Refusal
from gradient_accumulator._engine import messages, out_of_memory
from gradient_accumulator._engine.analysis.analyzer import Analyzer
from gradient_accumulator._engine.analysis.facts import Facts, Replan
from gradient_accumulator._engine.analysis.harness import is_fatal, is_final
from gradient_accumulator._engine.batch import join, size_of
from gradient_accumulator._engine.choose import choose
from gradient_accumulator._engine.executors.sliced import SliceExecutor
from gradient_accumulator._engine.executors.step_order import check_step_order
from gradient_accumulator._engine.executors.summed import SumExecutor
from gradient_accumulator._engine.padding.refusals import warn_of_no_effect
from gradient_accumulator._engine.route import Options, Route
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.segments.device_loan import DeviceLoan
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.totals import finding as totals
from gradient_accumulator._engine.window import UncutWindow, Window
from gradient_accumulator._keras import graph
from gradient_accumulator._kernel import Logs

# Makes the update, if the attempt hasn't, and returns the logs. It can't be undone.
Finish = Callable[[], Logs]


class Planner:
    """Runs the windows of one step and kind of batch.

    Args:
        step: What is computed for one batch.
        options: As for `choose`.
        warn: Gets each cause of an inexact result.
        tell: Gets a line about each choice that costs something.
        needs_host: Whether a sliced step must run uncompiled from the start.
    """

    def __init__(
        self,
        step: Step,
        options: Options,
        warn: Callable[[str], None],
        tell: Callable[[str], None],
        needs_host: bool = False,
    ) -> None:
        self._step, self._options, self._warn = step, options, warn
        # The cache has each line told only once.
        self._tell = functools.cache(tell)
        is_default = step.training and step.batch_norm_mode is None
        self._cost = NormCost(step.model, tell, is_default)
        self._needs_host = needs_host
        self._start_anew()
        self._loan = DeviceLoan()
        self._recent: deque[tuple[Facts, Route]] = deque(maxlen=4)
        self._has_described = not step.needs_gradients
        self._has_announced = False
        self._expects_trimming = bool(step.trim_padding)
        # That of the latest attempt.
        self.route: Route | None = None

    def _start_anew(self) -> None:
        """Forgets all that was found or compiled for the step as it has been."""
        coupled_loss = self._options.coupled_loss
        self._analyzer = Analyzer(self._step, coupled_loss, self._needs_host)
        self._summed: SumExecutor | None = None
        vars(self).pop("_sliced", None)
        self._has_remat = self._step.remat is not None
        # What the windows so far have shown.
        self._facts: Facts | None = None

    def run(self, window: UncutWindow) -> Logs:
        """Makes the update that the window's batches would make as one large batch."""
        facts = self._facts and self._analyzer.with_new_choices(self._facts, window)
        while True:
            try:
                facts = facts or self._analyzer.analyze(window)
                route = self._choose(facts)
                if more := self._missing_facts(facts, route, window):
                    facts = more
                    continue
                checks_order = self._must_check_order(route, facts, window)
                facts = facts._replace(checks_order=checks_order)
                finish = self._attempt_on_loan(route, facts, window)
                break
            except Replan as finding:
                # Each finding rules out the route that it came from, so this ends. One
                # with no facts comes from a store that has less room each time.
                assert facts is not None
                facts = facts.with_(finding)
            except Exception as error:
                if not backend.devices.is_out_of_memory(error):
                    raise
                self._halve(window, error, is_for_layer=bool(facts and facts.obstacle))
                facts = self._facts
        # Findings are kept only now. If the last route had failed too, the fault would
        # lie elsewhere, as in the data, and they would say nothing of the step.
        if route.name == "slice" and not facts.has_sliced:
            facts = facts._replace(has_sliced=bool(self._slice_size(window)))
        self._facts = facts.for_next_window()
        for note in route.notes:
            self._tell(note)
        logs = finish()
        self._analyzer.note_choices(facts)
        return logs

    def run_early(self, batch: UncutWindow, index: int) -> Logs | None:
        """As `EarlyBatches.add`, for one batch of the next window."""
        if not (self._summed and self.route and self.route.name == "sum"):
            return None
        try:
            return self._summed.early.add(self._cut(batch, self._summed.step), index)
        except Exception:
            # The preview, or else the window, finds out what the error means.
            self._step.model.reset_metrics()
            return None

    @contextlib.contextmanager
    def with_facts(self, window: UncutWindow) -> Iterator[Facts]:
        """For a block that runs the step by itself, given what the dry run finds."""
        facts = self._facts and self._analyzer.with_new_choices(self._facts, window)
        facts = facts or self._analyzer.analyze(window)
        if not (facts.dry_run or facts.has_own_step or facts.obstacle):
            facts = self._with_dry_run(facts, window)
        yield facts
        if not facts.fails_dry_run:
            self._facts = facts
            self._analyzer.note_choices(facts)

    def _choose(self, facts: Facts) -> Route:
        """Most windows have the facts of the one before, so its routes are kept."""
        for earlier, route in self._recent:
            if earlier == facts:
                return route
        self._recent.append((facts, choose(facts, self._options)))
        return self._recent[-1][1]

    def _missing_facts(
        self, facts: Facts, route: Route, window: UncutWindow
    ) -> Facts | None:
        """The facts with one more that the route depends on; None if it has all."""
        analyzer = self._analyzer
        if route.name == "slice":
            is_known = facts.can_join is not None
            return None if is_known else analyzer.with_joining(facts, window)
        if facts.has_own_test:
            return None
        if facts.dry_run is None:
            return self._with_dry_run(facts, window)
        if route.per_device and facts.runs_per_device is None:
            return analyzer.with_device_share(facts, window)
        step = self._step_on(route)
        if facts.is_divided is None:
            return analyzer.with_window(facts, self._cut(window, step))
        if route.chunks_head and facts.can_defer is None:
            return analyzer.with_deferring(facts, step, window)
        if route.name == "totals":
            samples = self._cut(window, step).samples
            if facts.totals is None or facts.totals.samples < samples:
                batches = window.longest_round(step.micro_batch_size, step.replicas)
                return totals.with_totals(facts, step, batches, samples)
            if facts.is_uneven and facts.reads_length is None:
                return totals.with_length(facts, step)
        is_vouched_for = self._options.coupled_loss is False
        adds_losses = is_vouched_for and facts.dry_run.calls.add_loss_layers
        if adds_losses and facts.summed_add_losses is None:
            batch = window.first_round(step.micro_batch_size, step.replicas)[0]
            return totals.with_summed_add_losses(facts, step, batch)
        is_repeated = route.repeats_passes and facts.is_divided and step.needs_gradients
        if is_repeated and facts.is_replayable is None:
            return analyzer.with_second_pass(facts, step, self._cut(window, step))
        return None

    def _must_check_order(
        self, route: Route, facts: Facts, window: UncutWindow
    ) -> bool:
        is_open = window.may_have_layout and self._options.coupled_loss == "auto"
        if facts.is_order_checked or not (is_open and facts.needs_gradients):
            return False
        if route.name not in ("cache", "slice") or len(window.batches) == 1:
            return False
        # A check can't build layers, so it waits for a step that does.
        is_ready = route.name == "cache" or facts.has_sliced
        return is_ready or graph.are_parts_built(facts.model)

    def _with_dry_run(self, facts: Facts, window: UncutWindow) -> Facts:
        try:
            return self._analyzer.with_dry_run(facts, window)
        except Exception as error:
            if is_fatal(error):
                raise
            failed = self._analyzer.with_failure(facts, error)
            # Unless that leads to another route, or to a refusal, the error stands.
            may_slice = failed.may_couple or failed.obstacle
            is_auto = self._options.coupled_loss is not False
            if failed.why_not_summable or (may_slice and is_auto):
                if failed.replicas == 1 or failed.obstacle or failed.why_not_summable:
                    return failed
                error.add_note(messages.micro_batch_on_replicas(failed.is_stateless))
            raise

    def _attempt_on_loan(
        self, route: Route, facts: Facts, window: UncutWindow
    ) -> Finish:
        """Lets exact batch norm keep tensors on the device, until that runs out."""
        is_sliced = route.name == "slice"
        # These routes undo a failed run. A worker among others can't start anew alone.
        is_undone = is_sliced or route.batch_norm == "levels"
        try:
            with self._loan.offered(is_undone and self._step.replicas.workers == 1):
                return self._attempt(route, facts, window)
        except Exception as error:
            is_late = is_sliced and self._loan.is_taken and self._sliced.has_changed
            is_full = self._loan.is_taken and backend.devices.is_out_of_memory(error)
            if is_late or not is_full:
                raise
        self._loan.end()
        self._tell(
            "exact_batch: the device has run out of memory, so from now on no tensors "
            "wait there."
        )
        raise Replan()

    def _attempt(self, route: Route, facts: Facts, window: UncutWindow) -> Finish:
        self.route = route
        for cause in route.warnings:
            self._warn(cause)
        if route.announcement and not self._has_announced:
            self._has_announced = True
            self._tell(route.announcement)
        if self._expects_trimming and route.why_no_trimming:
            self._expects_trimming = False
            warn_of_no_effect(route.why_no_trimming)
        if route.name == "slice":
            logs = self._slice(route, facts, window)
            return lambda: logs
        step = self._step_on(route)
        if facts.dry_run is None:
            # A `test_step` of the user's adds to its own metrics, as for any batch.
            batches, local = self._cut(window, step).micro_batches, step.replicas.local
            for start in range(0, len(batches), local):
                logs = self._sliced.run(route, batches[start : start + local], None)
            return lambda: logs
        if self._summed is None or self._summed.step is not step:
            # The sums of another step are freed before the new ones are made.
            self._summed = None
            self._summed = SumExecutor(
                step, facts.dry_run, route, self._warn, self._tell, self._cost
            )
        try:
            return self._summed.run(route, facts, self._cut(window, step))
        except Exception as error:
            is_last = route.name == "cache" and not route.falls_back
            is_own = is_last and facts.may_couple
            size = self._slice_size(window)
            if is_own and size and not is_final(error):
                self._check_size(window, size, error)
            raise

    def _slice(self, route: Route, facts: Facts, window: UncutWindow) -> Logs:
        executor, size = self._sliced, self._slice_size(window)
        replicas = self._step.replicas
        if facts.checks_order:
            check_step_order(self._step, executor, window, size)
        shares = window.dealt(replicas)
        is_empty = replicas.are_independent and not size_of(shares[0])
        if self._step.training and replicas.anywhere(is_empty):
            raise Refusal(messages.empty_share(route.reason))
        try:
            logs = executor.run(route, shares, size)
        except Exception as error:
            if is_final(error) or not size or facts.has_sliced or executor.has_changed:
                raise
            self._check_size(window, size, error)
            raise
        if size and not self._has_described:
            self._has_described = True
            is_for_layers = facts.obstacle is not None or facts.draws_elsewhere
            self._tell(
                executor.describe(route, is_for_layers, size_of(shares[0]), size)
            )
        return logs

    def _check_size(self, window: UncutWindow, size: int, error: Exception) -> None:
        """Replans if the code that has failed on a window takes only a micro-batch.

        It is tried on one, and on a window of copies of that, so only the size differs.
        """
        if self._step.replicas.total > 1:
            return
        step, samples = self._step, sum(map(size_of, window.batches))
        (batch,) = window.first_round(step.micro_batch_size, step.replicas)
        on_one = self._sliced.error_for(batch, None)
        copies = join([batch] * math.ceil(samples / size_of(batch)))
        on_copies = self._sliced.error_for(copies, size)
        if on_copies and not on_one:
            raise Replan(size_error=on_copies, refused_samples=samples) from error
        # An error that changes with the size may come from code for yet another size.
        if on_copies and on_copies != on_one:
            error.add_note(messages.one_batch(step.model, samples))

    @functools.cached_property
    def _sliced(self) -> SliceExecutor:
        probes = self._analyzer.probes
        return SliceExecutor(self._step, probes, self._cost)

    def _slice_size(self, window: UncutWindow) -> int | None:
        """The most samples in a slice, or None if one slice would hold them all."""
        step = self._step
        sizes = list(map(size_of, window.shares(step.replicas)))
        size = int(max(sizes))
        if step.micro_batch_size:
            size = min(size, step.micro_batch_size * step.replicas.width)
        return size if size * step.replicas.local < sum(sizes) else None

    def _step_on(self, route: Route) -> Step:
        return self._analyzer.step_for(route.per_device, route.chunks_head)

    @staticmethod
    def _cut(window: UncutWindow, step: Step) -> Window:
        return window.cut(step.micro_batch_size, step.replicas)

    def _halve(self, window: UncutWindow, error: Exception, is_for_layer: bool) -> None:
        """Raises the error of a full memory, unless the step may need less."""
        step = self._step
        whole = math.ceil(
            max(map(size_of, window.shares(step.replicas))) / step.replicas.width
        )
        largest = min(whole, step.micro_batch_size or whole)
        if largest <= 1 and step.finds_size and not self._has_remat:
            step.start_recomputing()
            self._start_anew()
            return
        if largest <= 1 or not step.finds_size:
            note = out_of_memory.running(self.route, largest, is_for_layer)
            out_of_memory.explain(error, note)
            raise error
        step.halve_micro_batches(largest)
