"""Where a framework computes, how precisely, and what it says of its memory.

The frameworks keep the default device and the precision for each thread. So a thread
that the library starts would compute elsewhere, and otherwise, than its caller does.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gradient_accumulator._keras import threads
from gradient_accumulator._kernel import Tensor

T = TypeVar("T")
Context = contextlib.AbstractContextManager[Any]

# Only a framework's own allocator has a class for this error, and not on every device.
# The drivers and libraries below it raise general errors, which have these words.
_OUT_OF_MEMORY = (
    # MPS, CUDA and ROCm; XLA.
    *("out of memory", "Out of memory", "RESOURCE_EXHAUSTED"),
    # The status codes of cuBLAS, cuDNN and cuFFT, of CUDA's driver, and of XPU's.
    *("_ALLOC_FAILED", "_ALLOCATION_FAILED", "_OUT_OF_MEMORY", "_OUT_OF_DEVICE_MEMORY"),
    # MPS, for one tensor that is larger than any buffer that it can make.
    "Invalid buffer size",
    # TensorFlow, when the device has no room for the copy of an input.
    "Dst tensor is not initialized",
    # torch on a CPU, under Unix and under Windows.
    *("allocate memory", "not enough memory"),
)


class Devices(ABC):
    # The errors that always mean a full memory, and those that may say so in words.
    memory_errors: tuple[type[BaseException], ...] = ()
    general_errors: tuple[type[BaseException], ...]

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, (MemoryError, *self.memory_errors)):
            return True
        message = str(error) if isinstance(error, self.general_errors) else ""
        return any(words in message for words in _OUT_OF_MEMORY)

    @abstractmethod
    def has_own_memory(self) -> bool:
        """Whether the caller computes on an accelerator that doesn't use the host's."""

    def fuses_attention(self, dtype: str) -> bool:
        """Whether attention has a kernel there that never holds all of its scores."""
        return False

    def free_memory(self) -> int:
        """The bytes that this process may still take there, or 0 if it is unknown."""
        return 0

    @abstractmethod
    def full_precision(self) -> Context:
        """A context in which float32 products use all digits.

        By default a GPU may round their operands to TensorFloat-32, and a TPU to
        bfloat16. Either can round one row differently from several.
        """

    def raising_on_host(self) -> Context:
        """A context in which a bad index or value raises, and spares the device."""
        return contextlib.nullcontext()

    def is_autocasting(self) -> bool:
        """Whether the framework computes in half precision, unknown to Keras."""
        return False

    def allows_background_copy(self, value: Tensor) -> bool:
        """Whether a second thread may copy the tensor while the first computes."""
        return True

    def needs_every_core(self) -> bool:
        """Whether a second thread at work would hold up all of the framework's own."""
        return False

    def thread_scope(self) -> Callable[[], Context]:
        """Returns a scope that gives another thread the caller's present settings."""
        of_keras, scopes = threads.settings(), self._framework_scopes()

        @contextlib.contextmanager
        def scope() -> Any:
            with threads.using(of_keras), contextlib.ExitStack() as stack:
                for make in scopes:
                    stack.enter_context(make())
                yield

        return scope

    @abstractmethod
    def _framework_scopes(self) -> list[Callable[[], Context]]:
        """Each makes a context that restores one of the calling thread's settings."""

    def in_new_thread(self, function: Callable[[], T]) -> T:
        """Returns `function()`, run eagerly on the caller's device and out of sight.

        A trace, a tape, a hook and each scope of Keras belong to a thread, so a new one
        has none of them. The caller waits, so the device has one user at a time.
        """
        scope = self.thread_scope()

        def run() -> T:
            with scope():
                return function()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()
