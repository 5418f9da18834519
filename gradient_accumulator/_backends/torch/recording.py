"""Notes the calls of torch that some code makes, and repeats them without that code.

Eager Keras spends much of a small forward pass in Python, on checks, dtypes and masks
that come out the same for every micro-batch. A *recording* is the list of torch's
functions that one real run has called. To play it is to call the same functions, in the
same order, on other tensors of the same shapes. So the results, the random draws and
the graph for autograd are those that the code itself would have given.

That holds only if nothing but the shapes has steered the code. A run that does
anything else, such as reading a tensor's value, leaves no recording.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from gradient_accumulator._backends.protocols import Recorder
from gradient_accumulator._backends.torch import devices, products
from gradient_accumulator._backends.traces import names_in
from gradient_accumulator._kernel import Tensor

# What code may ask of a tensor, as the inputs' shapes and dtypes fix the answer.
_QUESTIONS = names_in(
    "shape size dim ndim numel __len__ dtype is_floating_point is_complex device "
    "is_cpu is_cuda is_meta layout is_sparse is_nested stride is_contiguous __hash__ "
    "result_type"
)
# The arguments that can't have a tensor hidden in them.
_PLAIN = (
    *(bool, int, float, complex, str, type(None), type(...), np.generic, np.ndarray),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class _Tree(NamedTuple):
    """Nested values, in which each tensor is known by a number."""

    structure: Any
    leaves: list[Any]
    # For each tensor, its position among the leaves and its number.
    numbers: list[tuple[int, int]]

    def filled(self, tensors: dict[int, Tensor]) -> Any:
        leaves = list(self.leaves)
        for position, number in self.numbers:
            leaves[position] = tensors[number]
        return self.structure.unflatten(leaves)


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: _Tree
    # The number and the shape of each tensor that it gives.
    results: list[tuple[int, torch.Size]]
    # The numbers of the tensors that nothing needs after it.
    frees: list[int]


class Recording(NamedTuple):
    signature: Hashable
    calls: list[_Call]
    result: _Tree

    def play(self, inputs: Sequence[Tensor]) -> list[Any]:
        """A list of the one result. It is empty if a shape has depended on the data."""
        tensors = dict(enumerate(inputs))
        for function, arguments, results, frees in self.calls:
            args, kwargs = arguments.filled(tensors)
            made = function(*args, **kwargs)
            made = made if isinstance(made, tuple | list) else [made]
            if [x.shape for x in made] != [shape for _, shape in results]:
                return []
            tensors.update(zip((number for number, _ in results), made, strict=True))
            del args, kwargs, made
            for number in frees:
                del tensors[number]
        return [self.result.filled(tensors)]


class TorchRecorder(Recorder):
    def __init__(self, constants: Iterable[Tensor]) -> None:
        self._constants = list(constants)
        # Keras runs some layers in another way for a gradient, so there is an entry
        # for each grad mode. None stands for code that can't be recorded.
        self._recordings: dict[bool, Recording | None] = {}
        self._last: Hashable = None

    def __call__(self, function: Callable[[Any], Any], argument: Any) -> Any:
        leaves, structure = optree.tree_flatten(argument)
        inputs, mode = [*leaves, *self._constants], torch.is_grad_enabled()
        if not all(map(_is_ordinary, inputs)):
            return function(argument)
        signature = structure, _described(inputs)
        last, self._last = self._last, signature
        recording = self._recordings.get(mode)
        if recording is None or recording.signature != signature:
            # Recording takes time, so later shapes must come twice in a row for it.
            if mode in self._recordings and (recording is None or signature != last):
                return function(argument)
            with _Listener(inputs) as listener:
                result = function(argument)
            self._recordings[mode] = listener.recording(signature, result)
            return result
        before = devices.rng_states()
        if played := recording.play(inputs):
            return played[0]
        # The other pass over these samples may have no recording, and must draw alike.
        devices.set_rng_states(before)
        self._recordings[mode] = None
        return function(argument)


class _Listener(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        # It holds no tensor, so the run needs no more memory for being recorded.
        self._numbers = WeakTensorKeyDictionary()
        for number, tensor in reversed(list(enumerate(inputs))):
            self._numbers[tensor] = number
        self._counter = itertools.count(len(inputs))
        self._devices = {x.device.type for x in inputs}
        # The memory of the inputs, and of any array that a tensor has been made from.
        self._inputs = _storages(inputs)
        self._settings = self._settings_now()
        self._calls: list[_Call] = []
        self._is_faithful = True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if self._is_faithful and (name := _name_of(function)) not in _QUESTIONS:
            self._note(name, function, args, kwargs or {}, result)
        return result

    def _note(
        self, name: str, function: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        arguments = self._tree((args, kwargs))
        made = result if isinstance(result, tuple | list) else [result]
        # To write to an input would change a constant anew at each playing.
        is_in_place = name.endswith("_") and not name.endswith("__")
        is_in_place |= bool(kwargs.get("inplace"))
        writes = kwargs.get("out") is not None or (
            is_in_place and not self._inputs.isdisjoint(_storages(args[:1]))
        )
        if (
            arguments is None
            or writes
            # Anything but a tensor would hand a value to Python, or change a setting.
            or not (made and all(map(torch.is_tensor, made)))
            # The grad mode differs inside a custom gradient, which no call shows.
            or self._settings_now() != self._settings
        ):
            self._is_faithful = False
            return
        if any(isinstance(x, np.ndarray) for x in arguments.leaves):
            self._inputs |= _storages(made)
        results = [(next(self._counter), x.shape) for x in made]
        for tensor, (number, _) in zip(made, results, strict=True):
            self._numbers[tensor] = number
        self._calls.append(_Call(products.as_now(function), arguments, results, []))

    def _settings_now(self) -> list[bool]:
        return [torch.is_grad_enabled(), *map(torch.is_autocast_enabled, self._devices)]

    def _tree(self, nested: Any) -> _Tree | None:
        """Returns None if it holds a tensor of unknown origin, or may hold one."""
        leaves: list[Any]
        leaves, structure = optree.tree_flatten(nested)
        numbers = []
        for position, leaf in enumerate(leaves):
            if torch.is_tensor(leaf) and leaf in self._numbers:
                numbers.append((position, self._numbers[leaf]))
                leaves[position] = None
            elif not _is_plain(leaf):
                return None
        return _Tree(structure, leaves, numbers)

    def recording(self, signature: Hashable, result: Any) -> Recording | None:
        if not self._is_faithful or (tree := self._tree(result)) is None:
            return None
        needed = {number for _, number in tree.numbers}
        for call in reversed(self._calls):
            touched = {x for _, x in call.arguments.numbers}
            touched.update(x for x, _ in call.results)
            call.frees.extend(touched - needed)
            needed |= touched
        return Recording(signature, self._calls, tree)


def _storages(nested: Any) -> set[int]:
    tensors = filter(torch.is_tensor, optree.tree_leaves(nested))
    return {x.untyped_storage().data_ptr() for x in tensors}


def _name_of(function: Any) -> str:
    """A property comes as the `__get__` of its descriptor."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _is_plain(value: Any) -> bool:
    if isinstance(value, slice):
        return all(map(_is_plain, (value.start, value.stop, value.step)))
    return isinstance(value, _PLAIN)


def _is_ordinary(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and value.layout == torch.strided and not value.is_meta


def _described(tensors: Sequence[Tensor]) -> Hashable:
    """All that code can know of them without their values, such as which are one."""
    firsts: dict[int, int] = {}
    return tuple(
        (x.shape, x.stride(), x.dtype, x.device, firsts.setdefault(id(x), i))
        for i, x in enumerate(tensors)
    )
