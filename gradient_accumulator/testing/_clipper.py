"""The clipper contract, one function per clause."""

import copy
import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from gradient_accumulator._backends.protocols import Mode
from gradient_accumulator._kernel import Array, Tensor, Variable
from gradient_accumulator.clippers import Clipper, ClipperLike, get_clipper
from gradient_accumulator.clippers._contract import prepare
from gradient_accumulator.testing._clauses import (
    MODES,
    agree,
    arrays,
    draw,
    enforce,
    in_mode,
    require,
)
from gradient_accumulator.testing._python_state import python_state

Make = Callable[[], Clipper]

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


class _Model(keras.Model):
    """Has a weight of every rank from 0 to 5. It is never called."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.gain = self.add_weight((), name="gain")
        kinds = {"stem": layers.Conv3D, "body": layers.Conv2D, "neck": layers.Conv1D}
        self.parts = [
            kind(3, 2, use_bias=False, dtype=dtype, name=name)
            for name, kind in kinds.items()
        ]
        self.parts.append(layers.Dense(3, dtype=dtype, name="head"))
        for rank, part in zip((5, 4, 3, 2), self.parts, strict=True):
            part.build((4,) * rank)
        for seed, weight in enumerate(self.weights):
            weight.assign(draw(weight.shape, seed))
        self.built = True
        self.compile("sgd")


def _gradients(scale: float, variables: list[Variable]) -> list[Tensor]:
    return [
        ops.convert_to_tensor(draw(variable.shape, 10 + index, scale), variable.dtype)
        for index, variable in enumerate(variables)
    ]


def _built(clipper: Clipper, dtype: str = "float32") -> tuple[Clipper, list[Variable]]:
    model = _Model(dtype)
    clipper.set_model(model)
    prepare(clipper, model.weights)
    return clipper, model.weights


def keeps_shapes(make: Make) -> None:
    clipper, variables = _built(make())
    for scale in _SCALES:
        # The call itself compares the shapes.
        clipper(_gradients(scale, variables), variables)


def keeps_dtypes(make: Make) -> None:
    for dtype in ("float32", "float16", "bfloat16"):
        clipper, variables = _built(make(), dtype)
        gradients = _gradients(2.0, variables)
        clipped: list[Any] = clipper(gradients, variables)
        for old, new in zip(gradients, clipped, strict=True):
            # On torch, Keras itself makes float32 of a bfloat16 scalar that it clips.
            allowed = dtype, ops.dtype(ops.clip(old, -1.0, 1.0))
            returned = ops.dtype(new)
            require(returned in allowed, f"a {dtype} gradient came back as {returned}")


def leaves_variables_alone(make: Make) -> None:
    clipper, variables = _built(make())
    before = arrays(variables)
    clipper(_gradients(100.0, variables), variables)
    same = map(np.array_equal, before, arrays(variables))
    require(all(same), "it changed a variable that it was given")


def finite_on_zeros(make: Make) -> None:
    for scale in (0.0, 1.0):
        clipper, variables = _built(make())
        for variable in variables:
            variable.assign(variable * scale)
        clipped = arrays(clipper(_gradients(0.0, variables), variables))
        require(
            all(np.isfinite(g).all() for g in clipped), "zeros gave NaN or infinity"
        )


def keeps_state_in_variables(make: Make) -> None:
    clipper, variables = _built(make())
    states = []
    for scale in _SCALES:
        clipper(_gradients(scale, variables), variables)
        states.append(python_state(clipper, kept=clipper.variables))
    # The first call may fill a cache, which a trace would do just as well.
    first, *later = states
    changed = {key for x in later for key in first | x if first.get(key) != x.get(key)}
    require(
        not changed,
        f"its calls change {', '.join(f'`{x}`' for x in sorted(changed))}, which "
        "compiled code and saved files lose; keep state with `Clipper.add_variable`",
    )


def _history(clipper: Clipper, mode: Mode) -> list[Array]:
    clipper, variables = _built(clipper)
    call = in_mode(
        mode, lambda g: clipper(g, variables), [*variables, *clipper.variables]
    )
    return [g for x in _SCALES for g in arrays(call(_gradients(x, variables)))]


def same_when_compiled(make: Make) -> None:
    eager, *others = MODES
    expected = _history(first := make(), eager)
    draws = any(isinstance(x, keras.random.SeedGenerator) for x in vars(first).values())
    for mode in others:
        # TensorFlow draws other numbers from the same seed under XLA.
        is_same = agree(_history(make(), mode), expected) or (draws and mode == "XLA")
        require(is_same, f"{mode} differs from eager")


def survives_saving(make: Make) -> None:
    clipper, variables = _built(make())
    for scale in _SCALES[:2]:
        clipper(_gradients(scale, variables), variables)
    config = json.loads(json.dumps(clipper.get_config()))
    loaded, others = _built(get_clipper(config))
    for new, old in zip(loaded.variables, clipper.variables, strict=True):
        new.assign(old.numpy())
    for scale in _SCALES[2:]:
        pairs = (loaded, others), (clipper, variables)
        results = (arrays(one(_gradients(scale, own), own)) for one, own in pairs)
        require(agree(*results), "its name, options and variables don't restore it")


CLAUSES = [
    keeps_shapes,
    keeps_dtypes,
    leaves_variables_alone,
    finite_on_zeros,
    keeps_state_in_variables,
    same_when_compiled,
    survives_saving,
]
