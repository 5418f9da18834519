"""The clipper contract, one function per clause."""

import copy
import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends.protocols import Mode
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.clippers import Clipper, ClipperLike, get_clipper
from gradient_accumulator.clippers._contract import prepare
from gradient_accumulator.testing._clauses import (
    MODES,
    Array,
    agree,
    arrays,
    draw,
    enforce,
    in_mode,
    require,
)

Make = Callable[[], Clipper]

_SHAPES = [(), (3,), (4, 3), (2, 4, 3), (2, 2, 4, 3), (2, 2, 2, 4, 3)]
# The gradients start small and then grow, so a limit that adapts has work to do.
_SCALES = [1e-3, 0.3, 100.0, 2.0]


def check_clipper(clipper: ClipperLike, /, **options: Any) -> None:
    """Checks a clipper against :doc:`its contract </contracts/clipper>`.

    Args:
        clipper: Anything that ``get_clipper`` takes.
        **options: The clipper's options.

    Raises:
        AssertionError: Listing every clause that is broken.
    """
    original = get_clipper(clipper, **options)

    def make() -> Clipper:
        is_instance = clipper is original
        return copy.copy(original) if is_instance else get_clipper(clipper, **options)

    enforce(f"The clipper {original!r}", CLAUSES, make)


def _variables(dtype: str = "float32") -> list[Variable]:
    return [keras.Variable(draw(s, i), dtype=dtype) for i, s in enumerate(_SHAPES)]


def _gradients(scale: float, dtype: str = "float32") -> list[Tensor]:
    values = (draw(shape, 10 + i, scale) for i, shape in enumerate(_SHAPES))
    return [ops.convert_to_tensor(value, dtype) for value in values]


def _built(clipper: Clipper, dtype: str = "float32") -> tuple[Clipper, list[Variable]]:
    variables = _variables(dtype)
    prepare(clipper, variables)
    return clipper, variables


def keeps_shapes(make: Make) -> None:
    clipper, variables = _built(make())
    for scale in _SCALES:
        clipper(_gradients(scale), variables)  # The call itself compares them.


def keeps_dtypes(make: Make) -> None:
    for dtype in ("float32", "float16", "bfloat16"):
        clipper, variables = _built(make(), dtype)
        clipped: list[Any] = clipper(_gradients(2.0, dtype), variables)
        found = {keras.backend.standardize_dtype(g.dtype) for g in clipped}
        require(found == {dtype}, f"{dtype} gradients came back as {sorted(found)}")


def leaves_variables_alone(make: Make) -> None:
    clipper, variables = _built(make())
    before = arrays(variables)
    clipper(_gradients(100.0), variables)
    same = map(np.array_equal, before, arrays(variables))
    require(all(same), "it changed a variable that it was given")


def finite_on_zeros(make: Make) -> None:
    for scale in (0.0, 1.0):
        clipper, variables = _built(make())
        for variable in variables:
            variable.assign(variable * scale)
        clipped = arrays(clipper(_gradients(0.0), variables))
        require(
            all(np.isfinite(g).all() for g in clipped), "zeros gave NaN or infinity"
        )


def _history(clipper: Clipper, mode: Mode) -> list[Array]:
    clipper, variables = _built(clipper)
    call = in_mode(
        mode, lambda g: clipper(g, variables), [*variables, *clipper.variables]
    )
    return [g for scale in _SCALES for g in arrays(call(_gradients(scale)))]


def same_when_compiled(make: Make) -> None:
    eager, *others = MODES
    expected = _history(make(), eager)
    for mode in others:
        require(agree(_history(make(), mode), expected), f"{mode} differs from eager")


def survives_saving(make: Make) -> None:
    clipper, variables = _built(make())
    for scale in _SCALES[:2]:
        clipper(_gradients(scale), variables)
    loaded = get_clipper(json.loads(json.dumps(clipper.get_config())))
    prepare(loaded, variables)
    for new, old in zip(loaded.variables, clipper.variables, strict=True):
        new.assign(old.numpy())
    for scale in _SCALES[2:]:
        results = (
            arrays(one(_gradients(scale), variables)) for one in (loaded, clipper)
        )
        require(agree(*results), "its name, options and variables don't restore it")


CLAUSES = [
    keeps_shapes,
    keeps_dtypes,
    leaves_variables_alone,
    finite_on_zeros,
    same_when_compiled,
    survives_saving,
]
