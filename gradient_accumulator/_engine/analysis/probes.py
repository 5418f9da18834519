"""Remembers what the probe has found, so that each kind of call is tried only once."""

from collections.abc import Callable, Hashable
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probe import Obstacle, Traits, probe


class Probes:
    def __init__(self) -> None:
        self._verdicts: dict[Hashable, Traits | Obstacle] = {}

    def of_piece(self, piece: Piece, size: int) -> Traits | Obstacle:
        """Whether the piece can be sliced. No more than `size` samples run at once."""
        if any(map(backend.slices.is_tapped, piece.inside())):
            return Obstacle("has a hook, or holds a tensor that has a gradient")
        if (verdict := self._verdicts.get(piece.key())) is None:
            verdict = probe(piece, size)
            # The probe may have built more layers, which changes the key.
            self._verdicts[piece.key()] = verdict
        return verdict

    def of_function(
        self, layer: keras.Layer, function: Callable[[Any], Any], inputs: Any, size: int
    ) -> Traits | Obstacle | None:
        """Whether `function(inputs)` can be summed over samples, if there are any."""
        piece = Piece.of((id(layer), "outside"), layer, [layer], function, inputs)
        verdict = piece and self.of_piece(piece, size or 2)
        if isinstance(verdict, Traits) and verdict.has_state:
            # A write to a weight, as in spectral norm, comes before its gradient.
            is_plain = not any(variable.trainable for variable in verdict.written)
            return Obstacle("moves its state at each call", may_be_totals=is_plain)
        return verdict

    def forget(self, piece: Piece) -> None:
        del self._verdicts[piece.key()]
