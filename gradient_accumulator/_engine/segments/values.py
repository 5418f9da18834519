"""A graph's tensors as plain dicts, which can be stored and given a gradient each."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from keras import ops

from gradient_accumulator._backends.slices import widened
from gradient_accumulator._engine.step.packing import Packed, pack
from gradient_accumulator._keras import losses
from gradient_accumulator._kernel import Tensor, is_float

# The parts of a `Packed` tensor by name. A gradient has only those that got one.
Value = dict[str, Any]
# Each tensor of a forward pass has a number, its key.
Values = dict[int, Value]
# The name under which anything but a tensor is held.
OTHER = "other"


def value_of(result: Any, for_loss: bool = False) -> Value:
    if not ops.is_tensor(result):
        return {} if result is None else {OTHER: result}
    parts = pack(result, for_loss)._asdict()
    return {name: part for name, part in parts.items() if part is not None}


def restored(value: Value, has_mask: bool = True) -> Any:
    """Undoes `value_of`."""
    if OTHER in value or not value:
        return value.get(OTHER)
    tensor = Packed(**value).unpack()
    # The same tensor may have been unpacked before, with a mask that it mustn't keep.
    losses.set_mask(tensor, value.get("mask") if has_mask else None)
    return tensor


def added(gradients: Iterable[Values]) -> Values:
    """Sums the gradients that several users of the same tensors have found."""
    total: Values = {}
    for by_key in gradients:
        for key, parts in by_key.items():
            into = total.setdefault(key, {})
            for name, part in parts.items():
                if name in into:
                    wide = widened(into[name])
                    part = wide + ops.cast(part, wide.dtype)
                into[name] = part
    return total


class Boundary(NamedTuple):
    """What one segment needs of earlier ones, or else the gradient for that."""

    values: Values
    # For each of its batch norm calls, the window's size, mean and variance, stacked.
    moments: dict[int, Tensor]

    def floats(self) -> list[Tensor]:
        """The tensors that a gradient can flow back into."""
        parts = (self.values[key][name] for key, name in self._places())
        return [*parts, *self.moments.values()]

    def only(self, floats: Sequence[Tensor | None]) -> "Boundary":
        """Holds these in the places of `floats()`, and nothing else."""
        remaining = iter(floats)
        values: Values = {}
        for (key, name), part in zip(self._places(), remaining, strict=False):
            if part is not None:
                values.setdefault(key, {})[name] = part
        pairs = zip(self.moments, remaining, strict=True)
        return Boundary(values, {index: x for index, x in pairs if x is not None})

    def with_floats(self, floats: Sequence[Tensor]) -> "Boundary":
        new = self.only(floats)
        values = {key: x | new.values.get(key, {}) for key, x in self.values.items()}
        return new._replace(values=values)

    def _places(self) -> list[tuple[int, str]]:
        return [
            (key, name)
            for key in sorted(self.values)
            for name in sorted(self.values[key])
            if name != OTHER and is_float(self.values[key][name])
        ]
