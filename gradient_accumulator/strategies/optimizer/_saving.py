"""What a file keeps of an accumulating optimizer's open window."""

import warnings

import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._checks import warn_of_overfull
from gradient_accumulator._keras.saving import Arrays, export, restore
from gradient_accumulator.strategies.optimizer._link import Accumulator, link_of


def export_window(optimizer: Accumulator, replicas: Replicas) -> Arrays:
    link = link_of(optimizer)
    # A `tf.train.Checkpoint` gives no earlier sign that it is being written.
    if link.holder:
        link.holder.add_held(with_norms=False)
    pending, arrays = int(optimizer.pending_steps.numpy()), {}
    if link.holder:
        warnings.warn(
            f"{pending} batches haven't yet made an update, and are not saved, as "
            "this step needs all of a window's data. Call `flush()` first, or save "
            "between windows.",
            stacklevel=2,
        )
    elif pending and replicas.workers > 1:
        # Reading the sums needs every worker, and only one may be saving.
        warnings.warn(
            f"The {pending} pending micro-batches are spread over the workers, and "
            "are not saved. Call `flush()` first, or save between windows.",
            stacklevel=2,
        )
    elif pending:
        arrays = export("window", link.window.saved) | link.length.export()
        if link.unit is not None:
            (arrays["unit"],) = backend.buffers.to_host([link.unit])
    return arrays


def restore_window(optimizer: Accumulator, replicas: Replicas, arrays: Arrays) -> None:
    link = link_of(optimizer)
    link.unit = np.array(arrays["unit"]) if "unit" in arrays else None
    link.length.restore(arrays)
    if replicas.are_independent:
        arrays = _without_window(arrays)
    if not restore("window", link.window.saved, arrays):
        link.window.clear()
    elif spread := link.window.sums.spread:
        spread.spoil()
    _drop_overfull(optimizer)


def take_up_weights(optimizer: Accumulator) -> None:
    """Makes a window of what `set_weights` has put into the variables."""
    link = link_of(optimizer)
    link.forget_window()
    if optimizer.built and not link.window.has_gradient.numpy().any():
        # The window was held as batches, so there is only its count.
        link.window.clear()
    _drop_overfull(optimizer)


def _drop_overfull(optimizer: Accumulator) -> None:
    link = link_of(optimizer)
    if (pending := int(optimizer.pending_steps.numpy())) >= link.length.most:
        link.window.clear()
        warn_of_overfull(optimizer.name, pending, link.length.most)


def _without_window(arrays: Arrays) -> Arrays:
    """Every process would add a saved window's sums to its own."""
    kept = {name: x for name, x in arrays.items() if not name.startswith("window_")}
    if len(kept) < len(arrays):
        warnings.warn(
            "The file holds an open window, which several processes can't take up, so "
            "its micro-batches are dropped. Call `flush()` before you save.",
            stacklevel=2,
        )
    return kept
