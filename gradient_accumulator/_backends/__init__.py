"""Everything that depends on a framework, with a folder for each."""

import importlib

import keras

from gradient_accumulator._backends.protocols import Backend

_SUPPORTED = ("tensorflow", "jax", "torch")
_NAME = keras.backend.backend()

if _NAME not in _SUPPORTED:
    raise ImportError(
        f"gradient_accumulator cannot train on the Keras backend {_NAME!r}. "
        f"Set KERAS_BACKEND to one of {_SUPPORTED}."
    )

backend: Backend = importlib.import_module(f"{__name__}.{_NAME}").BACKEND
