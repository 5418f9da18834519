"""Why padding can't be trimmed, each with its remedy."""

import textwrap
import warnings
from typing import Any

import keras

_FUNCTION = "`trim_padding=lambda batch: (batch[0] != PAD).sum(axis=1)`"
_OR_LEAVE = "or leave `trim_padding` out."


def no_lengths(names: list[str]) -> str:
    return (
        "`trim_padding=True` needs an input named `padding_mask` or `attention_mask`, "
        "or a layer that makes Keras's mask from an input, as `Embedding(mask_zero="
        f"True)` does. Received: the inputs {names}. If they are strings, tokenize "
        "them ahead of the model. Otherwise pass a function from a batch to its "
        f"samples' lengths, such as {_FUNCTION}."
    )


def bad_result(samples: int, shapes: list[Any]) -> str:
    return (
        "The function given as `trim_padding` must return a length for each sample, or "
        "masks of the shape `(samples, positions)` as an input has. Received: the "
        f"shapes {shapes}, for {samples} samples."
    )


def bad_lengths(size: int, lengths: Any) -> str:
    return (
        "The function given as `trim_padding` must return whole numbers from 0 to "
        f"{size}, the padded length. Received: {lengths.tolist()}."
    )


def several_lengths(sizes: list[int]) -> str:
    return (
        "The function given as `trim_padding` returns one length for each sample, so "
        f"the inputs must be sequences of one padded length. Received: {sizes}. For a "
        "source and a target, or a sequence beside other inputs, return a mask for "
        "each sequence instead."
    )


def _refusal(what: str) -> str:
    return f"`trim_padding` would change the result, as {what}"


def fixed_length(model: keras.Model, cut: list[str], error: Exception) -> str:
    return _refusal(
        f"{model.name!r} fails once its inputs {cut} are shorter. If it has a fixed "
        "input length, give it `keras.Input((None,))`, and have its layers read the "
        "length from their inputs. If one of these is no sequence, pad the others to "
        f"a length that it doesn't have; {_OR_LEAVE} The error was: "
        + textwrap.shorten(str(error), 400)
    )


def other_shape(model: keras.Model, short: Any, full: Any) -> str:
    return _refusal(
        f"an output of {model.name!r} has no entry for each position: its shape goes "
        f"from {full} to {short}. Pool it over the real positions, {_OR_LEAVE}"
    )


def network_reads(model: keras.Model, is_left: bool) -> str:
    cause = (
        f"{model.name!r} reads its padding: it gives other outputs for a sample's real "
        "positions without it. Pooling, attention or a recurrent layer that gets no "
        "mask does so, and a convolution over time that isn't causal. If Keras warns "
        "that a layer destroys the mask, pass it on by hand, with `mask=`. "
    )
    if is_left:
        cause += (
            "With left padding, so does a position embedding, as trimming shifts the "
            'positions: pad on the right (`padding="post"`). '
        )
    return _refusal(
        f"{cause}Mask the padding there, and see that the mask or the lengths mark "
        f"every real position; {_OR_LEAVE}"
    )


def loss_reads() -> str:
    return _refusal(
        "the loss counts padded positions. Give them a sample weight of zero, or a "
        f"label that the loss has as `ignore_class`; {_OR_LEAVE}"
    )


def metric_reads(name: str) -> str:
    return _refusal(
        f"the metric {name!r} counts padded positions. Pass it in `weighted_metrics`, "
        f"and give them a sample weight of zero; {_OR_LEAVE}"
    )


def on_other_worker() -> str:
    return "`trim_padding` was refused on another worker, whose error says why."


def warn_of_no_effect(reason: str) -> None:
    warnings.warn(
        f"`trim_padding` has no effect, as {reason}. All of the "
        "padding is computed. Pad less, or leave the option out.",
        stacklevel=2,
    )
