"""Finds what a call does beside its results and its writes to Keras's variables.

A second run would do such a thing twice, or differently, or a gradient would miss it.
"""

from collections.abc import Sequence
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import DRAWS_ELSEWHERE
from gradient_accumulator._keras import Hook, attributes, losses, random
from gradient_accumulator._kernel import Tensor, is_float

KEEPS_TENSOR = "keeps a tensor as an attribute, or in a closure"


class Effects:
    """Those of one call, in which these layers run code of the user's."""

    def __init__(self, custom: Sequence[keras.Layer]) -> None:
        self._custom, self._reasons = custom, list[str]()
        # The tensors are kept alive, so that no others can take their ids.
        self._held = self._tensors()
        self._outside = [x for y in custom for x in backend.slices.own_variables(y)]
        self._stamps = list(map(backend.slices.stamp, self._outside))

    def _tensors(self) -> list[Tensor]:
        own = (x for layer in self._custom for x in attributes.tensors(layer))
        return [*own, *held_floats(self._custom)]

    def hooks(self) -> list[Hook]:
        def on_draw(draw: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._reasons.append(DRAWS_ELSEWHERE)
            return draw(*args, **kwargs)

        def on_term(_: losses.Term, value: Tensor) -> Tensor:
            self._reasons.append("calls a loss of Keras's")
            return value

        if not self._custom:
            return []
        return [
            *backend.slices.on_lasting_draw(
                lambda: self._reasons.append(DRAWS_ELSEWHERE)
            ),
            *random.on_python_draw(on_draw),
            losses.on_term(on_term),
            # The pass around this one mustn't count such a loss either.
            losses.on_loss(lambda *_: None),
        ]

    def keeps_tensor(self) -> bool:
        """Whether it has left one where other code can read it."""
        return not {*map(id, self._tensors())} <= {*map(id, self._held)}

    def why_once(self) -> str | None:
        """Once the call has run with the hooks, this completes "it ..."."""
        if self.keeps_tensor():
            return KEEPS_TENSOR
        if self._stamps != list(map(backend.slices.stamp, self._outside)):
            return "has state that Keras doesn't know"
        return next(iter(self._reasons), None)


def held_floats(layers: Sequence[keras.Layer]) -> list[Tensor]:
    """Those that the layers' code can reach in attributes, containers and closures."""
    held = [x for layer in layers for x in attributes.held(layer)]
    tensors = filter(attributes.is_tensor, [*held, *attributes.tensors_around(layers)])
    return list(filter(is_float, tensors))
