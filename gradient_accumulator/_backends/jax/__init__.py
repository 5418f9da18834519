"""jax, for which stateful code is turned into state in, state out."""

from gradient_accumulator._backends.jax.buffers import JaxBuffers
from gradient_accumulator._backends.jax.compiling import JaxCompiling
from gradient_accumulator._backends.jax.devices import JaxDevices
from gradient_accumulator._backends.jax.gradients import JaxGradients
from gradient_accumulator._backends.jax.ordering import JaxOrdering
from gradient_accumulator._backends.jax.replicas import JaxReplicas
from gradient_accumulator._backends.jax.slices import JaxSlices
from gradient_accumulator._backends.jax.tracing import trace
from gradient_accumulator._backends.jax.trainer import JaxTrainer
from gradient_accumulator._backends.protocols import Backend

BACKEND = Backend(
    JaxGradients(),
    JaxCompiling(),
    JaxBuffers(),
    JaxDevices(),
    JaxReplicas,
    JaxSlices(),
    JaxOrdering(JaxSlices()),
    JaxTrainer(),
    trace,
)
