"""torch, which runs eagerly on one device."""

from gradient_accumulator._backends.protocols import Backend
from gradient_accumulator._backends.torch.buffers import TorchBuffers
from gradient_accumulator._backends.torch.compiling import TorchCompiling
from gradient_accumulator._backends.torch.gradients import TorchGradients
from gradient_accumulator._backends.torch.slices import TorchSlices
from gradient_accumulator._backends.torch.trainer import TorchReplicas, TorchTrainer
from gradient_accumulator._keras.saving import name_torch_optimizers

name_torch_optimizers()

BACKEND = Backend(
    TorchGradients(),
    TorchCompiling(),
    TorchBuffers(),
    TorchReplicas,
    TorchSlices(),
    TorchTrainer(),
)
