"""Holds back Ctrl-C while the weights exist only in a result that is on its way."""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any

# Python programs raise from these: to stop, when preempted, and at a time limit.
_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGALRM")]


def holding_signals(is_unsafe: Callable[[], bool], function: Callable[[], Any]) -> Any:
    """Returns `function()`. A signal that arrives while `is_unsafe()` waits for it."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    handlers = {x: h for x in _SIGNALS if callable(h := signal.getsignal(x))}
    held: list[Callable[[], Any]] = []
    is_running = True

    # An interrupt of the clean-up may leave this in place, where it only passes on.
    def handle(number: Any, frame: Any) -> None:
        deliver = functools.partial(handlers[number], number, frame)
        if is_running and is_unsafe():
            held.append(deliver)
        else:
            deliver()

    try:
        for number in handlers:
            signal.signal(number, handle)
        return function()
    finally:
        is_running = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for deliver in held:
            deliver()
