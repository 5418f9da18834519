"""torch, which runs eagerly on one device for each process."""

from gradient_accumulator._backends.ordering import Ordering
from gradient_accumulator._backends.protocols import Backend
from gradient_accumulator._backends.torch.buffers import TorchBuffers
from gradient_accumulator._backends.torch.compiling import TorchCompiling
from gradient_accumulator._backends.torch.devices import TorchDevices
from gradient_accumulator._backends.torch.gradients import TorchGradients
from gradient_accumulator._backends.torch.replicas import TorchReplicas
from gradient_accumulator._backends.torch.slices import TorchSlices
from gradient_accumulator._backends.torch.tracing import trace
from gradient_accumulator._backends.torch.trainer import TorchTrainer
from gradient_accumulator._keras.saving import name_torch_optimizers

name_torch_optimizers()

BACKEND = Backend(
    TorchGradients(),
    TorchCompiling(),
    TorchBuffers(),
    TorchDevices(),
    TorchReplicas,
    TorchSlices(),
    Ordering(TorchSlices()),
    TorchTrainer(),
    trace,
)
