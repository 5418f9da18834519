"""Adds a note to an error of a full memory: what was being done, and a remedy."""

import contextlib
from collections.abc import Iterator

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.route import Route

_OPENING = "gradient_accumulator ran out of memory while "
_VOUCH = "If the step is a mean over samples, `coupled_loss=False`"


def explain(error: BaseException, note: str) -> None:
    """The innermost caller knows most, so only the first note is added."""
    is_new = not any(x.startswith(_OPENING) for x in getattr(error, "__notes__", ()))
    if is_new and backend.devices.is_out_of_memory(error):
        error.add_note(_OPENING + note)


@contextlib.contextmanager
def explaining(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explain(error, note)
        raise


def probing(name: str, size: int) -> str:
    return (
        f"it tried {name!r} on a few made-up samples, to see whether that mixes them. "
        f"Code that takes shorter inputs too is tried on those. {_VOUCH} skips this. "
        + _if_too_large(size)
    )


def confirming_totals() -> str:
    return (
        "it tried the loss on a few made-up samples, to confirm its totals. Code that "
        f"takes shorter inputs too is tried on those. {_VOUCH} skips this."
    )


def checking_padding() -> str:
    return (
        "it checked that the model ignores its padding. Leave out `trim_padding`, or "
        "pad the batches to a shorter length."
    )


def updating(sums: int) -> str:
    return (
        f"it made the update or its state. The sums take {sums / 2**20:.0f} MB beside "
        "the optimizer's state, and no micro-batch size changes either. Train fewer "
        "weights, as with `enable_lora`, or use an optimizer with less state."
    )


def running(route: Route | None, size: int, is_for_layer: bool) -> str:
    """For micro-batches of `size` samples, on the route that was being tried."""
    activity = f"it ran micro-batches of size {size}"
    if route is None or route.name in ("sum", "totals"):
        return f"{activity}. To need less, {_smaller(size)}."
    rewriting = (
        "Or keep in that layer only what needs the window: layers inside it are sliced."
        if is_for_layer
        else "Or write the loss with only sums and means over the batch, for `compile` "
        "or in `compute_loss`, and drop any `train_step`: nothing is then kept. "
        f"{_VOUCH} keeps nothing either."
    )
    return (
        f"{activity} on the route {route.name}, which keeps outputs for the whole "
        f"window and was taken as {route.reason}. Make the window smaller, with fewer "
        f"`steps` or smaller batches. {rewriting} {_if_too_large(size)}"
    )


def _if_too_large(size: int) -> str:
    return f"If even one micro-batch is too large, {_smaller(size)}."


def _smaller(size: int) -> str:
    if size > 1:
        return f'pass a `micro_batch_size` below {size}, or "auto"'
    return (
        "pass `remat=True` if you haven't, or use mixed precision, smaller inputs or a "
        "smaller model"
    )
