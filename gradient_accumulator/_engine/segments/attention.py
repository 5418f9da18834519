"""Computes attention in slices, so that a long context's scores never exist whole.

Each head is independent of the others, and so is each query. Slices of heads are the
faster, and slices of queries need memory only in proportion to the length.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import Tensors
from gradient_accumulator._keras import Hook
from gradient_accumulator._keras.attention import Arguments, instead_of_attention
from gradient_accumulator._kernel import Tensor

# So many scores, of one head or of all, take less memory than a loop's own code. An
# accelerator needs this many times as much work at once, to keep its cores busy.
_WHOLE, _ON_DEVICE = 2**22, 16
# A slice has about this share of those scores, but at least this many queries, as each
# slice of queries reads all keys and makes a gradient of their size.
_SHARE, _LEAST_QUERIES = 1 / 4, 128
# A length that a graph doesn't know is taken for this, as `remat` is for long ones.
_UNKNOWN_LENGTH = 2**15
# The axis along which each argument is cut. The slices share the other arguments.
_BY_HEADS = {"query": 2, "key": 2, "value": 2, "bias": 1, "mask": 1}
_BY_QUERIES = {"query": 1, "bias": 2, "mask": 2, "positions": 0}


def hooks() -> list[Hook]:
    return [instead_of_attention(_in_slices)]


def is_sliced(arguments: Arguments) -> bool:
    """Whether the `hooks` slice a call with these arguments."""
    query, key = arguments["query"], arguments["key"]
    if len(query.shape) != 4 or None in (query.shape[2], key.shape[2]):
        return False
    if backend.devices.fuses_attention(ops.dtype(query)):
        return False
    scores = query.shape[2] * _length(query) * _scores_of_a_query(arguments)
    return bool(scores > backend.slices.loop_cost * _most_scores())


def _most_scores() -> int:
    return _WHOLE * (_ON_DEVICE if backend.devices.has_own_memory() else 1)


def _length(sequence: Tensor) -> int:
    return int(sequence.shape[1] or _UNKNOWN_LENGTH)


def _scores_of_a_query(arguments: Arguments) -> int:
    """For one head, in all samples together."""
    return (arguments["query"].shape[0] or 1) * _length(arguments["key"])


def _in_slices(attend: Callable[[Arguments], Tensor], arguments: Arguments) -> Tensor:
    if not is_sliced(arguments):
        return attend(arguments)
    tensors = {
        name: ops.convert_to_tensor(x)
        for name, x in arguments.items()
        if hasattr(x, "shape")
    }
    for name in tensors.keys() & {"bias", "mask"}:
        tensors[name] = tensors[name][(None,) * (4 - len(tensors[name].shape))]
    query, most = tensors["query"], _most_scores()
    heads, for_query = query.shape[2], _scores_of_a_query(arguments)
    for_head = _length(query) * for_query
    if for_head <= most and tensors["key"].shape[2] in (1, heads):
        size = max(1, int(_SHARE * most / for_head))
        return _along(_BY_HEADS, size, lambda x: attend(arguments | x), tensors)
    if arguments["is_causal"]:
        tensors["positions"] = ops.arange(ops.shape(query)[1], dtype="int32")
    size = max(_LEAST_QUERIES, int(_SHARE * most / (heads * for_query)))
    return _along(_BY_QUERIES, size, lambda x: attend(_masked(arguments | x)), tensors)


def _masked(arguments: Arguments) -> Arguments:
    """A slice's queries don't begin at 0, so `is_causal` has to become a mask."""
    if (positions := arguments.pop("positions", None)) is None:
        return arguments
    keys = ops.arange(ops.shape(arguments["key"])[1], dtype="int32")
    mask = ops.greater_equal(positions[None, None, :, None], keys)
    if arguments["mask"] is not None:
        mask = ops.logical_and(mask, arguments["mask"])
    return arguments | {"mask": mask, "is_causal": False}


def _along(
    axes: dict[str, int],
    size: int,
    attend: Callable[[Arguments], Tensor],
    tensors: dict[str, Tensor],
) -> Tensor:
    """Returns `attend(tensors)`, from slices of this size along the `axes`."""
    count = ops.shape(tensors["query"])[axes["query"]]
    if isinstance(count, int) and count <= size:
        return attend(tensors)
    cut = [x for x in tensors if x in axes and tensors[x].shape[axes[x]] != 1]
    whole = [name for name in tensors if name not in cut]

    def rows_of(name: str) -> Tensor:
        rows = ops.moveaxis(tensors[name], axes[name], 0)
        # A size that the graph doesn't know may turn out to be 1, for all the rows.
        shape: Any = count, *ops.shape(rows)[1:]
        return rows if rows.shape[0] else ops.broadcast_to(rows, shape)

    def body(rows: Tensors, shared: Tensors) -> tuple[Tensors, Tensors]:
        own = {k: ops.moveaxis(x, 0, axes[k]) for k, x in zip(cut, rows, strict=True)}
        outputs = attend(own | dict(zip(whole, shared, strict=True)))
        return [ops.moveaxis(outputs, axes["query"], 0)], []

    rows, shared = list(map(rows_of, cut)), [tensors[name] for name in whole]
    (outputs,), _ = backend.slices.map(body, rows, shared, size)
    return ops.moveaxis(outputs, 0, axes["query"])
