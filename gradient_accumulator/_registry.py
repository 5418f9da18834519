"""One registry, for strategies, clippers and normalizations alike."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any, TypeVar

from gradient_accumulator._checks import check_flag, describe_choices

PACKAGE = "gradient_accumulator"
Plugin = Callable[..., Any]
P = TypeVar("P", bound=Plugin)


class Registry:
    """Plugins by name: those registered here, and those of installed packages.

    Args:
        kind: What the plugins are, as in `register_<kind>`.
        group: The entry-point group, without the package's name.
        arguments: What a plugin function takes before its options.
        base: A class whose subclasses are plugins too.
    """

    def __init__(
        self, kind: str, group: str, arguments: Sequence[str], base: type | None = None
    ) -> None:
        self._kind = kind
        self._group = f"{PACKAGE}.{group}"
        self._arguments = arguments
        self._base = base
        self._plugins: dict[str, Plugin] = {}

    def register(self, name: str, overwrite: bool = False) -> Callable[[P], P]:
        if not isinstance(name, str) or not name:
            raise TypeError(
                f"`name` must be a non-empty string. Received: name={name!r}. "
                f'Write `@register_{self._kind}("my_name")`.'
            )
        check_flag("overwrite", overwrite)

        def decorate(plugin: P) -> P:
            self.validate(name, plugin)
            holder = None if overwrite else self._other_holder(name, plugin)
            if holder is not None:
                raise ValueError(
                    f"The {self._kind} name {name!r} is taken by {holder}. "
                    "Choose another, or pass `overwrite=True`."
                )
            self._plugins[name] = plugin
            return plugin

        return decorate

    def names(self) -> list[str]:
        return sorted({*self._plugins, *self._entry_points().names})

    def name_of(self, plugin: Plugin) -> str | None:
        return next((n for n, known in self._plugins.items() if known is plugin), None)

    def get(self, name: Any) -> Plugin:
        if not isinstance(name, str):
            raise TypeError(
                f"`{self._kind}` must be a name. Received: {self._kind}={name!r}. "
                + describe_choices(name, self.names())
            )
        if name not in self._plugins:
            self._plugins[name] = self._load(name)
        return self._plugins[name]

    def parse(self, config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Splits `{"name": ..., "options": {...}}`, the form of a saved plugin."""
        options = config.get("options", {})
        if set(config) - {"options"} != {"name"} or not isinstance(options, Mapping):
            raise ValueError(
                f"A `{self._kind}` config must be "
                '`{"name": ..., "options": {...}}`. '
                f"Received: {self._kind}={config!r}."
            )
        return config["name"], dict(options)

    def validate(self, name: str, plugin: Any) -> None:
        if inspect.isclass(plugin) and self._base is not None:
            if issubclass(plugin, self._base):
                return
            rule = f"a function or a subclass of `{self._base.__name__}`"
        else:
            try:
                inspect.signature(plugin).bind_partial(*self._arguments)
                return
            except TypeError:
                rule = f"a function of `({', '.join(self._arguments)}, **options)`"
        raise TypeError(
            f"The {self._kind} {name!r} must be {rule}. Received: {plugin!r}."
        )

    def _entry_points(self) -> metadata.EntryPoints:
        return metadata.entry_points(group=self._group)

    def _other_holder(self, name: str, plugin: Plugin) -> str | None:
        if name in self._plugins:
            known = self._plugins[name]
            return None if _is_redefinition(known, plugin) else f"`{_path(known)}`"
        # A package may both declare an entry point and use the decorator.
        package = _path(plugin).partition(".")[0]
        for entry in self._entry_points().select(name=name):
            if entry.module.partition(".")[0] != package:
                return f"the installed `{entry.value}`"
        return None

    def _load(self, name: str) -> Plugin:
        entries = list(self._entry_points().select(name=name))
        if not entries:
            raise ValueError(
                f"Unknown {self._kind}. Received: {self._kind}={name!r}. "
                f"{describe_choices(name, self.names())} If it is a plugin, install "
                f"its package or register it with `@register_{self._kind}({name!r})`."
            )
        sources = sorted({entry.value for entry in entries})
        if len(sources) > 1:
            raise ValueError(
                f"The {self._kind} name {name!r} is claimed by {sources}. Uninstall "
                "all but one, or register your choice with `overwrite=True`."
            )
        try:
            plugin: Plugin = entries[0].load()
        except Exception as error:
            raise ImportError(
                f"The {self._kind} plugin {name!r} (`{sources[0]}`) failed to "
                f"import: {error!r}"
            ) from error
        self.validate(name, plugin)
        return plugin


def _path(plugin: Plugin) -> str:
    return f"{plugin.__module__}.{getattr(plugin, '__qualname__', repr(plugin))}"


def _is_redefinition(known: Plugin, plugin: Plugin) -> bool:
    """Whether `plugin` is `known` defined again, as by a notebook cell run twice."""
    if _path(known) != _path(plugin):
        return False
    if not _path(plugin).endswith("<lambda>"):
        return True
    old, new = known.__code__, plugin.__code__
    return (old.co_code, old.co_consts) == (new.co_code, new.co_consts)
