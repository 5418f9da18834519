"""Gives back the memory that compiling has used, before the compiled function runs.

XLA takes some hundred MB to compile a real network. glibc keeps those once they are
freed, and on a CPU the function's own buffers would come on top of them.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax

# A quicker compilation leaves too little behind.
_LEAST_SECONDS = 0.5
_is_ours = ContextVar("is_ours", default=False)


@contextlib.contextmanager
def trimmed_after_compiling() -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def _on_duration(event: str, duration_secs: float, **_: Any) -> None:
    is_compiling = event.endswith("/backend_compile_duration")
    if is_compiling and duration_secs >= _LEAST_SECONDS and _is_ours.get():
        ctypes.CDLL(None).malloc_trim(0)


if platform.libc_ver()[0] == "glibc":
    jax.monitoring.register_event_duration_secs_listener(_on_duration)
