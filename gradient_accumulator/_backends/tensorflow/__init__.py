"""TensorFlow, which compiles stateful code into graphs."""

from gradient_accumulator._backends.ordering import Ordering
from gradient_accumulator._backends.protocols import Backend
from gradient_accumulator._backends.tensorflow.buffers import TfBuffers
from gradient_accumulator._backends.tensorflow.compiling import TfCompiling
from gradient_accumulator._backends.tensorflow.devices import TfDevices
from gradient_accumulator._backends.tensorflow.gradients import TfGradients
from gradient_accumulator._backends.tensorflow.replicas import TfReplicas
from gradient_accumulator._backends.tensorflow.slices import TfSlices
from gradient_accumulator._backends.tensorflow.tracing import trace
from gradient_accumulator._backends.tensorflow.trainer import TfTrainer

BACKEND = Backend(
    TfGradients(),
    TfCompiling(),
    TfBuffers(),
    TfDevices(),
    TfReplicas,
    TfSlices(),
    Ordering(TfSlices()),
    TfTrainer(),
    trace,
)
