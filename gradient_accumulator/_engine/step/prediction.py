"""What a forward pass hands to the loss, as plain tensors that can be kept."""

from typing import Any, NamedTuple

import optree

from gradient_accumulator._keras.losses import Activated, Output
from gradient_accumulator._kernel import Tensor, is_float


class Prediction(NamedTuple):
    outputs: Any
    # The values of `add_loss`, by their layer's position in the model.
    added_losses: dict[int, list[Tensor]]

    def y_pred(self) -> Any:
        return optree.tree_map(
            lambda output: output.restored(),
            self.outputs,
            is_leaf=lambda x: isinstance(x, Output | Activated),
        )

    def floats(self) -> list[Tensor]:
        """The tensors that a gradient can flow back into."""
        return [leaf for leaf in optree.tree_leaves(self) if is_float(leaf)]

    def with_floats(self, floats: list[Tensor]) -> "Prediction":
        """The prediction with these tensors, if any, in place of its `floats()`."""
        given = iter(floats or self.floats())
        found: Any = optree.tree_map(lambda x: next(given) if is_float(x) else x, self)
        return Prediction(*found)
