"""Layers one after another."""

from collections.abc import Iterator
from typing import Self, overload

from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value
from sparknorm.core.fields import children
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError


class Container(Module):
    """A module with a list of `layers`, found by position or, at any depth, by name."""

    layers: tuple[Module, ...] = children(init=False)

    def _admitted(self, module: Module) -> Module:
        if not isinstance(module, Module):
            raise ConfigError(f"{self.label}: expected a module, got {module!r:.80}")
        if any(member is self for member in module.modules().values()):
            raise ConfigError(f"{self.label} cannot contain itself")
        return module

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    def __getitem__(self, key: int | str) -> Module:
        if not isinstance(key, str):
            return self.layers[key]
        named = [module for module in self.modules().values() if module.name and module is not self]
        for module in named:
            if module.name == key:
                return module
        hint = checks.suggestion(key, [str(module.name) for module in named])
        raise KeyError(f"{self.label} has no layer {key!r}; {hint}")


class Sequential(Container):
    """Feeds each layer's output to the next. A slice is a Sequential that shares the layers."""

    only_wires_children = True

    def __init__(self, *layers: Module, name: str | None = None) -> None:
        super().__init__(name=name)
        self.layers = layers

    def add(self, module: Module) -> Self:
        vars(self)["layers"] += (self._admitted(module),)
        return self

    @overload
    def __getitem__(self, key: int | str) -> Module: ...
    @overload
    def __getitem__(self, key: slice) -> "Sequential": ...
    def __getitem__(self, key: int | str | slice) -> Module:
        return Sequential(*self.layers[key]) if isinstance(key, slice) else super().__getitem__(key)

    @property
    def takes_several(self) -> bool:
        return bool(self.layers) and self.layers[0].takes_several

    @property
    def input_names(self) -> tuple[str, ...] | None:
        return self.layers[0].input_names if self.takes_several else None

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        pullbacks = []
        for layer in self.layers:
            x, backward = ctx.call(layer, x)
            pullbacks.append(backward)

        def pullback(g: Value) -> Value:
            for backward in reversed(pullbacks):
                g = backward(g)
            return g

        return x, pullback

    def sources_of_children(self, source: str) -> Iterator[str]:
        return iter([source, *(layer.name or type(layer).__name__ for layer in self.layers)])
