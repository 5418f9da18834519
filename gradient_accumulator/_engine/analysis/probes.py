"""Remembers what the probe has found, so that each kind of call is tried only once."""

from collections.abc import Hashable

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probe import prepare, probe, tapped
from gradient_accumulator._engine.analysis.verdicts import (
    Obstacle,
    Verdict,
    for_slicing,
)
from gradient_accumulator._keras import attributes


class Probes:
    def __init__(self) -> None:
        self._verdicts: dict[Hashable, tuple[Verdict, list[keras.Layer]]] = {}

    def of_piece(self, piece: Piece, size: int) -> Verdict:
        """Whether the piece can be sliced. No more than `size` samples run at once."""
        if obstacle := tapped(piece):
            return obstacle
        # Slices would pass it no gradient. jax follows one into a closure by itself.
        if not backend.trainer.is_stateless:
            around = attributes.tensors_around(piece.inside())
            if any(map(backend.slices.is_recorded, around)):
                return Obstacle("has a tensor with a gradient in a closure")
        if (known := self._verdicts.get(piece.key())) is None:
            verdict = prepare(piece) or for_slicing(probe(piece, size))
            # The probe may have built more layers, which changes the key.
            known = self._verdicts[piece.key()] = verdict, piece.inside()
        return known[0]

    def forget(self, piece: Piece) -> None:
        del self._verdicts[piece.key()]

    def forget_layers(self, layers: list[keras.Layer]) -> None:
        """Forgets each piece that has one of these in it."""
        ids = set(map(id, layers))
        for key, (_, inside) in list(self._verdicts.items()) if ids else ():
            if not ids.isdisjoint(map(id, inside)):
                del self._verdicts[key]
