"""Slices in a Python loop, as one node of autograd's graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

from gradient_accumulator._backends import loops, slices
from gradient_accumulator._backends.slices import Backward, Body, Tensors, each, present
from gradient_accumulator._backends.torch import devices
from gradient_accumulator._backends.torch.symbols import is_in_custom_gradient
from gradient_accumulator._keras import Hook, attributes, calls, random, threads
from gradient_accumulator._keras.patching import before_method
from gradient_accumulator._keras.variables import read, stored
from gradient_accumulator._kernel import Tensor, Variable


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, backward: Any, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.pull = [backward]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        # Reading these raises, as for any operation, if one has since been overwritten.
        assert ctx.saved_tensors
        nodes = (node for node, _ in ctx.next_functions)
        needed = [torch._C._will_engine_execute_node(node) for node in nodes]
        (backward,) = ctx.pull
        # A loss that outlives its step must not keep the step's tensors alive.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.pull.clear()
        return None, None, *backward(list(gradients), needed)


class TorchSlices(loops.TapedSlices):
    # Code may put a hook on any tensor, or on any node of the graph.
    hides_gradients = True

    def _as_called(self, body: Body) -> Body:
        for autocast in devices.autocasts():
            body = autocast()(body)  # type: ignore[operator]
        if not torch.is_grad_enabled():
            return body

        def leaf(x: Tensor) -> Tensor:
            return _as_leaf(x, x.requires_grad)

        # A layer may use autograd itself, so even the forward loop records each slice.
        def recorded(rows: Tensors, shared: Tensors) -> tuple[Tensors, Tensors]:
            if torch.is_grad_enabled():
                return body(rows, shared)
            with torch.enable_grad():
                joined, summed = body(each(leaf, rows), each(leaf, shared))
            return each(torch.detach, joined), each(torch.detach, summed)

        return recorded

    def _loop(
        self, body: Body, rows: Tensors, shared: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        with torch.no_grad():
            return loops.host_loop(body, rows, shared, size, _add)

    def with_gradient(
        self, results: Tensors, inputs: Tensors, backward: Backward
    ) -> Tensors:
        sources = {i: x for i, x in present(inputs) if x.requires_grad}
        if not sources or not torch.is_grad_enabled():
            return results
        # For an accelerator, autograd runs `pull` in a thread of its own. Keras would
        # there have another device, and another generator for its unseeded draws.
        settings = threads.settings()

        def pull(gradients: Tensors, needed: list[bool]) -> Tensors:
            wanted = slices.placed(needed, list(sources), len(inputs))
            with threads.using(settings):
                input_gradients = backward(gradients, list(map(bool, wanted)), inputs)
            return [input_gradients[i] for i in sources]

        # Autograd will say whether it needs a view's gradient, but not a leaf's.
        views = list(map(torch.ops.aten.alias, sources.values()))
        return list(_CustomGradient.apply(results, pull, *views))

    def is_recorded(self, tensor: Tensor) -> bool:
        return bool(torch.is_grad_enabled() and tensor.requires_grad)

    def pause(self) -> slices.Pause | None:
        return None if torch.is_grad_enabled() else torch.no_grad()

    def transformations(self, tensors: Sequence[Tensor]) -> Any:
        depth = torch._C._functorch.get_dynamic_layer_stack_depth()
        return is_in_custom_gradient(), depth, len(devices.autocasts())

    def version(self, tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else int(tensor._version)

    def constant(self, tensor: Tensor) -> Tensor:
        return _as_leaf(tensor, False)

    def can_host_drive(self, tensors: Sequence[Tensor]) -> bool:
        # The backward pass would run outside the caller's `autocast`.
        return not devices.autocasts()

    def vjp(
        self,
        function: Callable[[Tensors], Tensors],
        inputs: Tensors,
        wanted: list[bool],
        gradients: Tensors,
    ) -> Tensors:
        # Only a second derivative gets here while autograd is recording.
        is_nested = torch.is_grad_enabled()

        def source(x: Tensor, is_wanted: bool) -> Tensor:
            if not (is_nested and x.requires_grad):
                return _as_leaf(x, is_wanted)
            return x if isinstance(x, torch.nn.Parameter) else torch.ops.aten.alias(x)

        inputs = each(source, inputs, wanted)
        # A parameter stays itself, so it is one source even if it is also an argument.
        # Its whole gradient goes to its last place, as weights follow the arguments.
        last = {id(x): i for i, x in present(inputs) if wanted[i] and x.requires_grad}
        positions = list(last.values())
        with torch.enable_grad():
            pairs = [
                (result, gradient.to(result.dtype))
                for result, gradient in zip(function(inputs), gradients, strict=True)
                if result is not None and gradient is not None and result.requires_grad
            ]
        if not pairs or not positions:
            return [None] * len(inputs)
        targets, upstream = zip(*pairs, strict=True)
        sources = [inputs[i] for i in positions]
        with _without_hooks(sources), _stopping_at(inputs):
            source_gradients = torch.autograd.grad(
                targets, sources, upstream, create_graph=is_nested, allow_unused=True
            )
        return slices.placed(source_gradients, positions, len(inputs))

    def on_sources(self, handler: Callable[[list[Any]], None]) -> list[Hook]:
        def on_run(_: str, run: Any, *args: Any, **kwargs: Any) -> Any:
            # `grad` and `backward` both pass their `inputs` in this place.
            handler(list(args[4]))
            return run(*args, **kwargs)

        names = "retain_grad", "register_hook"
        hooks = [before_method(torch.Tensor, x, lambda t: handler([t])) for x in names]
        return [
            *hooks,
            calls.on_function(torch.autograd, "_engine_run_backward", on_run),
        ]

    def through_hooks(self, variable: Variable, gradient: Tensor) -> Tensor:
        (parameter,) = stored([variable])
        for hook in list((parameter._backward_hooks or {}).values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        return gradient

    def snapshot(self, value: Tensor, may_change: bool) -> Tensor:
        return value.clone() if may_change else value

    def saved(self, variable: Variable, may_change: bool = True) -> Tensor | None:
        is_keras = isinstance(variable, keras.Variable)
        (inner,) = stored([variable]) if is_keras else (variable,)
        return inner.detach().clone() if may_change and inner is not None else inner

    def is_dense(self, tensor: Tensor) -> bool:
        return bool(tensor.layout == torch.strided)

    def no_dropout(self, notify: Callable[[], None]) -> list[Hook]:
        # Keras's own dropout comes here too, unless it was given a seed.
        return [random.no_dropout(torch.nn.functional, notify)]

    def on_custom_gradient(self, notify: Callable[[], None]) -> list[Hook]:
        def note(_: str, original: Any, *args: Any) -> Any:
            notify()
            return original(*args)

        # Each `autograd.Function` calls this as it is applied.
        return [calls.on_function(torch._functorch.utils, "unwrap_dead_wrappers", note)]

    def no_draws(
        self, notify: Callable[[], None] = lambda: None, slope: int = 0
    ) -> list[Hook]:
        def replace(_: str, draw: Any, *args: Any, **kwargs: Any) -> Tensor:
            # That is how Keras draws, which has hooks of its own.
            if "generator" in kwargs:
                return draw(*args, **kwargs)
            notify()
            with self.aside():
                drawn = draw(*args, **kwargs)
            if not slope:
                return torch.full_like(drawn, 0.5)
            return torch.from_numpy(random.ramp(drawn.shape, slope)).to(drawn)

        names = ("rand", "randn", "rand_like", "randn_like")
        return [calls.on_function(torch, name, replace) for name in names]

    def may_trace(self, tensors: Sequence[Tensor]) -> bool:
        # A symbol that outlives its trace works out its value, if it can have one.
        return True

    def stand_for(self, weights: Sequence[tuple[Variable, Tensor]]) -> None:
        for variable, symbol in weights:
            symbol.trace.readers[symbol.key] = functools.partial(read, variable)

    def refusing_hidden(self, run: Callable[[], Any], reads: dict[int, Any]) -> Any:
        before, result = devices.rng_states(), run()
        if not all(map(torch.equal, before, devices.rng_states())):
            slices.refuse_draw()
        return result

    def is_tapped(self, layer: keras.Layer) -> bool:
        has_hook = bool(layer._forward_hooks or layer._forward_pre_hooks)
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            has_hook |= any(inner._forward_hooks for inner in layer.modules())
        return has_hook or any(x.grad_fn for x in attributes.tensors(layer))

    def replayable(self) -> Callable[[Tensor], Any]:
        base = int(torch.randint(2**62, (), device="cpu"))
        return lambda numbers: devices.seeded(base + int(numbers[0]))

    def as_now(self) -> Callable[[], Any]:
        states, autocasts = devices.rng_states(), devices.autocasts()

        @contextlib.contextmanager
        def again() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                stack.callback(devices.set_rng_states, devices.rng_states())
                devices.set_rng_states(states)
                for autocast in autocasts:
                    stack.enter_context(autocast())
                yield

        return again

    def aside(self) -> Any:
        return devices.seeded(0)

    def own_variables(self, layer: keras.Layer) -> list[Any]:
        tensors = [x for x in attributes.held(layer) if torch.is_tensor(x)]
        is_wrapper = isinstance(layer, keras.layers.TorchModuleWrapper)
        tensors += layer.buffers(recurse=is_wrapper)
        # A sparse or an expanded tensor is a constant, and couldn't be written back.
        # One on the meta device is left from building the layer, and has no value.
        real = (x for x in tensors if self.is_dense(x) and not x.is_meta)
        return [x for x in real if 0 not in x.stride()]

    def stamp(self, variable: Any) -> Any:
        return self.version(variable)

    def put_back(self, variable: Any, value: Tensor) -> None:
        if isinstance(variable, keras.Variable):
            variable.assign(value)
        else:
            variable.data.copy_(value)

    def has_other_sources(self, run: Callable[[], Tensors], known: Tensors) -> bool:
        with torch.enable_grad():
            nodes = [x.grad_fn for _, x in present(run())]
        seen, allowed = {None}, set(map(id, known))
        while nodes:
            if (node := nodes.pop()) not in seen:
                if hasattr(node, "variable") and id(node.variable) not in allowed:
                    return True
                seen.add(node)
                nodes += [before for before, _ in node.next_functions]
        return False


def _as_leaf(x: Tensor, requires_grad: bool) -> Tensor:
    # A wrapped torch module reads its own parameters, so those stay themselves.
    is_parameter = isinstance(x, torch.nn.Parameter)
    return x if is_parameter else x.detach().requires_grad_(requires_grad)


@contextlib.contextmanager
def _without_hooks(tensors: list[Tensor]) -> Iterator[None]:
    """A weight's hooks must get the sum of the slices' gradients, and nothing else."""
    saved = [(hooks, dict(hooks)) for x in tensors if (hooks := x._backward_hooks)]
    try:
        for hooks, _ in saved:
            hooks.clear()
        yield
    finally:
        for hooks, entries in saved:
            hooks.update(entries)


@contextlib.contextmanager
def _stopping_at(views: Tensors) -> Iterator[None]:
    """One input may have been made from another, as from a skip or a shared weight.

    The gradient that it passes on to that one is for the caller to take.
    """
    with contextlib.ExitStack() as hooks:
        for node in (x.grad_fn for _, x in present(views) if x.grad_fn):
            hooks.enter_context(node.register_hook(lambda *_: (None,)))
        yield


def _add(total: Tensor | None, value: Tensor) -> Tensor:
    if total is None:
        return slices.widened(value.to_dense()).clone()
    return total.add_(value)
