"""Replaces functions of Keras, or of a framework, for the length of one call.

`call_with` is a function that takes a function, and no context manager, because an
interrupt can land between the end of a `with` block and its clean-up.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from gradient_accumulator._keras import frames
from gradient_accumulator._keras.guards import changed, private

T = TypeVar("T")
_Key = tuple[int, str]


class Hook(NamedTuple):
    """Sends the calls of `owner.name` to `handler(original, *args, **kwargs)`."""

    owner: Any
    name: str
    handler: Callable[..., Any]
    # Whether never being called means that Keras has changed.
    must_run: bool = False
    # By default other threads, which may be training other models, get the original.
    all_threads: bool = False

    def outside_jit(self) -> "Hook":
        """This hook, except inside a `jax.jit` of the user's.

        That would keep what the hook did in its trace, and let no value out to it.
        """

        def handler(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if frames.is_in_users_jit():
                return original(*args, **kwargs)
            return self.handler(original, *args, **kwargs)

        return self._replace(handler=handler)


class _Patch(NamedTuple):
    """A replaced function, which all the calls that hook it share."""

    owner: Any
    original: Callable[..., Any]
    # The owner's own entry under that name, unless it inherits the function.
    previous: list[Any]
    users: set[object]


_lock = threading.RLock()
_patches: dict[_Key, _Patch] = {}
_hooks: ContextVar[dict[_Key, Hook]] = ContextVar("hooks")


def call_with(hooks: Iterable[Hook], function: Callable[..., T], *args: Any) -> T:
    """Returns `function(*args)`, run with these hooks in place."""
    by_key = {(id(hook.owner), hook.name): hook for hook in hooks}
    not_run = {key for key, hook in by_key.items() if hook.must_run}
    outer, user = _hooks.get({}), object()

    def handle(key: _Key, /, *args: Any, **kwargs: Any) -> Any:
        not_run.discard(key)
        return by_key[key].handler(*args, **kwargs)

    noting = {
        k: by_key[k]._replace(handler=functools.partial(handle, k)) for k in not_run
    }

    def undo() -> None:
        _hooks.set(outer)
        for key in by_key:
            _remove(key, user)

    try:
        try:
            _hooks.set(outer | by_key | noting)
            for key, hook in by_key.items():
                _install(key, hook, user)
            result = function(*args)
        finally:
            undo()
    except BaseException:
        # The first `undo` may itself have been interrupted.
        undo()
        raise
    if not_run:
        raise changed(f"it no longer calls `{min(not_run)[1]}`")
    return result


def keep(hook: Hook) -> None:
    """Installs the hook for good, and for all threads. A second call does nothing."""
    _install((id(hook.owner), hook.name), hook._replace(all_threads=True), keep)


def before_method(cls: type, name: str, handler: Callable[[Any], Any]) -> Hook:
    """Calls `handler(object)` ahead of each call of the method, which then runs."""

    def call(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler(self)
        return original(self, *args, **kwargs)

    return Hook(cls, name, call)


def as_it_is(owner: Any, name: str) -> Hook:
    """Takes the place of any outer hook on the function, and runs the original."""
    return Hook(owner, name, lambda original, /, *a, **k: original(*a, **k))


def defining(base: type, name: str) -> set[type]:
    """The classes to hook, so that all objects of a class call a hooked method."""
    classes = {base}
    unseen: list[type] = base.__subclasses__()
    while unseen:
        cls = unseen.pop()
        unseen += cls.__subclasses__()
        if inspect.isfunction(vars(cls).get(name)):
            classes.add(cls)
    return classes


def is_hooked(owner: Any, name: str) -> bool:
    return (id(owner), name) in _hooks.get({})


def in_place() -> list[Hook]:
    """The hooks that the running code has, for code that must run alike later."""
    return [hook._replace(must_run=False) for hook in _hooks.get({}).values()]


def original(owner: Any, name: str) -> Any:
    """`owner.name` as it is without any hook."""
    with _lock:
        patch = _patches.get((id(owner), name))
        return patch.original if patch else private(owner, name)


def _install(key: _Key, hook: Hook, user: object) -> None:
    owner, name = hook.owner, hook.name
    with _lock:
        if key in _patches:
            _patches[key].users.add(user)
            return
        function = private(owner, name)
        fallback = hook if hook.all_threads else None

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if (present := _hooks.get({}).get(key, fallback)) is None:
                return function(*args, **kwargs)
            return present.handler(function, *args, **kwargs)

        # The patch is recorded before it is made, so `_remove` can always undo it.
        previous = [vars(owner)[name]] if name in vars(owner) else []
        _patches[key] = _Patch(owner, function, previous, {user})
        _write(owner, name, dispatch)


def _remove(key: _Key, user: object) -> None:
    """Restores the function once its last user leaves. It is safe to call twice."""
    with _lock:
        if patch := _patches.get(key):
            patch.users.discard(user)
            if not patch.users:
                _write(patch.owner, key[1], *patch.previous)
                del _patches[key]


def _write(owner: Any, name: str, *value: Any) -> None:
    """Sets the attribute, or deletes it if no value is given."""
    if not inspect.isclass(owner):
        # Keras's `__setattr__` would track the value as a part of the object.
        if value:
            vars(owner)[name] = value[0]
        else:
            vars(owner).pop(name, None)
    elif value:
        setattr(owner, name, *value)
    elif name in vars(owner):
        delattr(owner, name)


def arguments_of(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments that a handler got, by their names and with the defaults."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments
