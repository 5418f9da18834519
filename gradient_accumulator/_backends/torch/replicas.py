"""The processes of `torch.distributed`, each of which is one replica."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
import torch.distributed as dist
from keras import ops

from gradient_accumulator._backends.processes import Processes, reaching
from gradient_accumulator._backends.protocols import Bytes
from gradient_accumulator._keras import compiled
from gradient_accumulator._kernel import Tensor, Variable


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


class TorchReplicas(Processes):
    """It asks torch each time, as the processes may join after a wrapper is made."""

    # If gloo's own thread is the last to hold a collective while Python exits, it
    # aborts the process. A `fit` ends with an exchange, so the last one is held here.
    _last: Any = None

    def __init__(self, model: keras.Model | None = None) -> None:
        distribution = keras.distribution.distribution()
        if distribution is not None and is_distributed():
            is_known = isinstance(distribution, keras.distribution.DataParallel)
            if not is_known or distribution.num_model_replicas != self.workers:
                raise ValueError(
                    f"On torch, {distribution!r} is not supported. Use `DataParallel` "
                    "over all the processes, or the jax backend."
                )
        if self.workers > 1 and not compiled.knows_of_processes():
            raise ValueError(
                f"Keras {keras.__version__} doesn't train with `torch.distributed`. "
                'Install one that does, with `pip install "keras>=3.16"`.'
            )

    @staticmethod
    def is_one_of_several() -> bool:
        return is_distributed() and dist.get_world_size() > 1

    @property
    def workers(self) -> int:  # type: ignore[override]
        return int(dist.get_world_size()) if is_distributed() else 1

    @property
    def total(self) -> int:  # type: ignore[override]
        return self.workers

    def worker_index(self) -> int:
        return int(dist.get_rank()) if is_distributed() else 0

    def index(self) -> Tensor:
        return self.worker_index()

    def _all_gather(self, data: Bytes) -> Bytes:
        # NCCL takes only tensors that are on the GPU, which is where Keras puts them.
        own = ops.convert_to_tensor(data)
        rows = [torch.empty_like(own) for _ in range(self.workers)]
        TorchReplicas._last = work = dist.all_gather(rows, own, async_op=True)
        work.wait()
        return torch.stack(rows).numpy(force=True)  # type: ignore[no-any-return]

    @staticmethod
    def all_sum(values: list[Tensor]) -> list[Tensor]:
        if not is_distributed():
            return values
        return TorchReplicas()._packed(dist.all_reduce, "to sum", values)  # noqa: SLF001

    def broadcast(self, variables: Sequence[Variable]) -> None:
        if self.workers > 1:
            values = [variable.value for variable in variables]
            copies = self._packed(lambda x: dist.broadcast(x, 0), "to copy", values)
            for variable, value in zip(variables, copies, strict=True):
                variable.assign(value)

    def _packed(
        self, collective: Callable[[Tensor], Any], purpose: str, values: list[Tensor]
    ) -> list[Tensor]:
        """Runs one collective for each dtype, in place on a copy of those values."""
        tensors = [ops.convert_to_tensor(x).detach() for x in values]
        self.exchange(f"{sum(x.numel() for x in tensors)} numbers {purpose}", None)
        for dtype in dict.fromkeys(x.dtype for x in tensors):
            group = {i: x for i, x in enumerate(tensors) if x.dtype == dtype}
            packed = torch.cat([x.reshape(-1) for x in group.values()])
            reaching(collective, packed)
            parts = packed.split([x.numel() for x in group.values()])
            for (position, value), part in zip(group.items(), parts, strict=True):
                tensors[position] = part.view(value.shape)
        return tensors
