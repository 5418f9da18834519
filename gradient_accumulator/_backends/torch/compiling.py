"""Runs functions as they are."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch

from gradient_accumulator._backends.protocols import Compiled, Compiling, Function
from gradient_accumulator._backends.torch.buffers import TorchBuffers
from gradient_accumulator._backends.torch.recording import TorchRecorder
from gradient_accumulator._backends.torch.replicas import is_distributed
from gradient_accumulator._keras import call_with, compiled, random
from gradient_accumulator._kernel import Tensor


class TorchCompiling(Compiling):
    recorder = TorchRecorder

    def compile(self, function: Function) -> Compiled:
        def run(arguments: Sequence[Any], /, *shared: Any) -> list[Any]:
            tensors = TorchBuffers().to_tensors(shared)
            # Whatever takes a gradient turns recording on for itself.
            with torch.no_grad():
                return [function.call(argument, *tensors) for argument in arguments]

        def run_as_replica(arguments: Sequence[Any], /, *shared: Any) -> list[Any]:
            hooks = [compiled.local_metrics()]
            # What has no micro-batch is the same work on all replicas, draws included.
            if any(argument is not None for argument in arguments):
                hooks.append(random.seeds_of_replica(function.replicas.index(), True))
            return call_with(hooks, run, arguments, *shared)

        return run_as_replica if is_distributed() else run

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        value = value.value if isinstance(value, keras.Variable) else value
        if not torch.is_tensor(value) or value.dtype == torch.bfloat16:
            return super().concrete(value)
        return np.asarray(value.numpy(force=True))
