"""What a forward pass hands to the loss, as plain tensors that can be kept."""

from typing import Any, NamedTuple

import optree

from gradient_accumulator._engine.step.packing import unpack_all
from gradient_accumulator._kernel import Tensor, is_float


class Prediction(NamedTuple):
    # As the model nests them, each one `Packed`.
    outputs: Any
    # The values of `add_loss`, by their layer's position in the model.
    added_losses: dict[int, list[Tensor]]

    def y_pred(self) -> Any:
        return unpack_all(self.outputs)

    def floats(self) -> list[Tensor]:
        """The tensors that a gradient can flow back into."""
        return [leaf for leaf in optree.tree_leaves(self) if is_float(leaf)]

    def with_floats(self, floats: list[Tensor]) -> "Prediction":
        """The prediction with these tensors, if any, in place of its `floats()`."""
        remaining = iter(floats or self.floats())
        replaced: Any = optree.tree_map(
            lambda x: next(remaining) if is_float(x) else x, self
        )
        return Prediction(*replaced)
