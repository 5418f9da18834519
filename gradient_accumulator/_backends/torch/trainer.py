"""How Keras trains on torch, less `torch.compile`."""

import copy
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import optree
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradient_accumulator._backends.protocols import Collect, Grads, Save, Trainer
from gradient_accumulator._backends.torch.devices import TorchDevices
from gradient_accumulator._keras import Hook, call_with, compiled, graph
from gradient_accumulator._keras.guards import KerasChanged
from gradient_accumulator._keras.loop import RunBatches, WindowedLoop
from gradient_accumulator._kernel import Logs


class _TorchLoop(WindowedLoop):
    def _build_ahead(self, build: Any, iterator: Any, batch: Any) -> None:
        # Keras would run the model on a whole batch, and for real where torch can't do
        # that without data. A micro-batch builds it as well.
        size = self._micro_batch_size()
        first_step = functools.cache(lambda: list(itertools.islice(iterator, 1)))

        def cut(batch: Any, rows: int | None) -> Any:
            return optree.tree_map(lambda x: x[:rows] if np.ndim(x) else x, batch)

        def whole() -> Any:
            return batch if iterator is None else first_step()[0][2][0]

        def build_optimizer() -> None:
            """A built model needs no more, as losses and metrics build themselves."""
            if self.optimizer is not None and not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)

        def build_from(rows: int | None) -> None:
            # Keras reads from the iterator only if there is anything to build.
            def small_batches() -> Iterator[Any]:
                for first, last, batches in first_step():
                    yield first, last, [cut(batches[0], rows)]

            try:
                build(None if iterator is None else small_batches(), cut(batch, rows))
                return
            except Exception as error:
                if rows == 1 or not TorchDevices().is_out_of_memory(error):
                    raise
            # "auto" finds its size in training, and must get that far.
            build_from(1)

        # Keras would also make up real logits, to build the metrics from.
        model = self._looping_model()
        is_due = compiled.has_unbuilt_parts(model) or not graph.is_built(model)
        has_batch = is_due and (iterator is None or first_step())
        is_wide = has_batch and self._may_chunk_head(cut(whole(), size))
        # A graph has built all the layers that it calls.
        if is_wide and (graph.is_readable(model) or graph.is_built(model)):
            build_optimizer()
            return
        try:
            call_with([compiled.no_metrics(model)] if is_wide else [], build_from, size)
        except KerasChanged:
            raise
        except Exception:
            # The model may take only one size of batch.
            if graph.is_built(model):
                build_optimizer()
            elif not self._builds_from_window(build, whole()):
                raise

    def get_metrics_result(self) -> Logs:
        return compiled.results_of_all(super().get_metrics_result)

    def _step_function(self, run: RunBatches) -> Callable[..., Any]:
        if self.jit_compile:
            warnings.warn(
                "On torch, accumulation in `fit` doesn't support `jit_compile=True`. "
                "It goes on without `torch.compile`, to the same weights.",
                stacklevel=2,
            )
        return super()._step_function(run)


class TorchTrainer(Trainer):
    loop = _TorchLoop
    reader = "get_torch_dataloader"

    def run_step(self, model: keras.Model, training: bool, batch: Any) -> Any:
        with torch.enable_grad():
            return super().run_step(model, training, batch)

    def on_replicas(self, model: keras.Model, training: bool) -> list[Hook]:
        # If a test read the metrics of all, each process would need as many batches.
        if not training:
            return [compiled.local_metrics()]
        compiled.distribute(model)
        return []

    def gradients_in(self, optimizer: Any) -> Grads:
        return [x.grad for group in optimizer.param_groups for x in group["params"]]

    def on_other_optimizer(self, handler: Callable[[Any, Save], None]) -> Any:
        thread = threading.current_thread()

        def before_step(optimizer: Any, *_: Any) -> None:
            if threading.current_thread() is thread:
                handler(optimizer, functools.partial(_save, optimizer))

        return register_optimizer_step_pre_hook(before_step)

    def set_gradients_aside(self, model: keras.Model) -> Callable[[], None]:
        saved = [(v.value, v.value.grad) for v in model.trainable_variables]

        def restore() -> None:
            for parameter, gradient in saved:
                parameter.grad = gradient

        for parameter, _ in saved:
            parameter.grad = None
        return restore

    def own_step(self, model: keras.Model, batch: Any, collect: Collect) -> Any:
        logs = super().own_step(model, batch, collect)
        # The collected gradients live on; the next step must not add to them.
        model.zero_grad()
        return logs


def _save(optimizer: Any) -> Callable[[], None]:
    state = copy.deepcopy(optimizer.state_dict())
    groups = optimizer.param_groups
    weights = [(x, x.detach().clone()) for group in groups for x in group["params"]]

    def restore() -> None:
        optimizer.load_state_dict(state)
        for parameter, value in weights:
            parameter.data.copy_(value)

    return restore
