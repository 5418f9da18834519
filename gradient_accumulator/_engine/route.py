"""What `choose` takes beside the facts, and what it gives."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import keras


class Options(NamedTuple):
    """Those of the user's options that bear on the route."""

    coupled_loss: bool | Literal["auto"] = "auto"
    # As in `Step`; and whether exact batch norm may store tensors between levels.
    batch_norm_mode: str | None = None
    has_store: bool = False
    measures_noise: bool = False

    @property
    def may_sum(self) -> bool:
        return self.coupled_loss is not True


class Route(NamedTuple):
    """How one window runs. Each reason completes a sentence after "as"."""

    name: Literal["sum", "totals", "cache", "slice"]
    reason: str
    # Whether a summed loss is checked, on all of the window's outputs.
    is_checked: bool = False
    # Whether an error is taken to say that the route is wrong, and isn't raised.
    falls_back: bool = False
    # Whether the totals give way to a joined loss, if they count the padding.
    may_join: bool = False
    # How exact batch norm runs on any route but slice.
    batch_norm: Literal["levels", "sweeps"] | None = None
    why_sweeps: str | None = None
    # Whether the logits are taken a chunk of positions at a time.
    chunks_head: bool = False
    why_no_trimming: str | None = None
    why_no_noise_scale: str | None = None
    # Whether each of jax's devices keeps a sum of its own until the window ends.
    per_device: bool = False
    is_compiled: bool = True
    # Whether a network that makes one of its results from another is sliced in parts.
    shows_inner_results: bool = False
    # The batch norm layers whose bags are sliced, each with any size for those slices.
    bag_norms: Mapping[keras.Layer, int | None] = {}
    # Whether batches of different lengths would make the loss inexact.
    counts_padding: bool = False
    # The causes of an inexact result, and a line about each choice that has a cost.
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # A line about the memory that the route needs, to be told before it takes that.
    announcement: str | None = None

    @property
    def repeats_passes(self) -> bool:
        """Whether a micro-batch's pass runs again, with nothing read of its draws."""
        return self.name == "cache" or self.batch_norm is not None

    def __str__(self) -> str:
        check = ", checked on every window" if self.is_checked else ""
        by_norm = {"levels": "level by level", "sweeps": "by sweeps"}
        line = f"{self.name}{check}, as {self.reason}"
        if self.batch_norm:
            line += f"; exact batch norm goes {by_norm[self.batch_norm]}"
        return line + "; the head is chunked" * self.chunks_head
